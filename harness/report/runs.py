"""Reads a file of records as graded solutions, and sorts them into the rows of a report."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.batch.tasks import natural_order
from harness.errors import UsageError
from harness.record import Record
from harness.scoring import results
from harness.scoring.grades import NO_SOLUTION, Grade
from harness.scoring.summary import Summary


@dataclass(frozen=True)
class Solution:
    records: list[Record]
    grade: Grade

    @property
    def extra(self) -> dict[str, Any]:
        return self.records[0].extra or {}

    @property
    def problem(self) -> str:
        """Returns the problem's name, with its level if it has one."""
        level, name, _ = self.grade.problem
        return name if level is None else f"level{level}/{name}"


def _last_verdicts(records: Sequence[Record]) -> list[list[Record]]:
    """A batch writes a solution's records together. Those of `harness.eval` replace each other a row at a time."""
    whole, rows = dict[object, list[Record]](), dict[object, dict[object, Record]]()
    group: list[Record] = []
    for record in records:
        if record.batch_key is None:
            solution = record.problem, record.solution, record.source_hash, record.device
            rows.setdefault(solution, {})[results.row_of(record)] = record
            continue
        group = [*group, record] if group and group[0].batch_key == record.batch_key else [record]
        if len(group) == record.batch_records:
            whole[results.identity_of(record)], group = group, []
    counted = (group for group in whole.values() if results.WITHDRAWN not in group[0].flags)
    return [*counted, *([*each.values()] for each in rows.values())]


def read(path: Path, level: int | None) -> list[Solution]:
    """Returns each solution's last verdict. A batch may still be writing to the file."""
    groups = _last_verdicts(results.read(path, unfinished=True))
    attempted = {group[0].problem for group in groups if group[0].reason != NO_SOLUTION}
    groups = [group for group in groups if group[0].reason != NO_SOLUTION or group[0].problem not in attempted]
    try:
        found = [Solution(group, Grade.of(group)) for group in groups if level in (None, group[0].level)]
    except (TypeError, ValueError) as error:
        raise UsageError(f"{path} holds a record with a bad value: {error}") from None
    if not found:
        raise UsageError(f"{path} holds no record" + f" of level {level}" * (level is not None))
    return sorted(found, key=lambda each: (natural_order(each.problem), natural_order(each.records[0].solution)))


def judged_by_problem(solutions: Sequence[Solution]) -> dict[str, list[Solution]]:
    problems: dict[str, list[Solution]] = {}
    for solution in solutions:
        if solution.grade.status != "not_judged":
            problems.setdefault(solution.problem, []).append(solution)
    return problems


def _split(solutions: Sequence[Solution], name_of: Callable[[Solution], str]) -> dict[str, list[Solution]]:
    parts: dict[str, list[Solution]] = {}
    for solution in solutions:
        parts.setdefault(name_of(solution), []).append(solution)
    return {name: parts[name] for name in sorted(parts, key=natural_order)}


def groups(solutions: Sequence[Solution], keys: Sequence[str]) -> dict[str, list[Solution]]:
    """Sorts the solutions by the values of these further keys. A group covers the problems that it has attempted."""

    def name_of(solution: Solution) -> str:
        values = (solution.extra.get(key) for key in keys)
        shown = (value if isinstance(value, str) else json.dumps(value, sort_keys=True) for value in values)
        return ", ".join(f"{key}={value}" for key, value in zip(keys, shown, strict=True))

    return _split([each for each in solutions if keys and each.grade.reason != NO_SOLUTION], name_of)


@dataclass(frozen=True)
class Report:
    run: str
    all: Summary
    levels: dict[str, Summary]
    groups: dict[str, Summary]
    problems: dict[str, Summary]

    @classmethod
    def of(cls, run: str, solutions: Sequence[Solution], keys: Sequence[str]) -> "Report":
        def summed(parts: dict[str, list[Solution]]) -> dict[str, Summary]:
            return {name: Summary.of([each.grade for each in part]) for name, part in parts.items()}

        levelled = [each for each in solutions if each.grade.problem[0] is not None]
        return cls(
            run,
            Summary.of([each.grade for each in solutions]),
            summed(_split(levelled, lambda each: str(each.grade.problem[0]))),
            summed(groups(solutions, keys)),
            summed(_split(solutions, lambda each: each.problem)),
        )

    def parts(self) -> Iterator[tuple[str, dict[str, Summary]]]:
        yield from (("level", self.levels), ("group", self.groups), ("problem", self.problems))
