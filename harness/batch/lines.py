"""Reads solutions from a JSON Lines file."""

import functools
import io
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.batch.numbers import Numbers, contested, number_in, number_of, numbered
from harness.batch.tasks import Task
from harness.build.cache import digest
from harness.errors import UsageError, one_line
from harness.problem import submission
from harness.problem.locate import level_of
from harness.problem.source import source_hash, write_source

OWN_KEYS = ("solution", "problem", "reference", "id")
MOST_NESTING = 100
MOST_CHARACTERS = 16 << 20  # Of a line.


def _finite(number: str) -> float | None:
    """Python writes NaN and Infinity, which a record may not hold."""
    return float(number) if math.isfinite(float(number)) else None


def _nests_deeper(value: object, depth: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth < 0 or any(_nests_deeper(item, depth - 1) for item in items)


def entry_of(line: str) -> dict[str, Any]:
    if len(line) > MOST_CHARACTERS:
        raise ValueError(f"it has more than {MOST_CHARACTERS:,} characters, which is the limit")
    try:
        line.encode()
        entry = json.loads(line.removeprefix("\ufeff"), parse_float=_finite, parse_constant=_finite)
    except UnicodeError:
        raise ValueError("it is not valid Unicode") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({getattr(error, 'msg', 'it nests too deeply')})") from None
    if not isinstance(entry, dict) or not isinstance(entry.get("solution"), str | dict):
        raise ValueError('it must be an object with source text, a reply or a mapping of files under "solution"')
    if _nests_deeper(entry, MOST_NESTING):
        raise ValueError(f"it nests more than {MOST_NESTING} deep")
    return entry


def _numbers(entry: dict[str, Any]) -> Numbers | None:
    """Returns the numbers by which the line names its problem, if it does."""
    if entry.get("problem_id") is None or entry.get("problem") is not None or entry.get("reference") is not None:
        return None
    level, number = number_in(entry.get("level")), number_in(entry["problem_id"])
    if level is None and entry.get("level") is not None:
        raise ValueError(f'its "level" {entry["level"]!r:.100} is not a number')
    if number is None:
        raise ValueError(f'its "problem_id" {entry["problem_id"]!r:.100} is neither a number nor a problem given')
    return level, number


def _given_problem(entry: dict[str, Any], numbers: Numbers | None, problems: dict[str, Path]) -> str:
    name, only = entry.get("problem"), next(iter(problems)) if len(problems) == 1 else None
    if numbers:
        name = only if only and number_of(only) is None else numbered(problems, *numbers)
        if name is None:
            raise ValueError('its "level" and "problem_id" do not name exactly one of the problems given')
    elif name is None and (name := only) is None:
        raise ValueError('it needs a "problem", a "level" and "problem_id", or a "reference"')
    if name not in problems:
        raise ValueError(f"its problem {name[:100]!r} is not among those given")
    if len({number_in(entry.get("level")), level_of(problems[name])} - {None}) > 1:
        raise ValueError(f'its "level" is not that of the problem {name}, which is {level_of(problems[name])}')
    return name


def task_of(entry: dict[str, Any], number: int, problems: dict[str, Path], spool: Path) -> tuple[Task, Numbers | None]:
    """Writes a line's files under `spool`. Raises ValueError or UsageError if the line is bad."""
    folder = spool / str(number)
    name = f"line {number}" if entry.get("id") is None else entry["id"]
    if isinstance(name, float) and name.is_integer():
        name = int(name)  # A data frame writes a column with a gap so.
    if not isinstance(name, str | int):
        raise ValueError('"id" must be text or an integer')
    if not all(isinstance(entry.get(key), str | None) for key in ("problem", "reference")):
        raise ValueError('"problem" and "reference" must be text')
    if entry.get("problem") is None and isinstance(named := entry.get("problem_id"), str) and named in problems:
        entry["problem"] = named
    numbers = _numbers(entry)
    if (text := entry.get("reference")) is None:
        reference = problems[problem := _given_problem(entry, numbers, problems)]
    else:
        write_source(reference := spool / digest(text) / "reference.py", text)
        problem = entry.get("problem") or f"problem {digest(text)[:8]}"
    if isinstance(given := entry["solution"], dict):
        solution = submission.of_files(given, folder)
    else:
        solution = submission.of_text(given, folder / submission.ENTRY)
    extra = None
    if further := {key: value for key, value in entry.items() if key not in OWN_KEYS}:
        write_source(extra := spool / "extra" / f"{number}.json", json.dumps(further))
    return Task(problem, reference, str(name), *solution, extra, reference_is_text=text is not None), numbers


def _lines(path: Path) -> Iterator[str]:
    """Yields the lines. Of one that is too long, it holds no more than shows that."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        with io.TextIOWrapper(raw, encoding, "surrogateescape" if "utf-8" in encoding else "replace") as text:
            while line := (rest := text.readline(MOST_CHARACTERS + 1)):
                while rest and not rest.endswith("\n"):
                    rest = text.readline(MOST_CHARACTERS)
                yield line


def in_lines(path: Path, problems: dict[str, Path], spool: Path) -> list[Task | UsageError]:
    """Returns each line's task or error. Sources are written under `spool`, so that none is held in memory."""
    items: dict[int, Task | str] = {}
    claims: dict[int, tuple[str, Numbers]] = {}
    seen: dict[tuple[str, str, str], int] = {}
    reference_hash = functools.cache(source_hash)
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        try:
            task, numbers = task_of(entry_of(line), number, problems, spool)
            if (first := seen.setdefault((task.problem, reference_hash(task.reference), task.name), number)) != number:
                raise ValueError(f"its id {task.name[:100]!r} is that of line {first}, for the same problem")
            items[number] = task
            if numbers:
                claims[number] = task.problem, numbers
        except Exception as error:  # Whatever a line brings about, the others are graded.
            items[number] = str(error) if isinstance(error, ValueError | UsageError) else one_line(error)
    unsure = contested(claims.values())
    for number, (problem, _) in claims.items():
        if problem in unsure:
            cause = f"lines with different numbers all fit {problem}, whose path does not say which are its own"
            items[number] = f'{cause}: give them a "problem"'
    return [
        item if isinstance(item, Task) else UsageError(f"line {number} of {path}: {item}")
        for number, item in items.items()
    ]
