"""Fits the rates of the estimates to stored times."""

import importlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy

from benchmarks.tune.rows import Row, choices, key_of
from solutions.geometry import Machine
from solutions.ops.families import FAMILIES
from solutions.runtime import RATES, Copy, Offer, Rates, rates

CLOCKS_PER_MS, LAUNCH_MS = 1.85e6, 0.003
TABLES = {id(table): name for name, table in RATES.items()}


class Timed(NamedTuple):
    parts: list[Offer | Copy]
    ms: float

    def estimated_ms(self, tables: Mapping[str, Rates]) -> float:
        return sum(part.clocks(tables[TABLES[id(part.rates)]]) for part in self.parts) / CLOCKS_PER_MS + LAUNCH_MS


def groups_of(path: Path) -> Iterator[list[Timed]]:
    """Yields the timed offers of each row. One that the planner no longer makes is left out."""
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        try:
            stored = json.loads(line)
            (capability, *limits), times = stored["machine"], stored["times"]
            layer = Row(*stored["row"]).layer(Machine(tuple(capability), *limits))
        except (ValueError, TypeError, KeyError) as error:
            raise SystemExit(f"line {number} of {path} holds no times of a known layer ({error!r})") from None
        names = {key.split()[0] for key in times}
        group = [
            Timed([variant, *filter(None, choice.copies)], ms)
            for choice in choices(layer, [family for family in FAMILIES if family.name in names])
            for variant, ms in zip(choice.offer.variants(), times.get(key_of(choice), ()), strict=False)
        ]
        yield from [group] * bool(group)


def fit(groups: Sequence[Sequence[Timed]], free: Sequence[tuple[str, str]]) -> dict[str, Rates]:
    """The order within a group matters more than its level, and most among offers that are or seem fast."""

    def tables_of(logs: numpy.ndarray) -> dict[str, Rates]:
        tables = {name: Rates(**vars(table)) for name, table in RATES.items()}
        for (name, key), value in zip(free, numpy.exp(logs), strict=True):
            setattr(tables[name], key, float(value))
        return tables

    def residuals(logs: numpy.ndarray) -> numpy.ndarray:
        tables, parts = tables_of(logs), [0.15 * (logs - start)]
        for group in groups:
            estimated, measured = numpy.log([(timed.estimated_ms(tables), timed.ms) for timed in group]).T
            weights = numpy.exp(-2.5 * numpy.minimum(measured - measured.min(), estimated - estimated.min()))
            offset = numpy.average(estimated - measured, weights=weights)
            parts += [3 * weights * (estimated - measured - offset), numpy.array([offset])]
        return numpy.concatenate(parts)

    start, optimize = (
        numpy.log([getattr(RATES[name], key) for name, key in free]),
        importlib.import_module("scipy.optimize"),
    )
    return tables_of(optimize.least_squares(residuals, start, loss="soft_l1", f_scale=0.15, max_nfev=20).x)


def regret(groups: Sequence[Sequence[Timed]], tables: Mapping[str, Rates]) -> str:
    """Says how much slower than the fastest offer the one with the least estimate is."""
    ratios = [min(g, key=lambda timed: timed.estimated_ms(tables)).ms / min(timed.ms for timed in g) for g in groups]
    return f"{numpy.exp(numpy.log(ratios).mean()):.3f}x the fastest on average, and {max(ratios):.2f}x at worst"


def refit(path: Path, wanted: Sequence[str], write: bool) -> None:
    """`wanted` names whole tables, or single rates as `table.key`."""
    groups = list(groups_of(path))
    timed = {TABLES[id(part.rates)] for group in groups for each in group for part in each.parts}
    free = [(name, key) for name in sorted(timed) for key in vars(RATES[name]) if {name, f"{name}.{key}"} & set(wanted)]
    if not free:
        raise SystemExit(f"{path} holds no times that depend on those rates")
    tables, text = fit(groups, free), rates.PATH.read_text(encoding="utf-8")
    for name, key in free:
        value = float(f"{getattr(tables[name], key):.3g}")
        print(f"{name}.{key}: {getattr(RATES[name], key):g} -> {value:g}")
        text = re.sub(rf"(\[{name}\].*?\n{key} = )\S+", rf"\g<1>{value:g}", text, count=1, flags=re.DOTALL)
    print(f"Over {len(groups)} rows, the choice took {regret(groups, RATES)}.\nIt now takes {regret(groups, tables)}.")
    if write:
        rates.PATH.write_text(text, encoding="utf-8")
