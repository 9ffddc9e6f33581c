"""Renders rows as CSV."""

import csv
import io
import json
from collections.abc import Mapping, Sequence


def _cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, list | dict):
        return json.dumps(value)
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value


def render(rows: Sequence[Mapping[str, object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([*map(list, rows[:1]), *(map(_cell, row.values()) for row in rows)])
    return text.getvalue()
