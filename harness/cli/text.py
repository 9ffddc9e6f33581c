"""Keeps names and messages, which a solution may have chosen, from driving a terminal or breaking a page."""

from typing import Any

from harness.record import Record


def printable(text: object, keep: str = "") -> str:
    """Writes each control character and lone surrogate as its escape, except for the characters in `keep`."""
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in str(text))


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
