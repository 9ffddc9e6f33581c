"""A quick timer for code that is trusted. It checks nothing: stored runs come from the harness."""

import statistics
from collections.abc import Callable

import torch


def milliseconds(call: Callable[[], object], repeats: int = 9) -> float:
    """Returns the median device time with a cold L2."""
    ballast = torch.zeros(64 << 20, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        torch.cuda.synchronize()
        ballast.sum()
        torch.cuda._sleep(2_000_000)  # Meanwhile the host queues the call.
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events)
