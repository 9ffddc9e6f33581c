"""Times the host's share of a warm call, against PyTorch's function and an empty operator. Needs a GPU.

python -m benchmarks.host
"""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import solutions
from solutions.ops import library

CALLS, ROUNDS = 50, 21  # So few calls fit in the launch queue, and the host never waits for the GPU.
SAME = {"padding": 1}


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


def both_passes(call: Callable[[], torch.Tensor], operands: Sequence[torch.Tensor]) -> Callable[[], object]:
    dy = torch.ones_like(call())
    return lambda: torch.autograd.grad(call(), operands, dy, allow_unused=True)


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
    # Each has our function, PyTorch's, the operands and the keywords.
    layers: dict[str, tuple[Any, Any, tuple[torch.Tensor, ...], dict[str, int]]] = {
        "an empty operator": (empty_operator(), None, (image, flat), {}),
        "depthwise_conv2d": (solutions.depthwise_conv2d, partial(torch.conv2d, groups=16), (image, flat), SAME),
        "depthwise_conv3d": (solutions.depthwise_conv3d, partial(torch.conv3d, groups=16), (volume, deep), SAME),
        "avg_pool3d": (solutions.avg_pool3d, functional.avg_pool3d, (volume,), {"kernel_size": 2}),
        "max_pool2d": (solutions.max_pool2d, functional.max_pool2d, (image,), {"kernel_size": 2}),
        "conv2d": (solutions.conv2d, torch.conv2d, (image, square), {"padding": 2, "dilation": 2}),
        "conv3d": (solutions.conv3d, torch.conv3d, (volume, cube), {}),
        "conv_transpose3d": (solutions.conv_transpose3d, torch.conv_transpose3d, (volume, cube), {"stride": 2}),
    }
    print(f"{torch.cuda.get_device_name()}, microseconds a call, ours / PyTorch's\n")
    print("| Call | Forward and backward | With autograd | Without |\n| --- | ---: | ---: | ---: |")
    for name, (*functions, operands, keywords) in layers.items():
        calls = [partial(each, *operands, **keywords) for each in functions if each]
        columns = [microseconds([both_passes(call, operands) for call in calls]), microseconds(calls)]
        with torch.no_grad():
            columns.append(microseconds(calls))
        print(f"| {name} | {' | '.join(' / '.join(f'{time:.0f}' for time in times) for times in columns)} |")


if __name__ == "__main__":
    main()
