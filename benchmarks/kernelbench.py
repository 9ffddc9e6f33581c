"""Judges and times the library on the convolution and pooling problems of a KernelBench clone. Needs a GPU.

With --fuse, each problem runs as it is under `solutions.fuse`. Without it, our module takes the place of each layer
that has one, and of level 2 only the first convolution runs. Results are appended to a file, and a second run does what
is missing or was wrong. With --jobs, as many problems are checked side by side as fit in the GPU's memory.

python -m benchmarks.kernelbench CLONE RESULTS.jsonl [--level N] [--fuse] [--no-baselines] [--jobs N] [--match REGEX]
"""

import argparse
import math
import re
import statistics
import sys
import threading
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import sweep
from harness import Record, UsageError, evaluate
from harness.batch.seats import Seats
from harness.cli.table import number
from harness.device.memory import evaluation_bytes
from harness.problem.source import run_module

_TRACING = threading.Lock()  # The counter of products hooks every module, in every thread.
SECONDS = 900  # Either compiler takes minutes over a network of 200 layers.
NAMES = re.compile("conv|pooling", re.IGNORECASE)
SOLUTION = """
import solutions

class ModelNew(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        {}
"""
SWAPPED = SOLUTION.format("for m in self.modules(): m.__class__ = getattr(solutions, type(m).__name__, type(m))")
# The record keeps what a solution prints, and so what each chain became.
REPORTING = "once = self.register_forward_hook(lambda *_: once.remove() or print(solutions.report(self)))"
FUSED = SOLUTION.format(f"solutions.fuse(self)\n        {REPORTING}")
ONE_LAYER = """
import torch

class Model(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.{layer!r})

def get_inputs():
    return [torch.rand({shape})]

def get_init_inputs():
    return []
"""


def reference_of(problem: Path, alone: bool) -> str:
    """Returns the source to judge against. It declares its products, so that the floor counts them.

    With `alone`, it holds only the problem's first convolution.
    """
    module, calls = run_module(problem, f"kernelbench_{problem.stem}"), []
    with torch.device("meta"):
        model, inputs = module.Model(*module.get_init_inputs()), module.get_inputs()
        for layer in model.modules():
            if isinstance(layer, nn.modules.conv._ConvNd):
                layer.register_forward_pre_hook(lambda layer, given: calls.append((layer, given[0])))
        model(*inputs)
    if alone and not calls:
        raise UsageError("it calls no convolution")
    with FlopCounterMode(display=False) as counter:
        for layer, x in calls[: 1 if alone else None]:
            layer.forward(x)
    first = {"layer": calls[0][0], "shape": tuple(calls[0][1].shape)} if calls else {}
    source = ONE_LAYER.format(**first) if alone else problem.read_text(encoding="utf-8")
    return f"{source}\n\ndef get_flops(case=None):\n    return {counter.get_total_flops()}\n"


def memory_of(reference: str) -> int:
    """Estimates the GPU memory of an evaluation from its inputs and the largest output of any of its modules."""
    names, outputs = dict[str, Any](), list[int]()
    with torch.device("meta"):
        exec(reference, names)
        model, inputs = names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()
        for layer in model.modules():
            layer.register_forward_hook(lambda layer, given, output: outputs.append(getattr(output, "nbytes", 0)))
        model(*inputs)
    return evaluation_bytes(sum(getattr(each, "nbytes", 0) for each in inputs) + max(outputs))


def _device_bytes() -> float:
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else math.inf


@cache
def _judged(reference: str, fuse: bool, baselines: tuple[str, ...], seats: int) -> list[Record]:
    """Several problems of level 2 start with the same convolution. A run with more `seats` is another run."""
    solution = reference + (FUSED if fuse else SWAPPED)  # It is our own code, and should share the cache of builds.
    limits = {"timeout": SECONDS, "compile_timeout": SECONDS}
    return evaluate(reference, solution, baselines=baselines, timing_seconds=0.5, sandbox=False, **limits)


def attempt(problem: Path, level: int, fuse: bool, baselines: tuple[str, ...], seats: Seats) -> sweep.Row:
    """Waits until the problem fits beside the others. Short of memory, cuDNN would choose among fewer engines."""
    try:
        with _TRACING:
            reference = reference_of(problem, level == 2 and not fuse)
            wanted = seats.for_memory(memory_of(reference) / _device_bytes())
        with seats.taken(lambda: wanted):
            (record,) = _judged(reference, fuse, baselines, wanted)
        if record.time_ms and len(record.baselines_ms) < len(baselines):  # The others may have taken its memory.
            with seats.taken(lambda: seats.each):
                (record,) = _judged(reference, fuse, baselines, seats.each)
    except UsageError as error:
        return {"right": False, "summary": str(error)}
    summary = f"{record.time_ms:.3f} ms" if record.time_ms else f"{record.status}: {record.message}"
    return {"right": record.status == "correct", "summary": summary, "record": record.to_dict()}


def is_folded(record: Record) -> bool:
    return "folded" in record.flags


def table(rows: Sequence[sweep.Row]) -> str:
    records = {row["problem"]: Record.from_dict(row["record"]) for row in rows if "record" in row}
    lines = ["| Problem | Verdict | Floor ms | Tuned ms | Our ms | Over tuned | Off the floor |"]
    lines += ["| --- | --- |" + " ---: |" * 5]
    for name in (row["problem"] for row in rows):
        cells = ["refused", *"-" * 5]
        if r := records.get(name):
            times = (number(ms, "{:.2f}") for ms in (r.floor_ms, r.tuned_ms, r.time_ms))
            ratios = (number(ratio, "{:.2f}x") for ratio in (r.speedup_tuned, r.floor_share and 1 / r.floor_share))
            cells = [r.status + ", folded" * is_folded(r), *times, *ratios]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines + _means(list(records.values())) * (len(rows) > 1))


def _means(records: Sequence[Record]) -> list[str]:
    lines = []
    if gaps := [1 / r.floor_share for r in records if r.floor_share]:
        devices = ", ".join(sorted({r.device for r in records}))
        figures = f"{statistics.geometric_mean(gaps):.2f}x off the floor, and {max(gaps):.2f}x at worst"
        lines += ["", f"The {len(gaps)} problems that were timed on {devices} are {figures}."]
    lines += _gains("with a baseline", records)
    plain = [record for record in records if not is_folded(record)]
    return lines + _gains("that are not folded", plain) * (len(plain) < len(records))


def _gains(which: str, records: Sequence[Record]) -> list[str]:
    if not (gains := [r.speedup_tuned for r in records if r.speedup_tuned]):
        return []
    figures = f"{statistics.geometric_mean(gains):.2f}x as fast as tuned (median {statistics.median(gains):.2f}x)"
    return [f"The {len(gains)} {which} are {figures}, and the slowest is at {min(gains):.3f}x."]


def _convolves_or_pools(file: Path) -> bool:
    """The problems of level 3 are named after their networks."""
    return b"nn.Conv" in file.read_bytes() if file.parent.name == "level3" else bool(NAMES.search(file.name))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path)
    parser.add_argument("--level", type=int, choices=(1, 2, 3), default=1)
    parser.add_argument("--fuse", action="store_true", help="run each whole problem under solutions.fuse")
    parser.add_argument("--no-baselines", action="store_true", help="time against the floor alone, which is quicker")
    sweep.add_arguments(parser)
    arguments = parser.parse_args(argv)
    files = filter(_convolves_or_pools, arguments.clone.glob(f"**/level{arguments.level}/*.py"))
    if not (problems := sweep.matching(files, arguments)):
        parser.error(f"{arguments.clone} has no folder level{arguments.level} with such problems")
    baselines = () if arguments.no_baselines else ("cudnn", "compile")
    seats = Seats(["the GPU"], arguments.jobs)
    each = partial(attempt, level=arguments.level, fuse=arguments.fuse, baselines=baselines, seats=seats)
    rows = sweep.run(problems, each, arguments)
    right = sum(row["right"] for row in rows)
    print(f"\n{table(rows)}\n\n{right} of {len(problems)} are correct, and {len(problems) - len(rows)} were not run.")
    return int(right < len(problems))


if __name__ == "__main__":
    sys.exit(main())
