"""Keeps tensors in memory that the judge owns and a runner maps, so that no input or output crosses a pipe."""

import ctypes
import itertools
import mmap
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from harness.device import driver

ALIGNMENT = 512  # As PyTorch's allocator gives. Each tensor is followed by at least this much guard.
_GRANULE = 2 << 20  # The driver packs smaller allocations together, and would share their neighbours too.
_serials = itertools.count()


def span_bytes(shape: Iterable[int], stride: Iterable[int], itemsize: int) -> int:
    sizes = list(shape)
    return 0 if 0 in sizes else (1 + sum((n - 1) * step for n, step in zip(sizes, stride, strict=True))) * itemsize


def room_for(nbytes: int) -> int:
    return (nbytes + 2 * ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


@dataclass(frozen=True)
class Slot:
    """Says where a tensor lies in a buffer."""

    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return span_bytes(self.shape, self.stride, self.dtype.itemsize)


def lay_out(tensors: Iterable[torch.Tensor]) -> tuple[list[Slot], int]:
    """Returns slots with the strides of `tensors`, and the bytes that they take."""
    slots, end = [], ALIGNMENT
    for tensor in tensors:
        slots.append(Slot(end, tuple(tensor.shape), tensor.stride(), tensor.dtype))
        end += room_for(slots[-1].nbytes)
    return slots, end


@dataclass(frozen=True)
class Handle:
    """Holds what another process needs to map a buffer: a CUDA IPC handle, or the path of a memory file."""

    serial: int
    nbytes: int
    key: bytes | str


class Buffer:
    """Maps shared memory, through `allocate` or `attach`. Tensors that view it must not be used after `close`."""

    folder: Path | None = None  # If set, a CPU's buffers are files here. A confined process cannot reach through /proc.

    def __init__(self, handle: Handle, address: int, device: torch.device, release: list) -> None:
        self.handle, self.address, self.device, self._release = handle, address, device, release

    @classmethod
    def allocate(cls, nbytes: int, device: torch.device) -> "Buffer":
        nbytes = -(-max(nbytes, 1) // _GRANULE) * _GRANULE
        if device.type == "cpu":
            if cls.folder:
                descriptor, path = tempfile.mkstemp(dir=cls.folder)
            else:
                descriptor = os.memfd_create("kernelgauge")
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
            os.ftruncate(descriptor, nbytes)
            buffer = cls.attach(Handle(next(_serials), nbytes, path), device)
            buffer._release += [lambda: os.close(descriptor), *[lambda: os.unlink(path)] * bool(cls.folder)]
            return buffer
        # Not from PyTorch's allocator: its segments also hold the judge's expected values.
        torch.cuda.empty_cache()
        address, key = driver.create("cuMemAlloc_v2", nbytes), driver.IpcHandle()
        driver.function("cuIpcGetMemHandle")(ctypes.byref(key), address)
        release = [lambda: driver.function("cuMemFree_v2")(address)]
        return cls(Handle(next(_serials), nbytes, bytes(key)), address, device, release)

    @classmethod
    def attach(cls, handle: Handle, device: torch.device) -> "Buffer":
        if isinstance(handle.key, str):
            with open(handle.key, "r+b") as file:
                memory = mmap.mmap(file.fileno(), handle.nbytes)
            return cls(handle, ctypes.addressof(ctypes.c_char.from_buffer(memory)), device, [memory.close])
        address = driver.create("cuIpcOpenMemHandle_v2", driver.IpcHandle.from_buffer_copy(handle.key), 1)
        return cls(handle, address, device, [lambda: driver.function("cuIpcCloseMemHandle")(address)])

    def view(self, slot: Slot) -> torch.Tensor:
        """Returns the slot as a tensor with a storage of its own, as an ordinary input has."""
        if min(slot.offset, *slot.shape, *slot.stride, 0) < 0 or slot.offset + slot.nbytes > self.handle.nbytes:
            raise ValueError("the tensor lies outside its buffer")
        storage = torch._C._construct_storage_from_data_pointer(self.address + slot.offset, self.device, slot.nbytes)
        return torch.empty(0, dtype=slot.dtype, device=self.device).set_(storage, 0, slot.shape, slot.stride)

    def span(self, slot: Slot) -> torch.Tensor:
        """Returns the slot's memory as one dimension, whatever its strides."""
        return self.view(Slot(slot.offset, (slot.nbytes // slot.dtype.itemsize,), (1,), slot.dtype))

    def write(self, slot: Slot, tensor: torch.Tensor) -> None:
        span = self.span(slot)
        span.copy_(tensor.detach().as_strided(span.shape, (1,)))

    def close(self) -> None:
        while self._release:
            self._release.pop()()
