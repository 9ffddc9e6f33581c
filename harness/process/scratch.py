"""Makes a temporary folder that does not outlive this process, even if the process is killed."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

PREFIX = "kernelgauge-scratch-"


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned() -> None:
    """Removes the folders whose owners died together with their watchers. An empty one may be about to be locked."""
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            if any(folder.iterdir()):
                with _locked(folder):
                    shutil.rmtree(folder)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields the folder. A shell waits for this process's end of a pipe to close, and then removes it."""
    _remove_abandoned()
    with tempfile.TemporaryDirectory(prefix=PREFIX, ignore_cleanup_errors=True) as folder, _locked(Path(folder)):
        command = ["/bin/sh", "-c", 'read -r _; rm -rf -- "$0"', folder]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
        ) as shell:
            try:
                Path(folder, "in use").touch()
                yield Path(folder)
            finally:
                shell.kill()
