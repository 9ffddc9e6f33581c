"""Renders text and tables as Markdown."""

import re
from collections.abc import Sequence

from harness.cli.text import printable


def plain(text: str) -> str:
    """Keeps a name or a message from being read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&~!#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def table(rows: Sequence[dict[str, str]], left: int, dashes: bool = True) -> str:
    """The first `left` columns are text, and the others numbers. Without `dashes`, a column of them is left out."""
    titles = list(rows[0])
    titles[left:] = [title for title in titles[left:] if dashes or any(row[title][:1] != "-" for row in rows)]
    rules = ["---" if i < left else "---:" for i in range(len(titles))]
    lines = [titles, rules, *([row[title] for title in titles] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def code(text: str) -> str:
    """Shows a name as code in a table, where not even an address or an @ in it becomes a link."""
    shown = printable(text).replace("|", r"\x7c")  # Renderers differ on a bar that follows a backslash.
    fence = "`" * (1 + max(map(len, re.findall("`+", shown)), default=0))
    return f"{fence} {shown} {fence}" if "`" in shown or not shown else f"`{shown}`"
