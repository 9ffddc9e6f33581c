"""Plays a whole compiled pass from one tape, so that the host runs little Python between its launches.

A call whose layouts and numbers have come before is recorded as it runs. A tape makes the same allocations and the same
launches in the same order, so it is no CUDA graph: it keeps no memory, and takes tensors wherever they lie.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from harness.build import NoCompiler
from solutions.graph.splice.hoisting import Boxed
from solutions.graph.splice.watching import ALLOCATOR, VIEWER, Watcher
from solutions.ops import fused
from solutions.replay import driver, native, recording
from solutions.runtime import Operands, torch_private
from solutions.runtime.kernel import Kernel, is_observed, observed

MOST_TAPES = 256  # Of one pass. Calls with further layouts run as they are.
MOST_SEEN = 1024  # Calls that have come once.


def _stream_of(device: torch.device) -> int | None:
    return torch_private.current_stream(device.index) if device.type == "cuda" else None


class _Recorder(recording.Recorder, Watcher):
    """It runs all that it records. Once it has met something that no tape could repeat, it only runs the rest."""

    def __init__(self, operands: recording.Tensors, device: torch.device) -> None:
        super().__init__(operands, device)
        self.is_whole, self._stream = True, _stream_of(device)

    def _require_here(self, *values: Any) -> None:
        """A tape allocates and launches on one stream of one device."""
        here = all(each.device == self.device for each in recording.tensors_in(values))
        self.is_whole &= here and _stream_of(self.device) == self._stream

    def slots_of(self, found: recording.Tensors) -> list[int]:
        try:
            return super().slots_of(found)
        except KeyError:
            self.is_whole = False
            return []

    def _launch(self, kernel: Kernel, operands: Operands, *further: torch.Tensor) -> None:
        self._require_here(operands.source)
        self.add_launch(kernel, operands, *further)
        try:
            with observed(None), torch_private.without_dispatch_modes():
                kernel.launch(operands, *further)
        except NoCompiler:
            self.is_whole = False  # PyTorch now stands in for the block.
            raise

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator in fused.RUNS:
            with self, observed(self._launch):
                return fused.RUNS[operator](*arguments)
        result = super().__torch_dispatch__(operator, types, arguments, keywords)
        self.is_whole &= not isinstance(result, int | float | complex)  # It has read a value.
        return result

    def _noting(self, function: Any, note: Callable[..., None]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            with torch_private.without_dispatch_modes():
                note(result := function(*arguments, **keywords), *arguments)
            return result

        return call

    def _allocated(self, made: torch.Tensor, *_: Any) -> None:
        self._require_here(made)
        self.add_allocation(made)

    def _add_function(self, run: Any, arguments: tuple[Any, ...]) -> None:
        """Only Triton's kernels have a keyword, which is their stream."""

        def call(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            given = iter(tensors)
            keywords = {} if index is None else {"stream": torch_private.current_stream(index)}
            run(*(next(given) if each is ... else each for each in gaps), **keywords)
            return []

        index, gaps = self.device.index, [... if isinstance(each, torch.Tensor) else each for each in arguments]
        self.add(native.module().operator(call), recording.tensors_in(arguments), ())

    def kernel(self, run: Any) -> Callable[..., None]:
        def note(_: None, *arguments: Any) -> None:
            self._require_here(*arguments)
            if found := driver.step(run, arguments):
                self.add(*found, ())
            else:
                self._add_function(run, arguments)

        return self._noting(run, note)

    def add_constant(self, tensor: torch.Tensor) -> None:
        self.add(native.module().operator(lambda _: [tensor]), (), [tensor])

    def stand_in(self, name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self.add_constant(value)
        elif re.fullmatch(ALLOCATOR, name):
            return self._noting(value, self._allocated)
        elif name == VIEWER:
            return self._noting(value, lambda view, base, *_: self.add_view(base, view))
        return super().stand_in(name, value)


def _split(values: Any) -> tuple[list[Any], dict[int, Any]]:
    """Returns the tensors, with None in the place of anything else, and those other values by their places."""
    others = {i: each for i, each in enumerate(values) if not (each is None or isinstance(each, torch.Tensor))}
    return [None if i in others else each for i, each in enumerate(values)], others


class Taped:
    """Stands for `run`. It calls `otherwise` once, if that turns out not to fit a tape."""

    def __init__(
        self, run: Boxed, device: torch.device, otherwise: Callable[[], None], constants: Iterable[torch.Tensor] = ()
    ) -> None:
        self.run, self.device, self.otherwise, self.constants = run, device, otherwise, list(constants)
        self.tapes: dict[Any, tuple[Any, dict[int, Any]]] = {}  # Each with its results that are no tensors.
        self.fits = True
        self._seen: set[int] = set()
        self._numbers: list[int] | None = None  # The places of the inputs that are no tensors.

    def _key(self, values: list[Any]) -> Any:
        """Returns None if the call may not go by a tape."""
        if self._numbers is None:
            self._numbers = list(_split(values)[1])
        numbers, tensors = [values[i] for i in self._numbers], values.copy()
        for place in reversed(self._numbers):
            del tensors[place]
        signature = self.fits and not is_observed() and native.signature((), *tensors)
        return (signature, *numbers) if signature and all(type(each) is int for each in numbers) else None

    def __call__(self, values: list[Any]) -> Any:
        if (key := self._key(values)) in self.tapes:
            tape, others = self.tapes[key]
            for place in self._numbers or ():
                values[place] = None
            results = tape(values)
            for place, value in others.items():
                results[place] = value
            return results
        if key and hash(key) in self._seen and len(self.tapes) < MOST_TAPES:
            return self._record(key, values)
        if len(self._seen) >= MOST_SEEN:
            self._seen.clear()
        self._seen.add(hash(key))
        return self.run(values)

    @torch_private.disable_dynamo
    def _record(self, key: Any, values: list[Any]) -> Any:
        # One tensor in two places must not share a slot: the next call may bring two.
        values[:] = [each.detach() if isinstance(each, torch.Tensor) else each for each in values]
        recorder = _Recorder(_split(values)[0], self.device)
        for each in self.constants:
            recorder.add_constant(each)
        with recording.ONE_MODE, recorder:
            results = self.run(values)
        tensors, others = _split(results)
        tape = recorder.tape(tensors) if recorder.is_whole else None
        if recorder.is_whole and recorder.sees_all:
            self.tapes[key] = tape, others
        else:
            self.fits = False
            self.otherwise()
        return results
