"""Shares out devices. Most of a solution's turn on a GPU goes to starting processes, which others can do meanwhile."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator

from harness.batch.work import Outcome

MOST_ON_A_GPU = 16  # They start and are checked together, and then take turns to time.
USABLE_SHARE = 0.5  # Of a GPU's memory. The rest is for solutions that take more than their reference.


class Seats:
    """Gives each of some devices this many seats. A solution that takes them all has its device alone."""

    def __init__(self, names: Iterable[str], each: int) -> None:
        self.each, self._free = each, dict.fromkeys(names, each)
        self.devices = len(self._free)
        self._queue, self._changed = threading.Lock(), threading.Condition()

    def for_memory(self, share: float) -> int:
        """Returns the seats of a solution that takes this share of a device's memory."""
        return min(max(math.ceil(share / USABLE_SHARE * self.each), 1), self.each)

    @contextlib.contextmanager
    def taken(self, wanted: Callable[[], int]) -> Iterator[tuple[str, int]]:
        """Yields a device and the number of seats. `wanted` is asked again whenever another solution leaves."""
        with self._queue, self._changed:  # Those who want few seats cannot pass one who waits for many.
            while self._free[name := max(self._free, key=self._free.__getitem__)] < (count := wanted()):
                self._changed.wait()
            self._free[name] -= count
        try:
            yield name, count
        finally:
            with self._changed:
                self._free[name] += count
                self._changed.notify()


def stands_in_company(outcome: Outcome) -> bool:
    """Says whether others on the GPU, by taking its memory or its time, cannot have caused this outcome."""
    return (
        not outcome.error
        and outcome.memory_share < 1
        and all(record.status in ("correct", "incorrect", "build_error") for record in outcome.records)
        and not any(flag.startswith("case_skipped") for record in outcome.records for flag in record.flags)
    )
