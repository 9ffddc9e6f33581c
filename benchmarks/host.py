"""Times the host's share of a warm call, against an empty operator of `torch.library.Library`. Needs a GPU.

python -m benchmarks.host
"""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

import solutions
from solutions.ops import library

CALLS, ROUNDS = 100, 21  # So few calls fit in the launch queue, and the host never waits for the GPU.


def microseconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    """The calls take turns, because a host's speed drifts."""

    def round_of(call: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - began) / CALLS * 1e6

    rounds = [[round_of(call) for call in calls] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def empty_operator() -> Callable[..., torch.Tensor]:
    """It allocates its output and saves its operands, as any convolution must."""

    def run(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    operator = library.define("empty", "(Tensor input, Tensor weight) -> Tensor", run, run)
    torch.library.register_autograd(
        operator,
        lambda ctx, dy: (dy, None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        lib=library.LIBRARY,
    )
    return operator


def main() -> None:
    image, volume, flat, deep, square, cube = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for shape in (
            (2, 16, 8, 8),
            (2, 16, 8, 8, 8),
            (16, 1, 3, 3),
            (16, 1, 3, 3, 3),
            (16, 16, 3, 3),
            (16, 16, 2, 2, 2),
        )
    )
    empty = empty_operator()
    calls: dict[str, Callable[[], object]] = {
        "an empty operator": lambda: empty(image, flat),
        "depthwise_conv2d": lambda: solutions.depthwise_conv2d(image, flat, padding=1),
        "depthwise_conv3d": lambda: solutions.depthwise_conv3d(volume, deep, padding=1),
        "avg_pool3d": lambda: solutions.avg_pool3d(volume, 2),
        "conv2d": lambda: solutions.conv2d(image, square, padding=2, dilation=2),
        "conv3d": lambda: solutions.conv3d(volume, cube),
        "conv_transpose3d": lambda: solutions.conv_transpose3d(volume, cube, stride=2),
    }
    print(f"{torch.cuda.get_device_name()}, microseconds a call\n")
    print("| Call | With autograd | Without |\n| --- | ---: | ---: |")
    tracked = microseconds(list(calls.values()))
    with torch.no_grad():
        for name, *times in zip(calls, tracked, microseconds(list(calls.values())), strict=True):
            print(f"| {name} | {times[0]:.0f} | {times[1]:.0f} |")


if __name__ == "__main__":
    main()
