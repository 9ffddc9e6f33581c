"""Finds the solutions to grade, and the problem of each."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.build.cache import digest
from harness.errors import UsageError
from harness.problem.locate import entries, existing, find_reference
from harness.problem.source import used_files, write_source

_KERNELBENCH_SAMPLE = re.compile(r"level_(\d+)_problem_(\d+)_sample_\d+_kernel\.py")


@dataclass(frozen=True, slots=True)
class Task:
    problem: str
    reference: Path
    name: str
    solution: Path


def _python_files(folder: Path) -> list[Path]:
    """Lists the Python files outside hidden folders, in the order of the numbers in their names."""
    found = (path for path in folder.rglob("*.py") if path.is_file() and path.name != "__init__.py")
    shown = (path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    return sorted(shown, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(path)))


def find_problems(given: Sequence[str]) -> dict[str, Path]:
    """Maps each problem's name to its reference. A folder with no reference.py stands for all problems under it."""
    problems: dict[str, Path] = {}
    for argument in given:
        paths = [path := existing(argument)]
        if path.is_dir() and not (path / "reference.py").exists():
            paths = [
                f for f in _python_files(path) if f.name == "reference.py" or not f.with_name("reference.py").exists()
            ]
            if not paths:
                raise UsageError(f"the folder {argument} holds no problem")
        for name, reference in map(find_reference, paths):
            if problems.setdefault(name, reference).resolve() != reference.resolve():
                raise UsageError(f"two problems have the name {name}: {problems[name]} and {reference}")
    return problems


def _numbered(problems: dict[str, Path], level: str, number: str) -> list[str]:
    """Finds problems by KernelBench's numbers: 7 of level 1 is level1/7_*.py. Other folders may hold any level."""

    def in_level(reference: Path) -> bool:
        found = re.fullmatch(r"level_?(\d+)", reference.parent.name)
        return not found or int(found[1]) == int(level)

    return [name for name, path in problems.items() if name.startswith(f"{int(number)}_") and in_level(path)]


def _owner(path: Path, folder: Path, problems: dict[str, Path]) -> str | None:
    if sample := _KERNELBENCH_SAMPLE.fullmatch(path.name):
        names = _numbered(problems, *sample.groups())
    else:
        names = [part for part in (folder.name, *path.relative_to(folder).parts[:-1], path.stem) if part in problems]
        names = names[-1:] or ([] if path.with_name("reference.py").exists() else list(problems))
    return names[0] if len(names) == 1 else None


def own_solutions(problems: dict[str, Path]) -> list[Task]:
    return [
        Task(name, reference, path.name, path) for name, reference in problems.items() for path in entries(reference)
    ]


def in_folder(folder: Path, problems: dict[str, Path]) -> tuple[list[Task], list[str]]:
    """Returns the folder's tasks, and the names of the files that belong to none of the problems."""
    folder, references = folder.resolve(), {reference.resolve() for reference in problems.values()}
    files = [
        path
        for path in _python_files(folder)
        if path not in references and (not path.with_name("reference.py").exists() or path.name.startswith("solution"))
    ]
    helpers = {
        used
        for path in files
        for used, text in used_files(path).items()
        if used != path.resolve() and b"ModelNew" not in text
    }
    tasks, strays = [], []
    for path in (path for path in files if path not in helpers):
        name = str(path.relative_to(folder))
        if problem := _owner(path, folder, problems):
            beside = path.parent == problems[problem].parent.resolve()
            tasks.append(Task(problem, problems[problem], path.name if beside else name, path))
        else:
            strays.append(name)
    return tasks, strays


def _parse(line: str, number: int, problems: dict[str, Path], spool: Path) -> Task:
    try:
        line.encode()
        entry = json.loads(line)
    except UnicodeError:
        raise ValueError("it is not valid Unicode") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({getattr(error, 'msg', 'it nests too deeply')})") from None
    if not isinstance(entry, dict) or not isinstance(entry.get("solution"), str):
        raise ValueError('it must be an object with the solution\'s source text under "solution"')
    problem, text, name = entry.get("problem"), entry.get("reference"), entry.get("id", f"line {number}")
    if not isinstance(problem, str | None) or not isinstance(text, str | None) or not isinstance(name, str | int):
        raise ValueError('"problem" and "reference" must be text, and "id" text or an integer')
    if text is not None:
        reference = spool / digest(text) / "reference.py"
        write_source(reference, text)
        problem = problem or f"problem {digest(text)[:8]}"
    elif problem is None and len(problems) != 1:
        raise ValueError('it needs a "problem" or a "reference"')
    elif (problem := next(iter(problems)) if problem is None else problem) in problems:
        reference = problems[problem]
    else:
        raise ValueError(f"its problem {problem[:100]!r} is not among those given")
    write_source(solution := spool / str(number) / "solution.py", entry["solution"])
    return Task(problem, reference, str(name), solution)


def in_lines(path: Path, problems: dict[str, Path], spool: Path) -> Iterator[Task | UsageError]:
    """Yields each line's task or error. Sources are written under `spool`, so that none is held in memory."""
    seen: dict[tuple[Path, str], int] = {}
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        task = _parse(line, number, problems, spool)
                        if (first := seen.setdefault((task.reference, task.name), number)) != number:
                            raise ValueError(
                                f"its id {task.name[:100]!r} is that of line {first}, for the same problem"
                            )
                        yield task
                except ValueError as error:
                    yield UsageError(f"line {number} of {path}: {error}")
