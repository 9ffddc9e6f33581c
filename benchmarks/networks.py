"""Times a training step of real networks with and without `solutions.accelerate`. Needs a GPU and `.[networks]`.

python -m benchmarks.networks [NETWORK...] [--variant plain|channels_last|compiled]... [--steps N] [--rules] [--report]

A step is a forward and a backward pass under bfloat16 autocast, with `cudnn.benchmark`. The two models take turns.
The host waits for the GPU after every N steps: 1 is a loop that reads each loss, and more lets the host run ahead.
Errors are relative L2 distances from a float32 step, of the output and of all gradients together.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import solutions
from solutions.geometry import last_format

VARIANTS = ("plain", "channels_last", "compiled")
ROUNDS = 21


def _mednext(kernel_size: int) -> nn.Module:
    from monai.networks.nets import MedNeXt

    return MedNeXt(in_channels=1, out_channels=3, kernel_size=kernel_size)


def _torchvision(name: str) -> nn.Module:
    from torchvision.models import get_model

    return get_model(name, weights=None)


NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "mednext_k5": (lambda: _mednext(5), (2, 1, 96, 96, 96)),
    "mednext_k3": (lambda: _mednext(3), (2, 1, 96, 96, 96)),
    "efficientnet_b0": (lambda: _torchvision("efficientnet_b0"), (128, 3, 224, 224)),
    "convnext_tiny": (lambda: _torchvision("convnext_tiny"), (128, 3, 224, 224)),
    "mvit_v2_s": (lambda: _torchvision("mvit_v2_s"), (8, 3, 16, 224, 224)),
}


def step(model: Any, x: torch.Tensor, lower: bool = True) -> list[torch.Tensor]:
    """Returns the output, and then the gradients."""
    with torch.autocast("cuda", torch.bfloat16, enabled=lower):
        y = model(x)
    loss = (y.float() - 1).square().mean()
    return [y.detach(), *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]


def errors(model: nn.Module, x: torch.Tensor) -> Callable[[nn.Module], str]:
    """Compares in eval mode, because dropout draws other masks in another type or layout."""

    def answers(model: nn.Module, lower: bool) -> list[torch.Tensor]:
        y, *gradients = step(model.eval(), x, lower)
        model.train()
        return [y.float(), torch.cat([gradient.flatten() for gradient in gradients])]

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        # Without updated statistics, a batch norm in eval mode lets the activations fade to nothing.
        torch.optim.swa_utils.update_bn([x], model)
        exact = answers(model, lower=False)
    return lambda other: ", ".join(
        f"{(found - wanted).norm() / wanted.norm():.1e}"
        for found, wanted in zip(answers(other, True), exact, strict=True)
    )


def timed_step(model: Any, x: torch.Tensor, steps: int) -> tuple[float, float]:
    """Milliseconds a step, and the peak of memory in GB."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    for _ in range(steps):
        step(model, x)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e3 / steps, torch.cuda.max_memory_allocated() / 1e9


def measure(name: str, variant: str, steps: int, by_rules: bool, report: bool) -> list[str]:
    torch.manual_seed(0)
    make, shape = NETWORKS[name]
    theirs, x = make().cuda(), torch.randn(shape, device="cuda")
    if variant == "channels_last":
        last = last_format(x)
        theirs, x = theirs.to(memory_format=last), x.to(memory_format=last)  # type: ignore[call-overload]
    error_of = errors(theirs, x) if variant != "compiled" else lambda model: "-"
    ours, began = copy.deepcopy(theirs), time.perf_counter()
    with torch.autocast("cuda", torch.bfloat16):
        solutions.accelerate(ours, None if by_rules else x)
    setup = time.perf_counter() - began
    distances = [error_of(model) for model in (theirs, ours)]
    torch.compiler.reset()
    models = [torch.compile(model) if variant == "compiled" else model for model in (theirs, ours)]
    rounds = [[timed_step(model, x, steps) for model in models] for _ in range(2 + ROUNDS)][2:]
    before, after = (statistics.median(each[side][0] for each in rounds) for side in (0, 1))
    if report:
        print(solutions.report(ours))
    times = f"{before:.1f}", f"{after:.1f}", f"{before / after:.2f}x"
    return [name, variant, *times, *(f"{peak:.2f}" for _, peak in rounds[-1]), *distances, f"{setup:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="*", metavar="NETWORK", help=f"of {', '.join(NETWORKS)} (default: all)")
    parser.add_argument("--variant", action="append", choices=VARIANTS, help="default: all")
    parser.add_argument("--steps", type=int, default=1, metavar="N", help="between waits for the GPU (default: 1)")
    parser.add_argument("--rules", action="store_true", help="give accelerate no example input")
    parser.add_argument("--report", action="store_true", help="also print which layers moved")
    arguments = parser.parse_args()
    if unknown := set(arguments.networks) - NETWORKS.keys():
        parser.error(f"unknown network {min(unknown)!r}: choose from {', '.join(NETWORKS)}")
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, but is {arguments.steps}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    torch.backends.cudnn.benchmark = True
    titles = "Network|Variant|PyTorch ms|Ours ms|Speed-up|PyTorch GB|Ours GB|PyTorch's errors|Our errors|Set-up s"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(f"| {titles.replace('|', ' | ')} |\n| --- | --- |" + " ---: |" * 8)
    for variant in arguments.variant or VARIANTS:
        for name in arguments.networks or NETWORKS:
            row = measure(name, variant, arguments.steps, arguments.rules, arguments.report)
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
