"""Renders the docs' tables of networks and training blocks from their records."""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness.cli.markdown import table
from harness.problem.locate import ROOT

RUNS = ROOT / "benchmarks" / "runs"
Records = Sequence[Mapping[str, Any]]
TIMES = {"graph_ms": "in a CUDA graph", "ms": "with no graph", "optimizer_ms": "with AdamW and no graph"}


def stored(name: str) -> Records:
    return [*map(json.loads, (RUNS / f"{name}.jsonl").read_text(encoding="utf-8").splitlines())]


def speedups(records: Records, key: str) -> list[float]:
    return [theirs / ours for theirs, ours in (each[key] for each in records)]


def _pair(figures: Sequence[float] | None, form: str, factor: float = 1) -> str:
    return " / ".join(format(each * factor, form) for each in figures) if figures else ""


def _cells(record: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Work", record["network"] + " (folded)" * record.get("folded", False)
    for key in (key for key in TIMES if key in record):
        yield f"ms {TIMES[key]}", _pair(record[key], ".2f")
        yield f"Speed-up {TIMES[key]}", f"{speedups([record], key)[0]:.2f}x"
    yield "Peak GB", _pair(record["peak_gb"], ".2f")
    yield "Error, %", _pair(record.get("error"), ".3g", 100)
    if "eager_error" in record:
        yield "Eager's error, %", _pair([record["eager_error"]], ".3g", 100)


def table_of(name: str) -> str:
    rows = [dict(_cells(each)) for each in stored(name)]
    means = {key: statistics.geometric_mean(speedups(stored(name), key)) for key in TIMES if key in stored(name)[0]}
    last = {"Work": "geometric mean"} | {f"Speed-up {TIMES[key]}": f"{mean:.2f}x" for key, mean in means.items()}
    return table([*rows, dict.fromkeys(rows[0], "") | last], 1)
