"""Brings a solution, in any form that a user may give, to a Python file that defines ModelNew."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from harness.errors import Failure, UsageError
from harness.problem import reply
from harness.problem.locate import Job, entries, find_reference, or_bundled
from harness.problem.source import MAX_SOURCE_BYTES, write_source

ENTRY = "solution.py"


class Submission(NamedTuple):
    path: Path
    owns_folder: bool = False  # Whether every file in the folder of `path` is a part of it.


def read_text(path: Path) -> str:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), errors="replace")


def require_code(path: Path) -> None:
    """Raises the verdict on a file that is not worth running."""
    if (size := path.stat().st_size) > MAX_SOURCE_BYTES:
        message = f"the file has {size:,} bytes, and the limit is {MAX_SOURCE_BYTES:,}"
        raise Failure("build_error", "source_too_large", message)
    if reply.source_of(read_text(path)) is None:
        raise Failure("build_error", "no_code", "the reply has no complete block of code that defines ModelNew")


def of_text(text: str, place: Path) -> Submission:
    """Writes source text, or the code of a raw reply, to `place`. The judge reports a reply that holds none."""
    write_source(place, reply.source_of(text) or text)
    return Submission(place)


def entry_of(folder: Path) -> Path | None:
    """Returns the folder's solution.py, or else its one file that defines ModelNew."""
    if (folder / ENTRY).is_file():
        return folder / ENTRY
    found = [path for path in folder.glob("*.py") if path.is_file() and reply.DEFINITION.search(read_text(path))]
    return found[0] if len(found) == 1 else None


def of_files(files: Mapping[str, str], folder: Path) -> Submission:
    """Writes the files into `folder`. If none of them is the entry, an empty one gets the verdict."""
    for name, text in files.items():
        if not isinstance(name, str) or not isinstance(text, str):
            raise UsageError(f"a solution's files must map names to text, but one is {name!r:.100}: {text!r:.100}")
        parts = PurePosixPath(name).parts
        if not parts or parts[0] == "/" or ".." in parts or not name.isprintable():
            raise UsageError(f"the file name {name!r:.100} does not lie inside the solution's folder")
        if any(other != name and PurePosixPath(other).parts[: len(parts)] == parts for other in map(str, files)):
            raise UsageError(f"the file name {name!r:.100} is also that of a folder, or of another file")
        if any(len(os.fsencode(part)) > 255 for part in parts):
            raise UsageError(f"the file name {name!r:.100} is too long")
        write_source(folder / name, text)
    if (entry := entry_of(folder)) is None:
        write_source(entry := folder / ENTRY, "")
    return Submission(entry, owns_folder=True)


def entry_at(path: Path) -> Path:
    """Returns the file that a user has named, or the entry of the folder."""
    if path.is_dir():
        if (entry := entry_of(path)) is None:
            raise UsageError(f"the solution {path} needs a {ENTRY}, or else exactly one file that defines ModelNew")
        return entry
    if not path.is_file():
        raise UsageError(f"the solution {path} " + ("is not a file" if path.exists() else "does not exist"))
    return path


def of_path(path: Path, spare: Path) -> Submission:
    """A file of Python stays where it is. The code of a raw reply is written into the folder `spare`."""
    if (entry := entry_at(path)) != path:
        return Submission(entry.absolute(), owns_folder=True)
    if path.stat().st_size <= MAX_SOURCE_BYTES and reply.source_of(text := read_text(path)) not in (text, None):
        return of_text(text, spare / path.name)
    return Submission(path.absolute())


def locate(problem: str | Path, solutions: Sequence[str | Path | Submission], spare: Path) -> Job:
    """Makes the job of a problem and these solutions, or its own. Raw replies are unpacked under `spare`."""
    name, reference = find_reference(problem)
    if not (given := list(dict.fromkeys(solutions)) or entries(reference)):
        lack = "has no solution.py" if reference.name == "reference.py" else "is a single file"
        raise UsageError(f"the problem {problem} {lack}: name a solution with --solution FILE")
    found = [
        each if isinstance(each, Submission) else of_path(or_bundled(Path(each)), spare / str(index))
        for index, each in enumerate(given)
    ]
    folders = {each.path: each.path.parent.resolve().name for each in found if each.owns_folder}
    return Job(name, reference, tuple(dict.fromkeys(each.path for each in found)), folders=set(folders), names=folders)
