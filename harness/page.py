"""Stored records as the leaderboard's Markdown."""

import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from harness.record import Record
from harness.table import number

INTRODUCTION = """\
# Leaderboard

Rendered from `results/` by `python -m harness.leaderboard`. Times are device times with a cold L2.
*Tuned* is the faster of `cudnn.benchmark` and `torch.compile`, timed in the same run. *Of floor* is the floor over
the time. Summaries are geometric means, and a speed-up in **bold** is a loss. A *stale* row was measured on source
that has changed since. [docs/timing.md](docs/timing.md) has the method."""

IsStale = Callable[[Record], bool]


def plain(text: str) -> str:
    """Keeps a name or a message from being read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&~!#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _grouped(records: Iterable[Record], key: Callable[[Record], Any]) -> list[tuple[Any, list[Record]]]:
    groups: dict[Any, list[Record]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return sorted(groups.items(), key=lambda pair: pair[0])


def _table(rows: Sequence[dict[str, str]], left: int) -> str:
    """The first `left` columns are text, and the others numbers."""
    titles = list(rows[0])
    lines = [titles, ["---" if i < left else "---:" for i in range(len(titles))], *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _times(speedup: float | None) -> str:
    return number(speedup, "**{:.2f}x**" if speedup is not None and speedup < 1 else "{:.2f}x")


def _mean(values: Iterable[float | None]) -> float | None:
    """Only of a full set, so that a failed row cannot raise it."""
    listed = list(values)
    return statistics.geometric_mean(filter(None, listed)) if all(listed) else None


def _entry(record: Record) -> tuple[str, str, str, bool]:
    return record.problem, record.solution, record.layout, record.pass_ == "backward"


def _summary(rows: list[Record], is_stale: IsStale) -> dict[str, str]:
    first, worst = rows[0], min(rows, key=lambda row: row.speedup_tuned or 0)
    stale = sum(map(is_stale, rows))
    return {
        "Problem": plain(first.problem),
        "Solution": plain(first.solution),
        "Channels": plain(first.layout.removeprefix("channels_")),
        "Pass": plain(first.pass_),
        "Correct": f"{sum(row.status == 'correct' for row in rows)} of {len(rows)}" + f", {stale} stale" * bool(stale),
        "Over eager": _times(_mean(row.speedup for row in rows)),
        "Over tuned": _times(_mean(row.speedup_tuned for row in rows)),
        "Of floor": number(_mean(row.floor_share for row in rows), "{:.0%}"),
        "Worst row": f"{_times(worst.speedup_tuned)} ({plain(worst.case)}, {plain(worst.dtype)})",
    }


def _case(record: Record, is_stale: IsStale) -> dict[str, str]:
    status = record.status if record.status == "correct" else f"{record.status} ({record.reason})"
    interval = record.speedup_tuned_ci
    return {
        "Case": plain(record.case),
        "dtype": plain(record.dtype),
        "Status": plain(", ".join([status, *record.flags, *["stale"] * is_stale(record)])),
        "ms": number(record.time_ms, "{:.4f}"),
        "Eager ms": number(record.eager_ms, "{:.4f}"),
        "Tuned ms": number(record.tuned_ms, "{:.4f}"),
        "Over eager": _times(record.speedup),
        "Over tuned": _times(record.speedup_tuned),
        "95% interval": f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else "-",
        "Of floor": number(record.floor_share, "{:.0%}"),
        "Extra MB": number(record.extra_memory_bytes and record.extra_memory_bytes / 1e6, "{:.2f}"),
    }


def _cases(rows: list[Record], is_stale: IsStale) -> list[str]:
    first = rows[0]
    title = f"{first.problem}: {first.solution}, {first.layout.replace('_', ' ')}, {first.pass_}, on {first.device}"
    blocks = [f"### {plain(title)}", _table([_case(row, is_stale) for row in rows], left=3)]
    notes = [f"- {plain(f'{row.case}, {row.dtype}: {row.message}')}" for row in rows if row.message]
    return blocks + ["\n".join(notes)] * bool(notes)


def render(records: Sequence[Record], is_stale: IsStale) -> str:
    summaries, cases = [], []
    for device, on_device in _grouped(records, lambda record: record.device):
        entries = [rows for _, rows in _grouped(on_device, _entry)]
        versions = sorted({f"{name} {value}" for record in on_device for name, value in record.versions.items()})
        summaries += [f"## {plain(device)}", _table([_summary(rows, is_stale) for rows in entries], left=5)]
        summaries += [f"Measured with {plain(', '.join(versions))}."] * bool(versions)
        cases += [block for rows in entries for block in _cases(rows, is_stale)]
    return "\n\n".join([INTRODUCTION, *summaries, *(["## Cases", *cases] if cases else ["No run is stored."])]) + "\n"
