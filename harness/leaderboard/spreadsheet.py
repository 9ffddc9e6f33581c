"""Records as CSV."""

import csv
import io
import json
from collections.abc import Callable, Sequence

from harness.record import Record


def _cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, list | dict):
        return json.dumps(value)
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value


def render(records: Sequence[Record], is_stale: Callable[[Record], bool]) -> str:
    rows = [record.to_dict() | {"stale": is_stale(record)} for record in records]
    text = io.StringIO()
    csv.writer(text).writerows([*map(list, rows[:1]), *(map(_cell, row.values()) for row in rows)])
    return text.getvalue()
