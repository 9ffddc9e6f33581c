"""Keeps files in a cache that is safe against parallel builders and against builders that are killed."""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.build.errors import MachineError

FAILED_BUILDS = "KERNELGAUGE_FAILED_BUILDS"


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelgauge"
    return Path(os.environ.get("KERNELGAUGE_CACHE") or default).absolute()


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str, sort_keys=True).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str | None:
    """Returns a digest of the file's bytes, or None if there is no such file."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:24]
    except (OSError, ValueError):
        return None


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """Takes the lock on `target`'s folder, and yields an empty folder in which to make `target`.

    The kernel drops the lock when its holder dies. Each attempt gets a new scratch folder, because the compiler
    of a killed attempt may still be writing to the old one. Publish with a rename.
    """
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (target.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for abandoned in target.parent.glob("scratch-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            with tempfile.TemporaryDirectory(
                prefix="scratch-", dir=target.parent, ignore_cleanup_errors=True
            ) as folder:
                yield Path(folder)
    except OSError as error:
        remedy = "make room, or set KERNELGAUGE_CACHE to another folder"
        raise MachineError(f"the cache {cache_root()} cannot be written ({error.strerror}): {remedy}") from error
