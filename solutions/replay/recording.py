"""Turns a function of tensors into tapes: what it allocates, the kernels it launches and the operators it calls."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from solutions.replay import native
from solutions.runtime import Operands, torch_private
from solutions.runtime.kernel import Kernel, build_all, observed

Tensors = Sequence[Any]  # Each is a tensor or None.
# It may look at the tensors' shapes, strides, types and alignments, and at the number, but at no value.
Function = Callable[[Tensors, int], Tensors]
Node = Callable[..., Any]  # It takes the input, and then the weights and the bias if the layer has them.

_ALLOCATORS = (torch.ops.aten.new_empty.default, torch.ops.aten.new_empty_strided.default)
ONE_MODE = threading.RLock()  # A dispatch mode saves and restores flags that all threads share.


def bits(wanted: Sequence[bool]) -> int:
    """Packs which of the three gradients are wanted into a tape's number."""
    return sum(want << index for index, want in enumerate(wanted))


def flags(wanted: int) -> tuple[bool, ...]:
    return tuple(bool(wanted >> index & 1) for index in range(3))


def address_of(kernel: Kernel) -> int | None:
    return ctypes.cast(kernel.build(), ctypes.c_void_p).value


def tensors_in(values: Any) -> list[torch.Tensor]:
    if isinstance(values, tuple | list):
        return [tensor for each in values for tensor in tensors_in(each)]
    return [values] if isinstance(values, torch.Tensor) else []


class Recorder(torch_private.TorchDispatchMode):
    """It raises KeyError for a tensor that is neither an operand nor the result of a step."""

    def __init__(self, operands: Tensors, device: torch.device) -> None:
        super().__init__()
        # Each is a step or a kernel that is not built yet, with the slots that it reads and writes.
        self.actions: list[tuple[Any, list[int], list[int]]] = []
        self.count, self.device = 0, device
        self._slots = WeakIdKeyDictionary()  # Weak, so that recording takes no more memory than the call.
        self._assign(operands)

    def _assign(self, made: Tensors) -> list[int]:
        slots = list(range(self.count, self.count + len(made)))
        self._slots.update((tensor, slot) for tensor, slot in zip(made, slots, strict=True) if tensor is not None)
        self.count += len(made)
        return slots

    def slots_of(self, found: Tensors) -> list[int]:
        return [-1 if tensor is None else self._slots[tensor] for tensor in found]

    def add(self, action: Any, reads: Tensors, writes: Tensors) -> None:
        self.actions.append((action, self.slots_of(reads), self._assign(writes)))

    def add_launch(self, kernel: Kernel, operands: Operands, *further: torch.Tensor) -> None:
        self.add(kernel, (*operands, kernel.scratch(operands.source), *further), ())

    def add_allocation(self, made: torch.Tensor) -> None:
        self.add(native.module().allocation(made.shape, made.stride(), made.dtype), (), [made])

    def add_view(self, base: torch.Tensor, view: torch.Tensor) -> None:
        offset = view.storage_offset() - base.storage_offset()
        self.add(native.module().view(view.shape, view.stride(), offset), [base], [view])

    def add_operator(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any], result: Any) -> None:
        (name, _, overload), results = operator.name().partition("."), tensors_in(result)
        step = native.module().dispatch(name, overload, tuple(arguments), keywords, [each.stride() for each in results])
        self.add(step, tensors_in([arguments, [*keywords.values()]]), results)

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = operator(*arguments, **(keywords := keywords or {}))
        if operator in _ALLOCATORS and result.device == self.device:
            self.add_allocation(result)
        elif operator is torch.ops.aten.as_strided.default:  # Its own offset counts from the start of the storage.
            self.add_view(arguments[0], result)
        else:
            self.add_operator(operator, arguments, keywords, result)
        return result

    def tape(self, results: Tensors) -> Any:
        build_all([action for action, _, _ in self.actions if isinstance(action, Kernel)], progress=False)
        steps = [_step(*each) for each in self.actions]
        kept = set(outputs := self.slots_of(results)) | {-1}
        for step in reversed(steps):
            step.frees = sorted({*step.reads, *step.writes} - kept)
            kept.update(step.frees)
        return native.module().Tape(self.device, self.count, steps, outputs)


def _step(action: Any, reads: list[int], writes: list[int]) -> Any:
    if isinstance(action, Kernel):
        action = native.module().launch(
            address_of(action), *action.structs, action.words, action.places, action.plan.name
        )
    action.reads, action.writes = reads, writes
    return action


@torch_private.disable_dynamo
def _record(function: Function, operands: Tensors, number: int) -> Any:
    # One tensor in two places must not share a slot: the next call may bring two.
    operands = [None if each is None else each.detach() for each in operands]
    recorder = Recorder(operands, operands[0].device)
    with ONE_MODE, observed(recorder.add_launch), recorder:
        results = function(operands, number)
    return recorder.tape(results)  # Outside the lock, so that other threads can build meanwhile.


def tapes(function: Function) -> Callable[[Tensors, int], Any]:
    """The result does what `function` does without gradients, or returns None if the tensors may not be taped."""
    return native.module().Tapes(lambda operands, number: _record(function, operands, number))


def node(name: str, forward: Function, backward: Function, derive: Function, keeps_input: bool = True) -> Node:
    """Makes one autograd node of a layer's passes, which layer.h describes. Its tensors must have a `signature`."""
    return native.module().Layer(name, tapes(forward), tapes(backward), derive, keeps_input)
