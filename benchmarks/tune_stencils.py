"""Times the planner's choice against other tilings of the stencils, and fits the rates of its estimate to the times.

python -m benchmarks.tune_stencils TIMES.jsonl [LAYER...] [--variants N]    appends times; needs a GPU
python -m benchmarks.tune_stencils TIMES.jsonl --fit                        prints the rates; needs scipy

A layer is a scored case or one of benchmarks/layers.py.
"""

import importlib
import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import fitting
from benchmarks.layers import LAYERS
from benchmarks.stopwatch import milliseconds
from solutions import tensors, windows
from solutions.depthwise import plans as depthwise
from solutions.kernel import Kernel, Plan
from solutions.machine import Machine, machine_of
from solutions.pool import plans as pool
from solutions.stencil import cost, search
from solutions.stencil.geometry import Stencil
from solutions.stencil.tiling import Tiling, Walk

CASES = {name: case for name, case in LAYERS.items() if "out_channels" not in case}
for _problem in ("depthwise_conv3d", "depthwise_conv2d", "avg_pool3d"):
    CASES |= importlib.import_module(f"problems.{_problem}.reference").CASES


def describe(name: str, dtype: str, channels_last: bool, role: Any, machine: Machine) -> Stencil:
    case = CASES[name]
    (batch, channels, *extents), pooling = case["input"], "groups" not in case
    kernel = windows.per_axis("kernel_size", case["kernel_size"], len(extents))
    stride, padding, dilation = (
        windows.per_axis(key, case.get(key, default), len(extents), least=0)
        for key, default in (("stride", kernel if pooling else 1), ("padding", 0), ("dilation", 1))
    )
    if pooling:
        axes = windows.pooling_windows(extents, kernel, stride, padding, case.get("ceil_mode", False))
    else:
        axes = windows.convolution_windows(extents, kernel, stride, padding * 2, dilation)
    axes = (windows.Window(), *axes)[-3:]
    x = tensors.dense((batch, channels, *(axis.extent for axis in axes)), channels_last)
    y = tensors.dense((batch, case.get("out_channels", channels), *(axis.out_extent for axis in axes)), channels_last)
    source, target = (y, x) if role == "input" else (x, y)
    return Stencil(role, pooling, axes, source, target, getattr(torch, dtype), machine)


def choices(t: Tiling) -> str:
    shape = f"taps={t.d.size}x{t.h.size} tile={t.h.tile}x{t.w.tile} filters={t.filters} block={t.lanes}x{t.spots}"
    return f"{shape} ahead={t.ahead} gather={t.gather} shared={t.shared_weights} skips={t.skips} march={t.d.extent}"


def variants(stencil: Stencil) -> Iterator[Walk]:
    """The planner's choice first. Each choice that has been tried already puts a tiling back a little."""
    ranked = [(clocks, walk) for clocks, walk in map(search.best_walk, search.tilings(stencil)) if walk]
    seen: Counter[str] = Counter()
    while ranked:
        ranked.sort(key=lambda pair: -pair[0] * 1.02 ** sum(seen[word] for word in choices(pair[1].tiling).split()))
        walk = ranked.pop()[1]
        seen.update(choices(walk.tiling).split())
        yield walk


def bound(name: str, walk: Walk) -> Kernel:
    view = walk.tiling.stencil
    counting = pool.Counting(CASES[name].get("count_include_pad", True), CASES[name].get("divisor_override"))
    plan: Plan = pool.tuned(walk, counting) if view.pooling else depthwise.tuned(walk)
    return Kernel(plan, view.source, view.target, view.machine)


def measure(names: list[str], count: int, path: Path) -> None:
    device = torch.device("cuda", 0)
    rows = itertools.product(names, ("float32", "bfloat16"), (False, True), ("forward", "input", "weight"))
    stencils = {
        row: describe(*row, machine_of(device)) for row in rows if "groups" in CASES[row[0]] or row[3] != "weight"
    }
    picked = {row: list(itertools.islice(variants(stencil), count)) for row, stencil in stencils.items()}
    with ThreadPoolExecutor(os.cpu_count()) as builders:
        list(builders.map(lambda job: bound(*job), [(row[0], walk) for row in picked for walk in picked[row]]))
    for row, s in stencils.items():
        sizes = math.prod(s.source.size), math.prod(s.target.size), s.filters * s.taps, s.filters
        source, target, weight, bias = (torch.randn(size, device=device, dtype=s.dtype) for size in sizes)
        operands = (source, target, weight, bias) if s.role == "weight" else (source, weight, bias, target)
        print(*row)
        for tiling in (walk.tiling for walk in picked[row]):
            times = []
            for walk in search.walks(tiling):
                call = partial(bound(row[0], walk), *((source, target) if s.pooling else operands))
                times.append([milliseconds(call, repeats=3), walk.steps, walk.parts])
            fitting.append(path, row, s.machine, choices(tiling), times)
            print(f"  {min(times)[0]:.4f} ms  {choices(tiling)} steps={min(times)[1]}", flush=True)


def fit(path: Path) -> None:
    groups: list[fitting.Group] = []
    for (name, dtype, channels_last, role), machine, entries in fitting.read(path):
        stencil = describe(name, dtype, channels_last, role, machine)
        tilings = {choices(tiling): tiling for tiling in search.tilings(stencil)}
        known = [(tilings[key], times) for key, times in entries if key in tilings]
        timed = [
            (partial(cost.clocks, Walk(t, *walk), cost.step_of(t)), ms) for t, times in known for ms, *walk in times
        ]
        groups += [timed] * bool(timed)
    fitting.print_fit(cost.RATES, groups)


def main() -> None:
    fitting.main(__doc__, CASES, measure, fit)


if __name__ == "__main__":
    main()
