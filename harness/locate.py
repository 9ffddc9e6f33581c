"""Turns the paths that a user gives into a problem and its solutions."""

from dataclasses import dataclass
from pathlib import Path

from harness.errors import UsageError

ROOT = Path(__file__).resolve().parent.parent  # A checkout, or the folder that the packages are installed in.


@dataclass(frozen=True)
class Job:
    name: str
    reference: Path
    solutions: tuple[Path, ...]


def _existing(path: Path) -> Path:
    """`path`, or the bundled file or folder of that name where there is no such path."""
    bundled = ROOT / path
    return bundled if not path.exists() and path.parts[:1] == ("problems",) and bundled.exists() else path


def locate(problem: str | Path, solutions: list[str | Path]) -> Job:
    path = _existing(Path(problem))
    if not path.exists():
        bundled = ", ".join(f"problems/{file.parent.name}" for file in sorted(ROOT.glob("problems/*/reference.py")))
        raise UsageError(f"the problem {problem} does not exist (bundled problems: {bundled})")
    reference = path / "reference.py" if path.is_dir() else path
    if not reference.is_file():
        raise UsageError(f"the problem folder {problem} has no reference.py")
    reference = reference.absolute()
    in_folder = reference.name == "reference.py"

    files = [_existing(Path(solution)) for solution in solutions]
    if not files and in_folder:
        files = [*reference.parent.glob("solution.py"), *sorted(reference.parent.glob("solution_*.py"))]
    if not files:
        lack = "has no solution.py" if in_folder else "is a single file"
        raise UsageError(f"the problem {problem} {lack}: name a solution with --solution FILE")
    for file in files:
        if not file.is_file():
            raise UsageError(f"the solution {file} " + ("is not a file" if file.exists() else "does not exist"))
    name = reference.parent.resolve().name if in_folder else reference.stem
    return Job(name, reference, tuple(dict.fromkeys(file.absolute() for file in files)))
