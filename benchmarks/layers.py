"""Times the operators on layers that are not scored, against PyTorch with `cudnn.benchmark`. Needs a GPU.

python -m benchmarks.layers [LAYER...] [--dtype bfloat16] [--mma-sync]
"""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

import solutions
from benchmarks.stopwatch import milliseconds
from harness.options import DTYPES
from harness.problem.models import convert
from solutions.geometry.machine import MMA_SYNC

# In the form of the problems' cases. One with `out_channels` is dense, with `groups` depthwise, and else pooling.
LAYERS: dict[str, dict[str, Any]] = {
    "convnext_s4": dict(input=(128, 768, 7, 7), groups=768, kernel_size=7, padding=3),
    "mobilenet_14": dict(input=(128, 480, 14, 14), groups=480, kernel_size=3, padding=1),
    "xception_d2": dict(input=(16, 728, 65, 65), groups=728, kernel_size=3, padding=2, dilation=2),
    "efficientnet_75": dict(input=(32, 192, 75, 75), groups=192, kernel_size=5, padding=2),
    "efficientnet_down": dict(input=(128, 144, 56, 56), groups=144, kernel_size=5, stride=2, padding=2),
    "segnext_row": dict(input=(32, 64, 128, 128), groups=64, kernel_size=(1, 21), padding=(0, 10)),
    "segnext_column": dict(input=(32, 160, 32, 32), groups=160, kernel_size=(21, 1), padding=(10, 0)),
    "mednext_bottom": dict(input=(16, 512, 6, 6, 6), groups=512, kernel_size=5, padding=2),
    "mednext_down": dict(input=(2, 32, 96, 96, 96), groups=32, kernel_size=3, stride=2, padding=1),
    "mvit_stride_4": dict(input=(16, 96, 8, 56, 56), groups=96, kernel_size=3, stride=(1, 4, 4), padding=1),
    "pool_planes": dict(input=(8, 64, 16, 57, 57), kernel_size=(1, 3, 3), stride=(1, 2, 2), padding=(0, 1, 1)),
    "pool_by_4": dict(input=(4, 32, 64, 96, 96), kernel_size=4),
    "pool_5": dict(input=(8, 96, 14, 28, 28), kernel_size=5, stride=1, padding=2),
    "pool_most": dict(input=(128, 512, 1, 14, 14), kernel_size=(1, 12, 12), stride=1),
    "inception_1x7": dict(input=(64, 160, 17, 17), out_channels=192, kernel_size=(1, 7), padding=(0, 3)),
    "resnet_down": dict(input=(64, 128, 56, 56), out_channels=128, kernel_size=3, stride=2, padding=1),
    "resnet_stem": dict(input=(64, 3, 224, 224), out_channels=64, kernel_size=7, stride=2, padding=3),
    "context_21": dict(input=(8, 21, 256, 256), out_channels=21, kernel_size=3, padding=4, dilation=4),
    "res2net_104": dict(input=(32, 104, 28, 28), out_channels=104, kernel_size=3, padding=2, dilation=2),
    "unet_planar": dict(input=(2, 32, 20, 160, 160), out_channels=32, kernel_size=(1, 3, 3), padding=(0, 1, 1)),
    "unet_down": dict(input=(2, 32, 64, 64, 64), out_channels=64, kernel_size=3, stride=2, padding=1),
    "vae_512": dict(input=(4, 512, 128, 128), out_channels=512, kernel_size=3, padding=1),
    "vae_256": dict(input=(4, 256, 256, 256), out_channels=256, kernel_size=3, padding=1),
    "vae_128": dict(input=(4, 128, 512, 512), out_channels=128, kernel_size=3, padding=1),
}


def modules(case: dict[str, Any]) -> list[nn.Module]:
    """Makes our module for the case, and PyTorch's."""
    keywords = {name: value for name, value in case.items() if name != "input"}
    kinds: tuple[Any, ...] = solutions.AvgPool3d, nn.AvgPool3d
    flat = len(case["input"]) == 4
    if "out_channels" in case:
        keywords["in_channels"] = case["input"][1]
        kinds = (solutions.Conv2d, nn.Conv2d) if flat else (solutions.Conv3d, nn.Conv3d)
    elif "groups" in case:
        keywords = {"in_channels": case["groups"], "out_channels": case["groups"]} | keywords
        kinds = (solutions.DepthwiseConv2d, nn.Conv2d) if flat else (solutions.DepthwiseConv3d, nn.Conv3d)
    return [kind(**keywords) for kind in kinds]


def passes(name: str, dtype: torch.dtype, channels_last: bool, ours: bool) -> list[Callable[[], object]]:
    """Returns the forward and the backward pass, each of which has run once."""

    def place(tensor: torch.Tensor) -> torch.Tensor:
        return convert(tensor, torch.device("cuda"), dtype, channels_last)

    module = modules(LAYERS[name])[not ours]._apply(place)
    x = place(torch.randn(LAYERS[name]["input"], device="cuda")).requires_grad_()
    y = module(x)
    dy = torch.randn_like(y)

    def backward() -> object:
        return torch.autograd.grad(y, [x, *module.parameters()], dy, retain_graph=True)

    # On autograd's one thread for the GPU, the backward pass's kernels would be built one after another.
    with torch.autograd.set_multithreading_enabled(False):
        backward()
    return [lambda: module(x), backward]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=list(LAYERS))
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--mma-sync", action="store_true", help="on Hopper, take the kernels that other GPUs get")
    arguments = parser.parse_args()
    if arguments.mma_sync:
        os.environ[MMA_SYNC] = "1"
    dtype, torch.backends.cudnn.benchmark = getattr(torch, arguments.dtype), True
    rows = [(name, channels_last) for name in arguments.layers for channels_last in (False, True)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        built = list(pool.map(lambda row: passes(row[0], dtype, row[1], ours=True), rows))
    print(f"{torch.cuda.get_device_name()}, {arguments.dtype}\n")
    print("| Layer | Input | First: forward | backward | Last: forward | backward |\n| --- | --- |" + " ---: |" * 4)
    for (name, channels_last), calls in zip(rows, built, strict=True):
        if not channels_last:
            print(f"| {name} | {'x'.join(map(str, LAYERS[name]['input']))} |", end="")
        for ours, theirs in zip(calls, passes(name, dtype, channels_last, ours=False), strict=True):
            time_ms = milliseconds(ours)
            print(f" {time_ms:.3f} ms, {milliseconds(theirs) / time_ms:.1f}x |", end="")
        print(end="\n" * channels_last, flush=True)


if __name__ == "__main__":
    main()
