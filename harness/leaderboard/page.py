"""Stored records as the leaderboard's Markdown."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from harness.cli.markdown import plain, table
from harness.cli.table import number
from harness.leaderboard.chart import Bands
from harness.record import Record
from harness.scoring.results import slug
from harness.scoring.scores import FAST_P, fast_p, geometric_mean

INTRODUCTION = """\
# Leaderboard

Geometric means of speed-ups in device time. *Tuned* is the faster of `cudnn.benchmark` and `torch.compile` in the
same run, and a speed-up in **bold** is a loss. *Of floor* is the floor over the time. It is left out where the time
is clearly under the floor that was stored with it, which is then no floor. fast_p is the share of rows that
are correct and over p times as fast as tuned. The work behind a *stale* row may have changed since.
A *folded* row skips products by an exact rewrite.
A mean covers only the rows that are stored, which may be a part of a problem's cases and passes.
Level 1 holds single layers, level 2 blocks of several, and level 3 whole networks.
`python -m harness.leaderboard` renders this page, and [docs/timing.md](docs/timing.md) has the method."""


MOST_FLOOR_SHARE = 1.1  # Writes that linger in L2 let a kernel pass its floor by less.

IsStale = Callable[[Record], bool]
LevelOf = Callable[[Record], int]


def _grouped(records: Iterable[Record], key: Callable[[Record], Any]) -> list[tuple[Any, list[Record]]]:
    groups: dict[Any, list[Record]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return sorted(groups.items(), key=lambda pair: pair[0])


def _timed_devices(records: Iterable[Record]) -> list[tuple[str, list[Record]]]:
    """Groups the records of the devices that have a speed-up over tuned PyTorch. A CPU usually has none."""
    devices = _grouped(records, lambda record: record.device)
    return [(device, rows) for device, rows in devices if any(row.speedup_tuned for row in rows)]


def _times(speedup: float | None) -> str:
    return number(speedup, "**{:.2f}x**" if speedup is not None and speedup < 1 else "{:.2f}x")


def _floor_share(record: Record) -> float | None:
    return record.floor_share if (record.floor_share or 0) <= MOST_FLOOR_SHARE else None


def _entry(record: Record) -> tuple[str, str]:
    return record.problem, record.solution


def _pass(record: Record) -> tuple[str, str, str, bool]:
    return *_entry(record), record.layout, record.pass_ == "backward"


def _name(record: Record) -> str:
    return record.problem if record.solution == "solution.py" else f"{record.problem} ({record.solution})"


def _summary(rows: list[Record], is_stale: IsStale, by_pass: bool) -> dict[str, str]:
    first, worst = rows[0], min(rows, key=lambda row: (row.status == "correct", row.speedup_tuned or 0))
    stale, channels = sum(map(is_stale, rows)), worst.layout.removeprefix("channels_")
    place = ", ".join([worst.case, worst.dtype, *[channels, worst.pass_] * (not by_pass)])
    speedups = [row.speedup_tuned for row in rows if row.status != "not_judged"]
    return {
        "Problem": plain(_name(first)),
        **({"Channels": plain(channels), "Pass": plain(first.pass_)} if by_pass else {}),
        "Correct": f"{sum(row.status == 'correct' for row in rows)} of {len(rows)}" + f", {stale} stale" * bool(stale),
        "Over eager": _times(geometric_mean(row.speedup for row in rows)),
        "Over tuned": _times(geometric_mean(row.speedup_tuned for row in rows)),
        "Of floor": number(geometric_mean(map(_floor_share, rows)), "{:.0%}"),
        **{f"fast_{p}": f"{fast_p(speedups, p):.0%}" if any(speedups) else "-" for p in FAST_P * (not by_pass)},
        "Worst row": f"{_times(worst.speedup_tuned) if worst.status == 'correct' else worst.status} ({plain(place)})",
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
        "Of floor": number(_floor_share(record), "{:.0%}"),
        "Extra MB": number(record.extra_memory_bytes and record.extra_memory_bytes / 1e6, "{:.2f}"),
    }


def _cases(rows: list[Record], is_stale: IsStale, timed: bool) -> list[str]:
    first = rows[0]
    title = f"{first.problem}: {first.solution}, {first.layout.replace('_', ' ')}, {first.pass_}, on {first.device}"
    blocks = [f"### {plain(title)}", table([_case(row, is_stale) for row in rows], 3, timed)]
    notes = [f"- {plain(f'{row.case}, {row.dtype}: {row.message}')}" for row in rows if row.message]
    return blocks + ["\n".join(notes)] * bool(notes)


def charts(records: Sequence[Record]) -> dict[str, tuple[str, Bands]]:
    """Maps the path of each chart that the page shows to its device and its rows."""
    return {
        f"results/{slug(device).lower()}.svg": (device, [(_name(r[0]), r) for _, r in _grouped(rows, _entry)])
        for device, rows in _timed_devices(records)
    }


def render(records: Sequence[Record], is_stale: IsStale, level_of: LevelOf) -> str:
    overview, passes, cases = [], [], []
    for device, on_device in _grouped(records, lambda record: record.device):
        by_pass = [rows for _, rows in _grouped(on_device, _pass)]
        timed = bool(_timed_devices(on_device))
        versions = sorted({f"{name} {value}" for record in on_device for name, value in record.versions.items()})
        overview += [f"## {plain(device)}"]
        for level, of_level in (levels := _grouped(on_device, level_of)):
            summaries = [_summary(rows, is_stale, False) for _, rows in _grouped(of_level, _entry)]
            overview += [f"### Level {level}"] * (len(levels) > 1 or level > 1) + [table(summaries, 2, timed)]
        overview += [f"![Each row's speed-up over tuned PyTorch]({path})" for path in charts(on_device)]
        passes += [f"## By layout and pass, on {plain(device)}"]
        passes += [table([_summary(rows, is_stale, True) for rows in by_pass], 4, timed)]
        passes += [f"Measured with {plain(', '.join(versions))}."] * bool(versions)
        cases += [block for rows in by_pass for block in _cases(rows, is_stale, timed)]
    rest = ["## Cases", *cases] if cases else ["No run is stored."]
    return "\n\n".join([INTRODUCTION, *overview, *passes, *rest]) + "\n"
