"""Works out what a solution's runners are given: the reference's namespace, and a sandbox."""

from collections.abc import Iterator
from pathlib import Path

from harness.options import Options
from harness.problem.locate import Job
from harness.problem.source import used_files
from harness.runner.requests import Sandbox, Surroundings


def buffer_folder(job: Job) -> Path:
    """Returns the folder of the files through which a judge on a CPU shares tensors with confined runners."""
    assert job.scratch
    (folder := job.scratch / "buffers").mkdir(exist_ok=True)
    return folder


def _own_files(path: Path) -> Iterator[Path]:
    """Yields the file and the sources below it that it names. Naming another solution does not make it a helper."""
    folder = path.parent.resolve()
    for file, text in used_files(path, library=None).items():
        is_below = file.is_relative_to(folder) and not any(part[0] == "." for part in file.relative_to(folder).parts)
        if file == path.resolve() or (is_below and file.suffix != ".toml" and b"ModelNew" not in text):
            yield file


def surroundings_of(job: Job, path: Path, options: Options) -> Surroundings:
    sandbox = None
    if options.sandbox:
        assert job.scratch
        (scratch := job.scratch / f"solution {job.solutions.index(path)}").mkdir(exist_ok=True)
        readable = [*_own_files(job.reference), *([path.parent] if path in job.folders else _own_files(path))]
        sandbox = Sandbox(scratch, buffer_folder(job), readable, [path.parent, job.reference.parent])
    return Surroundings(job.reference if options.kernelbench else None, sandbox)
