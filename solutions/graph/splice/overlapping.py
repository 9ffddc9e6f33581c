"""Runs the weights' gradients of a backward pass on a second stream, where they fill the gaps between other kernels.

That costs the host more than it saves the GPU, so it is done only while the pass is captured in a CUDA graph.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from solutions.graph.nodes.editing import aten
from solutions.graph.nodes.passes import BACKWARD, WEIGHTS_ALONE
from solutions.graph.splice.hoisting import Boxed
from solutions.graph.splice.watching import Watcher
from solutions.ops import fused
from solutions.ops.weight_gradient import WeightGradient
from solutions.replay import recording
from solutions.runtime import torch_private

MOST_PENDING = 2  # Each keeps a layer's input and its output's gradient in memory.


def is_captured(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.cache
def _second_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _start(call: Callable[[], Any], device: torch.device) -> tuple[Any, Callable[[], None]]:
    """Returns the call's result, and what has the current stream wait for it.

    The second stream first waits for all earlier work, so it may reuse any memory of its own that has been freed.
    """
    first, second = torch.cuda.current_stream(device), _second_stream(device)
    second.wait_stream(first)
    with torch.cuda.stream(second):
        return call(), functools.partial(first.wait_event, second.record_event())


def _is_weights_gradient(operator: Any, arguments: Any) -> bool:
    """That of a linear layer is a product whose first factor is transposed. A wrong guess only costs a wait."""
    if operator is fused.FUSED:
        return isinstance(fused.BLOCKS[arguments[-1]].block, WeightGradient)
    if operator is BACKWARD:
        return list(arguments[-1]) == WEIGHTS_ALONE
    return operator.overloadpacket is aten.mm and not arguments[0].is_contiguous()


def _memory_of(values: Any) -> set[torch.UntypedStorage]:
    return {each.untyped_storage() for each in recording.tensors_in(values)}


class _Pending(NamedTuple):
    wait: Callable[[], None]
    read: set[torch.UntypedStorage]
    written: set[torch.UntypedStorage]


class _Overlapper(Watcher):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.pending = device, deque[_Pending]()

    def leave_pending(self, most: int) -> None:
        while len(self.pending) > most:
            self.pending.popleft().wait()

    def _await_conflicts(self, values: Any, may_write: bool) -> None:
        memory = _memory_of(values)
        while any(memory & each.written or (may_write and memory & each.read) for each in self.pending):
            self.pending.popleft().wait()

    def kernel(self, run: Any) -> Callable[..., None]:
        def call(*arguments: Any, **keywords: Any) -> None:
            self._await_conflicts(arguments, may_write=True)
            run(*arguments, **keywords)

        return call

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        call, given = functools.partial(operator, *arguments, **(keywords or {})), torch_private.leaves(keywords)
        if self.sees_all and _is_weights_gradient(operator, arguments) and arguments[0].device == self.device:
            self.leave_pending(MOST_PENDING - 1)
            result, wait = _start(call, self.device)
            self.pending.append(_Pending(wait, _memory_of(arguments), _memory_of(result)))
            return result
        if not operator.is_view:
            self._await_conflicts([arguments, given], torch_private.writes_to_arguments(operator))
        return call()


@torch_private.disable_dynamo
def overlapped(run: Boxed, values: list[Any], device: torch.device) -> Any:
    with recording.ONE_MODE, _Overlapper(device) as overlapper:
        try:
            return run(values)
        finally:
            overlapper.leave_pending(0)
