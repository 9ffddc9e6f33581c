"""Turns the paths that a user gives into a problem and its solutions."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.errors import UsageError
from harness.options import Run
from harness.record import Times

ROOT = Path(__file__).resolve().parents[2]  # A checkout, or the folder that the packages are installed in.


@dataclass(frozen=True)
class Job:
    name: str
    reference: Path
    solutions: tuple[Path, ...]
    runs: tuple[Run, ...] = ()  # In place of those that the options ask for.
    baselines: Mapping[str, Times] = field(default_factory=dict)  # Already timed, by `Record.run`.
    environment: Mapping[str, str] = field(default_factory=dict)  # For the processes that judge and run it.
    tracks_inputs: bool = False  # Whether records list the files that a solution used and its source does not name.


def _or_bundled(path: Path) -> Path:
    """Returns `path`, or the bundled file or folder of that name where there is no such path."""
    bundled = ROOT / path
    return bundled if path.parts[:1] == ("problems",) and not path.exists() and bundled.exists() else path


def existing(problem: str | Path) -> Path:
    path = _or_bundled(Path(problem))
    if not os.path.exists(path):
        bundled = ", ".join(f"problems/{file.parent.name}" for file in sorted(ROOT.glob("problems/*/reference.py")))
        raise UsageError(f"the problem {problem} does not exist (bundled problems: {bundled})")
    return path


def find_reference(problem: str | Path) -> tuple[str, Path]:
    """Returns the problem's name and its file."""
    path = existing(problem)
    reference = path / "reference.py" if path.is_dir() else path
    if not reference.is_file():
        raise UsageError(f"the problem folder {problem} has no reference.py")
    reference = reference.absolute()
    return reference.parent.resolve().name if reference.name == "reference.py" else reference.stem, reference


def entries(reference: Path) -> list[Path]:
    """Lists the solutions in a problem's folder."""
    if reference.name != "reference.py":
        return []
    return [*reference.parent.glob("solution.py"), *sorted(reference.parent.glob("solution_*.py"))]


def locate(problem: str | Path, solutions: Sequence[str | Path]) -> Job:
    name, reference = find_reference(problem)
    files = [_or_bundled(Path(solution)) for solution in solutions] or entries(reference)
    if not files:
        lack = "has no solution.py" if reference.name == "reference.py" else "is a single file"
        raise UsageError(f"the problem {problem} {lack}: name a solution with --solution FILE")
    for file in files:
        if not file.is_file():
            raise UsageError(f"the solution {file} " + ("is not a file" if file.exists() else "does not exist"))
    return Job(name, reference, tuple(dict.fromkeys(file.absolute() for file in files)))
