"""Takes a call's outputs as plain memory.

All that a solution could make lazy happens in `resolve`, before the clock stops. After it there is only a copy of
bytes, so work that has not been done by then shows as a wrong answer.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from harness.device.clock import Clock
from harness.device.shared import ALIGNMENT, Buffer, room_for, span_bytes
from harness.errors import Failure
from harness.runner.replies import OutputSlot


@dataclass
class Output:
    tensor: torch.Tensor  # Keeps the memory alive.
    address: int
    nbytes: int
    slot: OutputSlot  # Its offset is set by `hand_over`.


def resolve(value: Any, device: torch.device) -> Output | None:
    if value is None:
        return None
    if type(value) in (bool, int, float):
        value = torch.tensor(value, device=device, dtype=torch.float64 if type(value) is float else None)
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        kind = value.layout if type(value) is torch.Tensor else type(value).__name__
        raise Failure("incorrect", "not_a_tensor", f"it returned a {kind}, where a plain torch.Tensor is needed")
    if value.device != device:
        if value.dim() > 0:
            raise Failure("incorrect", "wrong_device", f"it returned a tensor on {value.device}, not on {device}")
        value = value.to(device)
    if value.is_conj() or value.is_neg():
        value = value.resolve_conj().resolve_neg()
    nbytes = span_bytes(value.shape, value.stride(), value.itemsize)
    if nbytes > value.nbytes:
        value, nbytes = value.contiguous(), value.nbytes
    return Output(value, value.data_ptr(), nbytes, OutputSlot(0, tuple(value.shape), value.stride(), str(value.dtype)))


class Returned:
    """Remembers the memory of earlier outputs for as long as something else keeps it alive."""

    def __init__(self) -> None:
        self._storages: dict[int, StorageWeakRef] = {}

    def repeats(self, outputs: list[Output | None]) -> bool:
        """Says whether one of these outputs lies where an earlier one still does."""
        self._storages = {address: storage for address, storage in self._storages.items() if not storage.expired()}
        # An input's memory is the judge's, and cannot be resized.
        own = {each.address: each.tensor.untyped_storage() for each in outputs if each and each.nbytes}
        own = {address: storage for address, storage in own.items() if storage.resizable()}
        repeated = bool(own.keys() & self._storages.keys())
        self._storages |= {address: StorageWeakRef(storage) for address, storage in own.items()}
        return repeated


def hand_over(outputs: list[Output | None], buffer: Buffer, clock: Clock) -> list[OutputSlot | None]:
    """Copies the outputs that fit, and describes them all. One that does not fit has the wrong shape or type."""
    offset = ALIGNMENT
    for output in filter(None, outputs):
        if offset + output.nbytes <= buffer.handle.nbytes:
            clock.copy(buffer.address + offset, output.address, output.nbytes)
        output.slot = replace(output.slot, offset=offset)
        offset += room_for(output.nbytes)
    return [output.slot if output else None for output in outputs]
