"""A future that can be awaited, and cancelled until it has its result."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Generator
from typing import Any, TypeVar

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """It is never marked as running, since the base class would then refuse to cancel it."""

    def __init__(self) -> None:
        super().__init__()
        self.add_done_callback(_wake_waiters)

    def __await__(self) -> Generator[Any, None, T]:
        return asyncio.wrap_future(self).__await__()

    def on_cancel(self, stop: Callable[[], object]) -> None:
        self.add_done_callback(lambda future: future.cancelled() and stop())

    def settle(self, result: T | Exception) -> None:
        """Gives it its result or its error, unless it has been cancelled."""
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.set_exception(result) if isinstance(result, Exception) else self.set_result(result)


def _wake_waiters(future: concurrent.futures.Future[Any]) -> None:
    """`wait` and `as_completed` take a cancelled future for done only after this call."""
    if future.cancelled():
        future.set_running_or_notify_cancel()
