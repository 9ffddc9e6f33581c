"""Checks and times the planner's choice against other tilings of the dense kernels and of the depthwise boxes.

python -m benchmarks.tune_tiles TIMES.jsonl [LAYER...] [--variants N]    appends times; needs a GPU
python -m benchmarks.tune_tiles TIMES.jsonl --fit                        prints the estimates' rates; needs scipy

A layer is a scored case or one of benchmarks/layers.py.
"""

import importlib
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import fitting
from benchmarks.layers import LAYERS
from benchmarks.stopwatch import milliseconds
from solutions import tensors, windows
from solutions.dense import plans, staged_gemm, staged_ring, staged_weights
from solutions.dense.geometry import Dense, Side
from solutions.depthwise import box
from solutions.kernel import Kernel, Layout, Plan
from solutions.machine import Machine, machine_of
from solutions.stencil.geometry import Stencil

TRANSPOSED = importlib.import_module("problems.conv_transpose3d.reference").CASES
CASES = {name: case for name, case in (LAYERS | TRANSPOSED).items() if "groups" in case or "out_channels" in case}
for _problem in ("dilated_conv2d", "dilated_conv3d", "depthwise_conv2d", "depthwise_conv3d"):
    CASES |= importlib.import_module(f"problems.{_problem}.reference").CASES


class Row(NamedTuple):
    name: str
    dtype: str
    channels_last: bool
    role: Any


class Variant(NamedTuple):
    label: str
    plan: Plan
    source: Layout
    target: Layout


def describe(name: str) -> tuple[tuple[windows.Window, ...], list[tuple[int, ...]], int]:
    """The windows, the sizes of the big side, the small side and the weights, and the groups."""
    case = CASES[name]
    (batch, channels, *extents), groups = case["input"], case.get("groups", 1)
    kernel, stride, padding, dilation, extra = (
        windows.per_axis(key, case.get(key, int(not key.endswith("padding"))), len(extents), least=0)
        for key in ("kernel_size", "stride", "padding", "dilation", "output_padding")
    )
    counts = channels, case.get("out_channels", channels)
    if name in TRANSPOSED:
        axes = zip(extents, kernel, stride, padding, extra, strict=True)
        extents, counts = [(n - 1) * s - 2 * p + k + e for n, k, s, p, e in axes], counts[::-1]
    found = (windows.Window(), *windows.convolution_windows(extents, kernel, stride, padding * 2, dilation))[-3:]
    starts = (batch, counts[0]), (batch, counts[1]), (counts[1], counts[0] // groups)
    fields = "extent", "out_extent", "size"
    return found, [(*start, *(getattr(w, f) for w in found)) for start, f in zip(starts, fields, strict=True)], groups


def _label(t: Any) -> str:
    """The free choices."""
    numbers: dict[str, object] = {
        name: vars(t)[name] for name in t.__dataclass_fields__ if isinstance(vars(t)[name], int)
    }
    if hasattr(t, "cuts"):
        numbers["merge"] = t.layer.merge
        numbers["taps"] = "x".join(f"{cut.taps.size}/{cut.taps.step}/{cut.taps.lattice}" for cut in t.cuts)
        numbers["cells"] = "x".join(str(cut.cells) for cut in t.cuts)
    return " ".join([type(t).__module__.rpartition(".")[2], *(f"{name}={value}" for name, value in numbers.items())])


def candidates(row: Row, machine: Machine) -> Iterator[tuple[float, str, Any, Layout, Layout]]:
    """The estimate, the label, the tiling, and the layouts that it takes."""
    found, sizes, groups = describe(row.name)
    big, small, weight = (tensors.dense(size, row.channels_last) for size in sizes)
    (source, target), dtype = (small, big) if row.role == "scatter" else (big, small), getattr(torch, row.dtype)
    if groups == 1 or weight.size[1] > 1:
        layer = Dense(found, big.size[0], groups, weight, dtype, machine)
        bias: Any = ("big" if row.name in TRANSPOSED else "small") * (row.role == "weight")
        for c in plans.choices(layer, row.role, Side(source), Side(target), bias * CASES[row.name].get("bias", True)):
            copies = f" copies={c.source.layout != source:d}{c.target.layout != target:d}"
            yield c.clocks, _label(c.tiling) + copies, c.tiling, c.source.layout, c.target.layout
    elif row.role != "scatter":
        role: Any = "forward" if row.role == "gather" else "weight"
        for tiling in box.tilings(Stencil(role, False, found, source, target, dtype, machine)):
            yield from ((t.clocks(), _label(t), t, source, target) for t in tiling.with_rounds())


def variants(row: Row, machine: Machine) -> Iterator[Variant]:
    """The best estimate first. Each choice that has been tried already puts a tiling back a little."""
    ranked = sorted(candidates(row, machine), key=lambda entry: entry[0])
    seen: Counter[str] = Counter()
    while ranked:
        entry = min(ranked, key=lambda entry: entry[0] * 1.03 ** sum(seen[word] for word in entry[1].split()))
        ranked = [other for other in ranked if other[1] != entry[1]]
        _, label, tiling, *layouts = entry
        seen.update(label.split())
        bias = [CASES[row.name].get("bias", True)] * isinstance(tiling, box.Tiling)
        yield Variant(label, tiling.plan(*bias), *layouts)


def answers(name: str) -> dict[str, torch.Tensor]:
    """Operands that every type holds exactly, and PyTorch's results for them in float32."""
    found, sizes, groups = describe(name)
    big, small, weight = (torch.randn(size, device="cuda").bfloat16().float().requires_grad_() for size in sizes)
    stride, padding, dilation = ([getattr(w, field) for w in found] for field in ("stride", "before", "dilation"))
    gathered = torch.conv3d(big, weight, None, stride, padding, dilation, groups)
    results = gathered, *torch.autograd.grad(gathered, [big, weight], small)
    names = "big", "small", "filters", "gather", "scatter", "weight"
    return {name: tensor.detach() for name, tensor in zip(names, (big, small, weight, *results), strict=True)}


def measure(row: Row, variant: Variant, kernel: Kernel, known: dict[str, torch.Tensor]) -> tuple[float, float]:
    """The kernel's time without its copies, and its largest error over the result's deviation."""

    def placed(name: str, layout: Layout | None = None) -> torch.Tensor:
        """Outputs start as NaN, and a packed copy has zeros after its channels."""
        value = known[name]
        layout = layout or tensors.dense(value.shape, row.channels_last)
        tensor = torch.empty_strided(layout.size, layout.stride, dtype=variant.plan.dtype, device="cuda")
        if name in ("gather", "scatter", "weight"):
            return tensor.fill_(torch.nan)
        tensor.zero_()[:, : value.shape[1]] = value
        return tensor

    operands: list[Any] = [placed("small" if row.role == "scatter" else "big", variant.source)]
    outputs = {row.role: placed(row.role)}
    if row.role == "weight":
        bias = operands[0].new_empty(max(variant.source.size[1], variant.target.size[1]))
        operands += [placed("small", variant.target), outputs["weight"], bias]
        if variant.plan.file == box.GRADIENTS:
            operands += [placed("filters"), outputs.setdefault("scatter", placed("scatter"))]
    else:
        operands += [placed("filters"), None, outputs[row.role]]
    time_ms = milliseconds(partial(kernel, *operands), repeats=4)
    errors = [(found - known[name]).abs().max() / known[name].std() for name, found in outputs.items()]
    return time_ms, torch.stack(errors).max().item()


def rows(names: list[str]) -> list[Row]:
    fields = itertools.product(names, ("float32", "bfloat16"), (False, True), ("gather", "scatter", "weight"))
    return [Row(*each) for each in fields]


def tune(names: list[str], count: int, path: Path) -> None:
    machine = machine_of(torch.device("cuda", 0))
    jobs = [(row, variant) for row in rows(names) for variant in itertools.islice(variants(row, machine), count)]
    with ThreadPoolExecutor(os.cpu_count()) as builders:
        kernels = list(builders.map(lambda job: Kernel(job[1].plan, job[1].source, job[1].target, machine), jobs))
    for name, entries in itertools.groupby(zip(jobs, kernels, strict=True), lambda entry: entry[0][0].name):
        known = answers(name)
        for (row, variant), kernel in entries:
            time_ms, error = measure(row, variant, kernel, known)
            fitting.append(path, row, machine, variant.label, time_ms)
            print(*row, f"{time_ms:.4f} ms  error {error:.0e}  {variant.label}", flush=True)


def fit(path: Path) -> None:
    groups = []
    for row, machine, entries in fitting.read(path):
        tilings = {label: tiling for _, label, tiling, *_ in candidates(Row(*row), machine)}
        groups.append([(tilings[label], time_ms) for label, time_ms in entries if label in tilings])
    for rates, kinds in ((box.RATES, box.Tiling), (staged_ring.RATES, staged_gemm.Tiling | staged_weights.Tiling)):
        timed = ([(t.clocks, time_ms) for t, time_ms in group if isinstance(t, kinds)] for group in groups)
        fitting.print_fit(rates, [group for group in timed if group])


def main() -> None:
    fitting.main(__doc__, CASES, tune, fit)


if __name__ == "__main__":
    main()
