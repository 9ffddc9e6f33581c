"""Keeps names and messages, which a solution may have chosen, from driving a terminal or breaking a page."""

from collections.abc import Iterator
from typing import Any

from harness.record import KernelTime, Record


def printable(text: object, keep: str = "") -> str:
    """Writes each control character and lone surrogate as its escape, except for the characters in `keep`."""
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in str(text))


def kernel_notes(kernel: KernelTime) -> Iterator[str]:
    """Says what a kernel takes and what bounds it, as far as these are known."""
    if used := kernel.resources:
        spills = "" if used.spill_bytes is None else f" and spills {used.spill_bytes} bytes to local memory"
        yield (
            f"It runs {used.blocks} block(s) of {used.threads} threads and {used.shared_bytes} bytes of shared memory. "
            f"A thread takes {used.registers} registers{spills}. "
            f"Occupancy is {used.occupancy:.0%}" + f", limited by {used.limited_by}" * (used.occupancy < 1) + "."
        )
    if kernel.counters:
        yield kernel.counters.bound


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {printable(key): _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_escaped, value)]
    return printable(value) if isinstance(value, str) else value


def printable_record(record: Record) -> Record:
    """Returns the record with all its text printable. Only its message and its output keep their line breaks."""
    texts = {"message": record.message, "output": record.output}
    kept = {name: text and printable(text, keep="\n\t") for name, text in texts.items()}
    return Record.from_dict(_escaped(record.to_dict()) | kept)
