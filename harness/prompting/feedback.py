"""Tells a model what became of its last solution."""

import re
from collections.abc import Iterator, Sequence

from harness.cli.text import kernel_notes, printable_record
from harness.record import Record
from harness.scoring.grades import deciding

MOST_KERNELS = 10
_VERDICTS = {
    "incorrect": ("It ran, but its result was wrong", "Find the cause and fix it."),
    "build_error": ("It could not be built", "Fix this, and look for the same mistake elsewhere."),
    "runtime_error": ("It failed as it ran", "Find the cause and fix it."),
    "timeout": ("It ran out of time", "Look for a loop that does not end, or for far too much work."),
    "not_judged": ("It could not be judged, so it may be right or wrong", "Avoid the cause if you can."),
}


def fenced(text: str, language: str = "text") -> str:
    """Sets text apart in a Markdown block, whose fence is longer than any in the text."""
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def _run(record: Record) -> str:
    return f"case {record.case}, {record.dtype}, {record.layout.replace('_', ' ')}, {record.pass_} pass"


def _times(record: Record) -> Iterator[str]:
    parts = [f"- On the {_run(record)}, it took {record.time_ms:.4g} ms."]
    for name, time_ms, speedup in (
        ("Eager", record.eager_ms, record.speedup),
        ("Tuned", record.tuned_ms, record.speedup_tuned),
    ):
        if time_ms and speedup:
            parts.append(f"{name} PyTorch took {time_ms:.4g} ms, so the speed-up is {speedup:.2f}x.")
    if record.floor_ms:
        parts.append(f"The GPU's memory and arithmetic would allow about {record.floor_ms:.4g} ms.")
    if record.custom_share is not None:
        parts.append(f"Your own kernels took {record.custom_share:.0%} of the time.")
    yield " ".join(parts)
    for kernel in (record.kernels or [])[:MOST_KERNELS]:
        owner = "yours" if kernel.custom else "PyTorch's"
        yield f"  - {kernel.time_ms:.4g} ms in {kernel.launches} launch(es) of `{kernel.name[:120]}` ({owner})"
        yield from (f"    {note}" for note in kernel_notes(kernel))


def feedback(records: Sequence[Record]) -> str:
    """Gives the first failure, or else every time."""
    records = [*map(printable_record, records)]
    record = deciding(records)
    if record.status == "correct":
        times = "\n".join(line for each in records if each.time_ms for line in _times(each))
        blocks, advice = ["It is correct.", times or "It was not timed."], "Make it faster, and keep it correct."
    else:
        verdict, advice = _VERDICTS[record.status]
        where = f" on the {_run(record)}" * (record.status != "build_error")
        blocks = [f"{verdict}{where} ({record.reason}):", fenced(record.message)]
    if record.output and record.reason not in ("crashed", "exited"):  # The messages of those quote it.
        blocks += ["The end of what it printed:", fenced(record.output)]
    return "\n\n".join([*blocks, advice])
