"""Lets one thread end the workers that another is waiting for."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextvars import ContextVar


class Cancellation:
    def __init__(self) -> None:
        self.is_asked = False
        self._stops: list[Callable[[], object]] = []
        self._lock = threading.Lock()

    def ask(self) -> None:
        with self._lock:
            self.is_asked = True
            for stop in self._stops:
                stop()

    def check(self) -> None:
        if self.is_asked:
            raise CancelledError

    @contextlib.contextmanager
    def by(self, stop: Callable[[], object]) -> Iterator[None]:
        """Has `stop` called if the block is cancelled, and never after it. Whatever then fails is a CancelledError."""
        with self._lock:
            self._stops.append(stop)
            if self.is_asked:
                stop()
        try:
            yield
        except Exception:
            self.check()
            raise
        finally:
            with self._lock:
                self._stops.remove(stop)


_current = ContextVar[Cancellation]("cancellation")


def adopt(cancellation: Cancellation) -> None:
    """Puts all that this thread does from now on under `cancellation`."""
    _current.set(cancellation)


def current() -> Cancellation:
    return _current.get(Cancellation())
