"""Checks and times a few offers of each family on each row."""

import itertools
import json
import multiprocessing
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.stopwatch import milliseconds
from benchmarks.tune.rows import Row, choices, key_of, numbers_of
from solutions.geometry import Machine, machine_of
from solutions.ops.binding import Pass
from solutions.ops.families import FAMILIES, GENERAL
from solutions.routing import routes
from solutions.runtime import planner
from solutions.runtime.kernel import build_all, kernels_of

TUNED = {family.name: family for family in FAMILIES if family not in GENERAL}


def _varied(found: Sequence[planner.Choice]) -> Iterator[planner.Choice]:
    """Yields the best estimate first. Each choice that has been tried already puts an offer back a little."""
    best = [(choice, numbers_of(choice)) for choice in sorted(found, key=lambda c: c.clocks)[:300]]
    common = set.intersection(*(numbers for _, numbers in best)) if len(best) > 1 else set()
    ranked = [(choice, numbers - common or numbers) for choice, numbers in best]
    seen: Counter[tuple[str, int]] = Counter()
    while ranked:
        ranked.sort(key=lambda pair: -pair[0].clocks * 1.3 ** (sum(seen[each] for each in pair[1]) / len(pair[1])))
        choice, numbers = ranked.pop()
        seen.update(numbers)
        yield choice


def _pick(row: Row, machine: Machine, wanted: Sequence[str], count: int) -> list[tuple[Any, ...]]:
    """Runs in another process. A family cannot be pickled, so its name stands for it."""
    layer = row.layer(machine)
    if (layer.pooling and layer.role == "weight") or not any(
        next(choices(layer, [TUNED[n]]), None) for n in wanted if n in TUNED
    ):
        return []
    found = (
        itertools.islice(_varied(list(choices(layer, [family]))), count if name in wanted else 1)
        for name, family in TUNED.items()
    )
    return [(c.clocks, c.family.name, c.offer, c.copies) for each in found for c in each]


def _operands(row: Row) -> list[Any]:
    """Makes x, dy and the weights."""
    like = torch.empty(0, dtype=getattr(torch, row.dtype), device="cuda")
    return [layout and layout.empty(like).normal_() for layout in row.layouts()]


def _call(row: Row, run: Pass, x: Any, dy: Any, weight: Any) -> tuple[Callable[[], None], torch.Tensor]:
    """Returns the call, and the tensor that it fills."""
    result = torch.full_like({"forward": dy, "input": x, "weight": weight}[row.pass_], torch.nan)
    if row.pass_ != "weight":
        return partial(run.convolve, result, x if row.pass_ == "forward" else dy, weight), result
    big, small = (dy, x) if row.arguments.kind == "transposed" else (x, dy)
    return partial(run.correlate, big, small, weight, result, dy.new_empty(dy.shape[1]), torch.empty_like(x)), result


def _expected(row: Row, x: Any, dy: Any, weight: Any) -> Any:
    x, dy, weight = (None if tensor is None else tensor.float().contiguous().detach() for tensor in (x, dy, weight))
    operand = {"input": x, "weight": weight}.get(row.pass_)
    operand = None if operand is None else operand.requires_grad_()
    y = routes.forward(row.arguments, False, x, weight, None)
    return y if operand is None else torch.autograd.grad(y, operand, dy)[0]


def measure(rows: Sequence[Row], families: Sequence[str], count: int, path: Path) -> None:
    machine = machine_of(torch.device("cuda", 0))
    with multiprocessing.get_context("fork").Pool() as pool:
        picked = pool.map(partial(_pick, machine=machine, wanted=families, count=count), rows, chunksize=1)
    jobs = {
        row: [planner.Choice(clocks, TUNED[name], offer, copies) for clocks, name, offer, copies in found]
        for row, found in zip(rows, picked, strict=True)
        if found
    }
    calls = (_call(row, Pass(choice), *_operands(row))[0] for row in jobs for choice in jobs[row])
    build_all((kernel for call in calls for kernel in kernels_of(call)), progress=True)
    for row, tried in jobs.items():
        operands, times = _operands(row), {}
        expected = _expected(row, *operands)
        print(*row)
        for choice in sorted(tried, key=lambda choice: choice.clocks):
            runs = [_call(row, Pass(choice._replace(offer=each)), *operands) for each in choice.offer.variants()]
            found = times[key_of(choice)] = [round(milliseconds(call, repeats=5), 5) for call, _ in runs]
            error = torch.stack([(result - expected).abs().max() for _, result in runs]).max() / expected.std()
            print(
                f"  {min(found):.4f} ms  {choice.clocks:9.0f} clocks  error {error:.0e}  {key_of(choice)}", flush=True
            )
        with path.open("a") as file:
            line = {"row": row, "gpu": torch.cuda.get_device_name(), "machine": machine, "times": times}
            print(json.dumps(line), file=file)
