"""Renders records as text for a terminal."""

import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import groupby

from harness.cli.text import kernel_notes, printable_record
from harness.record import Record
from harness.scoring.scores import geometric_mean

PRINTED_LINES = 10
_NOTE = textwrap.TextWrapper(120, initial_indent=" " * 6, subsequent_indent=" " * 6)


def number(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)


def _tuned(record: Record) -> str:
    if record.speedup_tuned_ci is None:
        return number(record.speedup_tuned, "{:.2f}x")
    low, high = record.speedup_tuned_ci
    return f"{record.speedup_tuned:.2f}x ±{(high - low) / 2:.2f}"


_COLUMNS: dict[str, Callable[[Record], str]] = {
    "case": lambda r: r.case,
    "dtype": lambda r: r.dtype,
    "layout": lambda r: r.layout.removeprefix("channels_"),
    "pass": lambda r: r.pass_,
    "status": lambda r: r.status,
    "ms": lambda r: number(r.time_ms, "{:.4f}"),
    "eager ms": lambda r: number(r.eager_ms, "{:.4f}"),
    "vs eager": lambda r: number(r.speedup, "{:.2f}x"),
    "vs tuned": _tuned,
    "win": lambda r: "-" if r.win is None else "yes" if r.win else "no",
    "of floor": lambda r: number(r.floor_share, "{:.0%}"),
    "custom": lambda r: number(r.custom_share, "{:.0%}"),
    "extra MB": lambda r: number(r.extra_memory_bytes and r.extra_memory_bytes / 1e6, "{:.1f}"),
    "host ms": lambda r: number(r.host_ms if r.device != "cpu" else None, "{:.3f}"),
}
_TEXT_COLUMNS = ("case", "dtype", "layout", "pass", "status")
_FLAGS = {
    "under_floor": "the time is under half of what moving its bytes takes, so treat it with suspicion",
    "reused_output": "it returned the same memory from two calls, so each call overwrites the answer before it",
    "folded": "it skips products by an exact rewrite, and its floor still counts them",
}


def grid(rows: Sequence[Mapping[str, str]], left: Collection[str]) -> list[str]:
    """Aligns the rows under their titles, the columns of `left` to the left. A column of dashes is left out."""
    columns = []
    for title in rows[0]:
        cells = [title, *(row[title] for row in rows)]
        if set(cells[1:]) != {"-"}:
            align, width = str.ljust if title in left else str.rjust, max(map(len, cells))
            columns.append([align(text, width) for text in cells])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _details(records: Sequence[Record]) -> list[str]:
    """Lists each message once, under the runs that it concerns."""
    messages: dict[str, list[str]] = {}
    lines = []
    naming = ["case", *(name for name in ("dtype", "layout", "pass_") if len({getattr(r, name) for r in records}) > 1)]
    for record in records:
        label = " ".join(getattr(record, name) for name in naming)
        texts = [
            record.message if record.status == "correct" else f"{record.status} ({record.reason}): {record.message}"
        ]
        if record.status == "correct" and record.excused_elements:
            texts.append("some elements were excused, since they lie on a step or are all rounding (see --json)")
        if record.ncu_error:
            texts.append(f"--ncu: {record.ncu_error}")
        if record.kernelbench:
            texts.append(f"KernelBench's own rule {'accepts' if record.kernelbench.correct else 'rejects'} it")
        if record.output and record.reason not in ("crashed", "exited"):  # The messages of those quote it.
            texts.append("\n  ".join(["the end of what it printed:", *record.output.splitlines()[-PRINTED_LINES:]]))
        for text in filter(None, texts + [_FLAGS.get(flag, flag) for flag in record.flags]):
            messages.setdefault(text, []).append(label)
        if record.kernels:
            lines += ["", f"Kernels of {label}:"]
            for kernel in record.kernels:
                owner = "own" if kernel.custom else "library"
                lines.append(f"  {kernel.time_ms:9.4f} ms  {kernel.launches:3d}x  {owner:7}  {kernel.name[:110]}")
                lines += [line for note in kernel_notes(kernel) for line in _NOTE.wrap(note)]
    for text, labels in messages.items():
        concerns = "All runs" if len(labels) == len(records) > 1 else ", ".join(labels)
        lines += ["", textwrap.fill(f"{concerns}:", 120), textwrap.indent(text, "  ")]
    return lines


def render(records: Sequence[Record]) -> str:
    blocks = []
    for (problem, solution), group in groupby(
        map(printable_record, records), lambda record: (record.problem, record.solution)
    ):
        rows = list(group)
        first = rows[0]
        settings = [f"{first.mode} mode", f"seed {first.seed}"]
        settings += ["only this case"] * first.only_case + ["frozen weights"] * first.frozen_weights
        cells = [{title: cell(row) for title, cell in _COLUMNS.items()} for row in rows]
        lines = [f"{problem}: {solution} on {first.device} ({', '.join(settings)})", "", *grid(cells, _TEXT_COLUMNS)]
        if len(rows) > 1:
            for name, values in (("eager", [r.speedup for r in rows]), ("tuned", [r.speedup_tuned for r in rows])):
                if mean := geometric_mean(values):
                    lines.append(f"Geometric mean over {name} PyTorch: {mean:.2f}x")
        blocks.append("\n".join(lines + _details(rows)))
    return "\n\n".join(blocks)
