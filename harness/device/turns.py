"""Lets evaluations share a GPU: any number may check at once, and one that times has it alone."""

import contextlib
import fcntl
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO


class Turns:
    """Takes turns by file locks, which the system drops when their holder dies. With no `folder`, it never waits."""

    def __init__(self, folder: Path | None, on_wait: Callable[[], None]) -> None:
        self._on_wait = on_wait
        self._files: dict[str, IO[str]] = {}
        if folder:
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                self._files = {name: (folder / name).open("w") for name in ("queue", "device")}

    @property
    def are_kept(self) -> bool:
        return bool(self._files)

    def _lock(self, name: str, operation: int) -> None:
        if file := self._files.get(name):
            try:
                fcntl.flock(file, operation | fcntl.LOCK_NB)
            except BlockingIOError:
                self._on_wait()
                fcntl.flock(file, operation)

    def share(self) -> None:
        """Waits for all who are in the queue to time, so that checks cannot keep them out."""
        self._lock("queue", fcntl.LOCK_EX)
        self._lock("device", fcntl.LOCK_SH)
        self._lock("queue", fcntl.LOCK_UN)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        self._lock("device", fcntl.LOCK_UN)
        self._lock("queue", fcntl.LOCK_SH)
        self._lock("device", fcntl.LOCK_EX)
        try:
            yield
        finally:
            self._lock("device", fcntl.LOCK_UN)
            self._lock("queue", fcntl.LOCK_UN)
            self.share()
