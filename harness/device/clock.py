"""Times a call and copies its outputs away at once.

A clock is made before the solution is imported and holds its own references to what it calls, so replacing a
function of `time` or `torch` does not reach it.
"""

import ctypes
import time

import torch

from harness.device import driver

CLOCKS_PER_SECOND = 2e9  # At most.
LEAST_SPIN, MOST_SPIN, SPIN_MARGIN = 1e-3, 16e-3, 3  # Seconds, and a factor on the host's time.


def spin_clocks(host_seconds: float) -> int:
    """Returns a spin long enough for the host to queue a call like the last. A shorter one would time the host."""
    return int(min(max(SPIN_MARGIN * host_seconds, LEAST_SPIN), MOST_SPIN) * CLOCKS_PER_SECOND)


class CpuClock:
    def __init__(self) -> None:
        self.now = time.perf_counter
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
        self._memmove = prototype(("memmove", ctypes.PyDLL(None)))
        self._start = self._stop = 0.0

    def start(self, spin: bool) -> None:
        self._start = self.now()

    def stop(self) -> None:
        self._stop = self.now()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Copies from the end, so that a thread which is still writing cannot stay ahead of the copy."""
        step = max(nbytes // 64, 4096)
        for end in range(nbytes, 0, -step):
            begin = max(end - step, 0)
            self._memmove(target + begin, source + begin, end - begin)

    def finish(self) -> float:
        """Waits for all work, and returns the milliseconds from `start` to `stop`."""
        return (self._stop - self._start) * 1e3


class GpuClock:
    """Times work on all streams: each waits for the start, and the stop waits for each."""

    def __init__(self) -> None:
        self.now = time.perf_counter
        self._spin, self._current_stream = torch._C._cuda_sleep, torch._C._cuda_getCurrentRawStream
        self._start, self._stop, self._everything = (driver.create("cuEventCreate", flags) for flags in (0, 0, 2))
        self._context, self._stream = driver.create("cuCtxGetCurrent"), 0
        self._record, self._wait = driver.function("cuEventRecord"), driver.function("cuStreamWaitEvent")
        self._synchronize, self._copy = driver.function("cuCtxSynchronize"), driver.function("cuMemcpyDtoDAsync_v2")
        self._elapsed, self._result = driver.function("cuEventElapsedTime"), ctypes.c_float()
        self._began = self._host_seconds = 0.0
        # Drivers before CUDA 12.5 lack these. There the host does the waiting, and its latency is in every time.
        self._context_wide = driver.has("cuCtxRecordEvent")
        if self._context_wide:
            self._record_all, self._hold_all = driver.function("cuCtxRecordEvent"), driver.function("cuCtxWaitEvent")

    def start(self, spin: bool) -> None:
        self._synchronize()
        self._stream = self._current_stream(0)
        if spin and self._context_wide:
            self._spin(spin_clocks(self._host_seconds))
        self._record(self._start, self._stream)
        if self._context_wide:
            self._hold_all(self._context, self._start)
        self._began = self.now()

    def stop(self) -> None:
        self._host_seconds = self.now() - self._began
        if self._context_wide:
            self._record_all(self._context, self._everything)
            self._wait(self._stream, self._everything, 0)
        else:
            self._synchronize()
        self._record(self._stop, self._stream)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            self._copy(target, source, nbytes, self._stream)

    def finish(self) -> float:
        self._synchronize()
        self._elapsed(ctypes.byref(self._result), self._start, self._stop)
        return self._result.value


Clock = CpuClock | GpuClock
