"""Finds the solutions in a folder, and the problem of each."""

import re
from pathlib import Path

from harness.batch.tasks import Task, files_in, numbered
from harness.problem import reply, submission
from harness.problem.source import used_files

SAMPLE = re.compile(r"level_(\d+)_problem_(\d+)_sample_(\d+)(?:_[a-z]+)*")
REPLY_SUFFIXES = (".md", ".txt")


def _owner(path: Path, folder: Path, problems: dict[str, Path]) -> str | None:
    parts = (folder.name, *path.relative_to(folder).parts[:-1], path.stem)
    if sample := SAMPLE.fullmatch(parts[-1]) or SAMPLE.fullmatch(parts[-2]):
        return numbered(problems, int(sample[1]), int(sample[2]))
    names = [part for part in parts if part in problems][-1:]
    names = names or ([] if path.with_name("reference.py").exists() else list(problems))
    return names[0] if len(names) == 1 else None


def _stem(path: Path) -> Path:
    """Returns what the files of one sample have in common, such as a reply and the code that was cut out of it."""
    sample = SAMPLE.fullmatch(path.stem)
    return path.with_name(path.stem[: sample.end(3)] if sample else path.stem)


def _defines_model(path: Path) -> bool:
    return bool(reply.DEFINITION.search(submission.read_text(path)))


def _replies(folder: Path, python: list[Path]) -> list[Path]:
    """Lists the text files that are replies. Among Python files, one must show that it is more than a note."""
    with_python, stems = {place for path in python for place in path.parents}, set(map(_stem, python))
    return [
        path
        for path in files_in(folder, REPLY_SUFFIXES)
        if not re.search(r"^(readme|license|requirements|cmakelists)$|prompt$", path.stem, re.IGNORECASE)
        and _stem(path) not in stems
        and (path.parent not in with_python or SAMPLE.fullmatch(path.stem) or _defines_model(path))
    ]


def _whole_folders(folder: Path, python: list[Path], problems: dict[str, Path]) -> dict[Path, Path]:
    """Maps each folder that is one solution to its entry. It is named as a sample, or else has a solution.py."""
    found = {}
    for place in {path.parent for path in python} - {folder}:
        is_named = SAMPLE.fullmatch(place.name) or (place / submission.ENTRY).is_file()
        if is_named and place.name not in problems and not (place / "reference.py").exists():
            entry = submission.entry_of(place)
            if entry and not any(_defines_model(other) for other in files_in(place) if other != entry):
                found[place] = entry
    return found


def in_folder(folder: Path, problems: dict[str, Path], spool: Path) -> tuple[list[Task], list[str]]:
    """Returns the folder's tasks, and the names of the files that belong to none of the problems.

    The code of a raw reply is written under `spool`.
    """
    folder, references = folder.resolve(), {reference.resolve() for reference in problems.values()}
    python = files_in(folder)
    whole = _whole_folders(folder, python, problems)
    files = [
        path
        for path in python + _replies(folder, python)
        if path not in references
        and (not path.with_name("reference.py").exists() or path.name.startswith("solution"))
        and all(whole.get(place, path) == path for place in path.parents)
    ]
    helpers = {
        used
        for path in files
        for used, text in used_files(path).items()
        if used != path.resolve() and b"ModelNew" not in text
    }
    tasks, strays = [], []
    for index, path in enumerate(path for path in files if path not in helpers):
        name = str(path.relative_to(folder))
        if problem := _owner(path, folder, problems):
            beside = path.parent == problems[problem].parent.resolve()
            solution = path if path.parent in whole else submission.of_path(path, spool / str(index)).path
            tasks.append(
                Task(problem, problems[problem], path.name if beside else name, solution, path.parent in whole)
            )
        else:
            strays.append(name)
    return tasks, strays
