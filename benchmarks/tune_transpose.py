"""Checks and times the planner's choice against other tilings of conv_transpose3d's kernels. Needs a GPU.

python -m benchmarks.tune_transpose [CASE...] [--variants N]
"""

import argparse
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import nn

from benchmarks.stopwatch import milliseconds
from problems.conv_transpose3d import reference
from solutions.conv_transpose import choose
from solutions.dense import transpose_gemm, transpose_narrow
from solutions.depthwise import transpose_stencil
from solutions.kernel import Kernel, Layout, Plan
from solutions.machine import Machine, machine_of
from solutions.transpose_geometry import Transpose, make_axes


def describe(case: str, dtype: torch.dtype, machine: Machine) -> tuple[nn.ConvTranspose3d, Transpose]:
    module = reference.Model(*reference.get_init_inputs(case))
    size, groups = reference.CASES[case]["input"], module.groups
    names = ("kernel_size", "stride", "padding", "dilation", "output_padding")
    axes = make_axes(size[2:], **{name: getattr(module, name) for name in names})
    return module, Transpose(size[0], size[1] // groups, module.out_channels // groups, groups, axes, dtype, machine)


def variants(layer: Transpose) -> Iterator[tuple[str, Plan | None]]:
    """The planner's choice, then the others from the most promising down."""
    chosen = choose(layer)
    assert chosen
    yield "chosen", chosen
    if "stencil" in chosen.file:
        for threads, cells, kilobytes in itertools.product((256, 128), (4, 2), (32, 16, 48, 8)):
            label = f"cells={cells} threads={threads} tile={kilobytes}K"
            yield label, transpose_stencil.plan(layer, cells, threads, kilobytes << 10)
    elif "narrow" in chosen.file:
        for threads, blocks in ((384, 1), (576, 1), (160, 2), (192, 2), (288, 2), (160, 3), (128, 3)):
            yield f"threads={threads} blocks={blocks}", transpose_narrow.plan(layer, threads, blocks)
    else:
        # Neighbours in the estimate tend to be alike, so each repeat of a shape of tile is put back a little.
        seen: Counter[tuple[int, ...]] = Counter()
        ranked = []
        for t in sorted(transpose_gemm.tilings(layer), key=transpose_gemm.Tiling.clocks):
            shape = (t.d.fold * t.h.fold, t.run, t.columns, t.threads)
            ranked.append((t.clocks() * 1.1 ** seen[shape], t))
            seen[shape] += 1
        for _, t in sorted(ranked, key=lambda pair: pair[0]):
            label = f"fold={t.d.fold}{t.h.fold} run={t.run} columns={t.columns} chunks={t.chunks} "
            yield label + f"groups={t.groups_d}x{t.groups_h} blocks={t.blocks_per_sm} ~{t.clocks():.0f}", t.plan()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(reference.CASES))
    parser.add_argument("--variants", type=int, default=8)
    arguments = parser.parse_args()
    device = torch.device("cuda", 0)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = []
        for case, dtype in itertools.product(arguments.cases, (torch.float32, torch.bfloat16)):
            module, layer = describe(case, dtype, machine_of(device))
            source = Layout(layer.in_size, torch.empty(layer.in_size, device="meta").stride())
            plans = itertools.islice(((label, plan) for label, plan in variants(layer) if plan), arguments.variants)
            builds = [(label, pool.submit(Kernel, plan, source, layer.output, layer.machine)) for label, plan in plans]
            jobs.append((case, module.to(device, dtype), layer, builds))
    for case, module, layer, builds in jobs:
        print(case, layer.dtype, flush=True)
        x = torch.randn(layer.in_size, device=device, dtype=layer.dtype)
        expected = module(x).float()
        for label, build in builds:
            y = torch.full_like(expected, torch.nan, dtype=layer.dtype)
            call = partial(build.result(), x, module.weight, module.bias, y)
            call()
            error = (y - expected).abs().max() / expected.std()
            print(f"  {milliseconds(call):.4f} ms  error {error:.0e}  {label}", flush=True)


if __name__ == "__main__":
    main()
