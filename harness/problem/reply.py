"""Finds the solution in a language model's raw reply."""

import ast
import re
import textwrap
from collections.abc import Iterator

from markdown_it import MarkdownIt

DEFINITION = re.compile(r"^[ \t]*(class\s+ModelNew\b|ModelNew\s*(:[^=\n]+)?=|from\s.+\simport\s.*\bModelNew\b)", re.M)
_THOUGHT_TAG = re.compile(r"<(/?)(?:think|thinking|reasoning)>")
_STARTS_AS_PYTHON = re.compile(r"""\s*(?:#.*\n\s*)*(?:import\s|from\s\S+\simport|class\s\w|def\s|@|\w+\s*=|"{3})""")
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).disable(["code", "inline"])


def _is_python(text: str) -> bool:
    try:
        ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def _parts(reply: str) -> tuple[list[str], list[str]]:
    """Returns the reply's thoughts, and the rest. A chat template may have opened the first thought for the model."""
    pieces, thoughts, answers = _THOUGHT_TAG.split(reply), list[str](), list[str]()
    for before, text, after in zip(["/", *pieces[1::2]], pieces[::2], [*pieces[1::2], ""], strict=True):
        (thoughts if not before or after else answers).append(text)
    return thoughts, answers


def _complete_blocks(text: str) -> Iterator[str]:
    # Markdown wants each fence on a line of its own, and models do not always give it one.
    text = re.sub(r"(?m)^(.*[^\s`>*.\d-][.\d]* *)(```\w+)[ \t]*\r?$", r"\1\n\2", text)
    for token in _MARKDOWN.parse(f"{text}\n"):
        if token.type == "fence" and token.map and token.map[1] - token.map[0] == token.content.count("\n") + 2:
            yield textwrap.dedent(token.content)


def source_of(text: str) -> str | None:
    """Returns the last complete block that defines ModelNew, or None. Python comes back as it is, even if broken."""
    if _is_python(text.removeprefix("\ufeff")):
        return text
    thoughts, answers = _parts(text.removeprefix("\ufeff"))
    blocks = [block for part in thoughts for block in _complete_blocks(part)]
    for part in answers:
        blocks += [part] if _is_python(part) else _complete_blocks(part)
    if found := [block for block in blocks if DEFINITION.search(block)]:
        return found[-1]
    is_reply = thoughts or re.search("```|~~~", text) or not (_STARTS_AS_PYTHON.match(text) or DEFINITION.search(text))
    return None if is_reply else text
