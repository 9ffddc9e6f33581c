"""Keeps the digests of the files that a solution used as it ran, beyond those that its source names."""

from collections.abc import Mapping
from pathlib import Path

from harness.build.cache import file_digest
from harness.problem.source import used_files

MOST_FILES = 4096


class FurtherInputs:
    def __init__(self, solution: Path) -> None:
        self._folder, self._left_out = solution.parent.resolve(), set(used_files(solution))
        self._digests: dict[Path, str | None] = {}

    def note(self, path: Path, written: bool) -> None:
        if written:
            self._left_out.add(path)
        elif path not in self._digests and len(self._digests) < MOST_FILES:
            self._digests[path] = file_digest(path)

    def digests(self) -> dict[str, str | None] | None:
        """Returns each file's digest, or None for one that was missing. Paths in the solution's folder are relative."""
        found = {
            str(path.relative_to(self._folder) if path.is_relative_to(self._folder) else path): digest
            for path, digest in sorted(self._digests.items())
            if path not in self._left_out
        }
        return found or None


def are_unchanged(digests: Mapping[str, str | None] | None, solution: Path) -> bool:
    return all(file_digest(solution.parent / name) == digest for name, digest in (digests or {}).items())
