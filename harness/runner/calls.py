"""Makes a model's calls, and takes their times, their memory and their answers."""

import contextlib
from collections.abc import Callable
from operator import sub
from pathlib import Path
from typing import Any

import torch

from harness.build.journal import JOURNAL, Order
from harness.device.clock import Clock, CpuClock, GpuClock
from harness.errors import Failure
from harness.problem import models, ownership
from harness.problem.work import WorkCounter
from harness.runner import allocator, outputs
from harness.runner.instance import Instance
from harness.runner.profile import profiled
from harness.runner.replies import Called, Work
from harness.runner.requests import Call


def _laid_out_as(output: Any, cotangent: torch.Tensor | None) -> torch.Tensor | None:
    """Returns the cotangent in the output's layout, in which a network's next layer would hand it back."""
    alike = cotangent is not None and isinstance(output, torch.Tensor) and output.shape == cotangent.shape
    if cotangent is None or not alike or output.stride() == cotangent.stride():
        return cotangent
    return torch.empty_like(output, dtype=cotangent.dtype).copy_(cotangent)


class Caller:
    """Make it before the solution is imported, since its clocks keep their own references."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._on_gpu = device, device.type == "cuda"
        # A clock goes by the host's time for its last call, so compiled calls have their own.
        self._clocks: list[Clock] = [GpuClock() if self._on_gpu else CpuClock() for _ in range(2)]
        self._returned = outputs.Returned()
        self.source, self.is_baseline, self.cache_is_cold = Path(), False, True

    def reserve(self, instance: Instance, least_bytes: int = 0) -> None:
        """Keeps the GPU's driver out of the next call, by filling PyTorch's cache of memory if it is empty."""
        if self._on_gpu and self.cache_is_cold:
            allocator.reserve(max(instance.peak_bytes, least_bytes), self.device)
            self.cache_is_cold = False

    def _prepare(self, instance: Instance, call: Call) -> tuple[Callable[..., Any], list[Any]]:
        torch.backends.cudnn.allow_tf32 = call.tf32
        instance.reset(call.updated)
        for extension in JOURNAL.loaded:
            extension.run_in(Order(call.order))
        return instance.compiled if call.compiled else instance.model, instance.inputs(call.inputs, call.arguments)

    def call(self, instance: Instance, call: Call) -> Called:
        model, arguments = self._prepare(instance, call)
        written = [models.tensors_in(arguments)[index].detach() for index in call.written]

        def effects() -> list[torch.Tensor]:
            return [*written, *instance.state(call.updated)]

        with torch.no_grad():
            return self._measure(instance, call, lambda: model(*arguments), models.flatten, effects)

    def forward(self, instance: Instance, call: Call) -> None:
        assert call.gradients
        model, arguments = self._prepare(instance, call)
        arguments, leaves = models.differentiable(arguments, call.gradients.inputs, call.written)
        state = instance.model.state_dict(keep_vars=True)
        leaves += [state.get(name, torch.empty(0)) for name in call.gradients.parameters]
        with torch.enable_grad():
            result = model(*arguments)
        results, instance.keys = models.flatten(result), models.keys(result)
        if len(results) != len(call.gradients.cotangents):
            message = f"it returned {len(results)} outputs, and the reference {len(call.gradients.cotangents)}"
            raise Failure("incorrect", "wrong_output_count", message)
        cotangents = instance.inputs(call.inputs, call.gradients.cotangents)
        instance.pending = results, list(map(_laid_out_as, results, cotangents)), leaves

    def backward(self, instance: Instance, call: Call) -> Called:
        assert instance.pending and call.gradients
        pending, instance.pending = instance.pending, None
        names = [None] * len(call.gradients.inputs) + call.gradients.parameters

        def in_order(found: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
            return [g if g is None or not n else instance.as_reference(n, g) for n, g in zip(names, found, strict=True)]

        return self._measure(instance, call, lambda: models.gradients(*pending), in_order, list)

    def _measure(
        self,
        instance: Instance,
        call: Call,
        work: Callable[[], Any],
        flatten: Callable[[Any], list[Any]],
        effects: Callable[[], list[torch.Tensor]],
    ) -> Called:
        buffer = instance.buffer("outputs", call.outputs) if call.outputs else None
        if self._on_gpu:
            self.reserve(instance, call.outputs.nbytes if call.outputs else 0)
            torch.cuda.reset_peak_memory_stats()
        before = self._requested_bytes("current")
        clock, kernels, counter, began = self._clocks[call.compiled], None, None, [0, 0, 0]
        if call.count_work:
            counter = WorkCounter(None if ownership.is_bundled(self.source) else ownership.LIBRARY_NAMESPACE)
            began = self._emulated()

        def hand_over() -> list[Any]:
            changed = [outputs.resolve(tensor, self.device) for tensor in effects()] if buffer else []
            return outputs.hand_over(resolved + changed, buffer, clock) if buffer else []

        with contextlib.ExitStack() as stack:
            if call.poison:
                stack.enter_context(allocator.poisoned(self.device))
            if call.profile:
                kernels = stack.enter_context(profiled(self.source, self.device, call.resources))
            if counter:
                stack.enter_context(counter)
            clock.start(call.spin)
            called = clock.now()
            result = work()
            returned = clock.now()
            resolved = [outputs.resolve(value, self.device) for value in flatten(result)]
            clock.stop()
            if not call.profile:
                described = hand_over()
            time_ms = clock.finish()
        if call.profile:  # The profile is of the call alone.
            described = hand_over()
            clock.finish()
        peak = self._requested_bytes("peak")
        instance.peak_bytes = max(instance.peak_bytes, peak - before)
        instance.return_inputs()
        instance.put_back(call.updated)
        # What a forward pass keeps between calls, such as packed weights, counts as extra.
        expected = sum(each.nbytes for each in resolved if each) + (before if call.gradients else instance.shared_bytes)
        return Called(
            outputs=described,
            time_ms=time_ms,
            host_ms=(returned - called) * 1e3,
            extra_bytes=max(peak - expected, 0) if self._on_gpu else None,
            changed_weights=[] if self.is_baseline or call.brief else instance.changed_weights(call.updated),
            kernels=kernels,
            keys=instance.keys if call.gradients else models.keys(result),
            reused=self._returned.repeats(resolved),
            work=self._work(counter, began) if counter else None,
            owns_extension=not self._on_gpu and bool(ownership.extensions_of(self.source)[0]),
        )

    def _emulated(self) -> list[int]:
        """Returns the work of cuBLAS so far, the time in the solution's own kernels, and that in borrowed ones."""
        times = [sum(each.counter("nanoseconds") for each in kind) for kind in ownership.extensions_of(self.source)]
        return [sum(each.counter("library_work") for each in JOURNAL.loaded), *times]

    def _work(self, counter: WorkCounter, began: list[int]) -> Work:
        in_cublas, *times = map(sub, self._emulated(), began)
        return Work(counter.work + in_cublas, counter.computes or in_cublas > 0, *times)

    def _requested_bytes(self, moment: str) -> int:
        return torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"][moment] if self._on_gpu else 0
