"""Prepares the memory that a call will be given."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

from harness.device import driver

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_PERTURB = -1, -3, -6
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)


def keep_host_pages() -> None:
    """Stops glibc from giving freed pages back, since page faults can double a time."""
    _mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def reserve(nbytes: int, device: torch.device) -> None:
    """Leaves `nbytes` in PyTorch's cache, for large and for small tensors, so that the call finds them there."""
    with contextlib.suppress(torch.OutOfMemoryError):
        for size in (nbytes, 1):
            torch.empty(size, dtype=torch.uint8, device=device)


@contextlib.contextmanager
def poisoned(device: torch.device) -> Iterator[None]:
    """Fills free memory with 0xff, which is NaN, so that an unwritten output shows."""
    if device.type == "cuda":
        fill = driver.function("cuMemsetD8_v2")
        # The pools of CUDA graphs hold live values in blocks that look free.
        for segment in torch.cuda.memory_snapshot():
            for block in segment["blocks"] if tuple(segment["segment_pool_id"]) == (0, 0) else ():
                if block["state"] == "inactive":
                    fill(block["address"], 0xFF, block["size"])
        yield
        return
    # glibc fills each new allocation with the complement of the setting's low byte.
    _mallopt(_M_PERTURB, 0x100)
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)
