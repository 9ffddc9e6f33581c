"""Serves the judge's requests for one solution or baseline."""

import contextlib
import gc
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.build import BuildError, loader
from harness.build.journal import JOURNAL, BuildEvent
from harness.device.clock import Clock, CpuClock, GpuClock
from harness.device.memory import end_turn, open_device
from harness.device.shared import Slot
from harness.errors import Failure
from harness.problem import models
from harness.problem.source import run_module
from harness.process.channel import Parent
from harness.runner import allocator, baselines, no_gpu, outputs
from harness.runner.faults import classify
from harness.runner.instance import Instance
from harness.runner.precompile import precompile
from harness.runner.profile import profiled
from harness.runner.replies import Builds, Called, Constructed, Event, Failed, Loaded, Precompiled, Reply
from harness.runner.requests import Backward, Call, Construct, Drop, Forward, Load, Precompile, Request, Weights


class Runner:
    def __init__(self, parent: Parent) -> None:
        self.parent = parent
        self.device = open_device()
        self.on_gpu = self.device.type == "cuda"
        # A clock goes by the host's time for its last call, so compiled calls have their own.
        self.clocks: list[Clock] = [GpuClock() if self.on_gpu else CpuClock() for _ in range(2)]
        self.source = Path()
        self.baseline: str | None = None
        self.factory: Any = None
        self.instances: dict[int, Instance] = {}
        self.cache_is_cold = True
        JOURNAL.notify = self._notify
        loader.install()
        if not self.on_gpu:
            no_gpu.refuse_gpu_calls()
            allocator.keep_host_pages()

    def _notify(self, event: BuildEvent) -> None:
        if event == "emulating":
            no_gpu.pose_as_gpu()
        self.parent.send(Event(event))

    def handle(self, request: Request[Any]) -> Reply:
        match request:
            case Load():
                return self._load(request)
            case Construct():
                return self._construct(request)
            case Weights():
                self.instances[request.model].load(request)
            case Drop():
                self._drop(request.model)
            case Precompile():
                return Precompiled(precompile(request, self.factory, self.baseline, self.device))
            case Call():
                return self._call(request)
            case Forward():
                self._forward(request.call)
            case Backward():
                return self._backward(request.call)
        return Reply()

    def _load(self, request: Load) -> Loaded:
        self.source, self.baseline = request.path, request.baseline
        if request.ahead_for is not None:
            os.nice(19)
            self.device = torch.device("meta")
            if request.ahead_for:
                no_gpu.build_for(request.ahead_for)
        baselines.configure(request.baseline, self.device)
        name = "Model" if request.baseline else "ModelNew"
        self.factory = getattr(run_module(request.path, "kernelgauge_entry"), name, None)
        return Loaded(callable(self.factory))

    def _construct(self, request: Construct) -> Constructed:
        self._drop(request.weights.model)
        instance = self.instances[request.weights.model] = Instance(self.factory, request, self.device)
        instance.compiled = baselines.callable_of(instance.model, self.baseline)
        self.cache_is_cold = True
        return Constructed(models.manifest(instance.model))

    def _drop(self, model: int) -> None:
        if model in self.instances:
            self.instances.pop(model).close()
            gc.collect()

    def _prepare(self, call: Call) -> tuple[Instance, Callable[..., Any], list[Any]]:
        instance = self.instances[call.model]
        model = instance.compiled if call.compiled else instance.model
        torch.backends.cudnn.allow_tf32 = call.tf32
        return instance, model, tree_map_only(Slot, instance.buffer("inputs", call.inputs).view, call.arguments)

    def _call(self, call: Call) -> Called:
        instance, model, arguments = self._prepare(call)
        with torch.no_grad():
            return self._measure(instance, call, lambda: model(*arguments), models.flatten)

    def _forward(self, call: Call) -> None:
        assert call.gradients
        instance, model, arguments = self._prepare(call)
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        leaves = [tensors[index].requires_grad_() for index in call.gradients.inputs]
        state = instance.model.state_dict(keep_vars=True)
        leaves += [state[name] for name in call.gradients.parameters]
        with torch.enable_grad():
            results = models.flatten(model(*arguments))
        if len(results) != len(call.gradients.cotangents):
            message = f"it returned {len(results)} outputs, and the reference {len(call.gradients.cotangents)}"
            raise Failure("incorrect", "wrong_output_count", message)
        buffer = instance.buffer("inputs", call.inputs)
        cotangents = [buffer.view(slot) if slot else None for slot in call.gradients.cotangents]
        instance.pending = results, list(map(_laid_out_as, results, cotangents)), leaves

    def _backward(self, call: Call) -> Called:
        instance = self.instances[call.model]
        assert instance.pending
        pending, instance.pending = instance.pending, None
        return self._measure(instance, call, lambda: models.gradients(*pending), list)

    def _measure(
        self, instance: Instance, call: Call, work: Callable[[], Any], flatten: Callable[[Any], list]
    ) -> Called:
        buffer = instance.buffer("outputs", call.outputs) if call.outputs else None
        if self.on_gpu:
            if self.cache_is_cold:
                allocator.reserve(max(instance.peak_bytes, call.outputs.nbytes if call.outputs else 0), self.device)
                self.cache_is_cold = False
            torch.cuda.reset_peak_memory_stats()
        before = self._requested_bytes("current")
        clock, kernels = self.clocks[call.compiled], None
        with contextlib.ExitStack() as stack:
            if call.poison:
                stack.enter_context(allocator.poisoned(self.device))
            if call.profile:
                kernels = stack.enter_context(profiled(self.source, self.device))
            clock.start(call.spin)
            called = clock.now()
            result = work()
            returned = clock.now()
            resolved = [outputs.resolve(value, self.device) for value in flatten(result)]
            clock.stop()
            if not call.profile:
                described = outputs.hand_over(resolved, buffer, clock) if buffer else []
            time_ms = clock.finish()
        if call.profile:  # The profile is of the call alone.
            described = outputs.hand_over(resolved, buffer, clock) if buffer else []
        peak = self._requested_bytes("peak")
        instance.peak_bytes = max(instance.peak_bytes, peak - before)
        # What a forward pass keeps between calls, such as packed weights, counts as extra.
        expected = sum(output.nbytes for output in resolved if output) + (
            before if call.gradients else instance.shared_bytes
        )
        return Called(
            outputs=described,
            time_ms=time_ms,
            host_ms=(returned - called) * 1e3,
            extra_bytes=max(peak - expected, 0) if self.on_gpu else None,
            changed_weights=[] if self.baseline else instance.changed_weights(),
            kernels=kernels,
        )

    def _requested_bytes(self, moment: str) -> int:
        return torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"][moment] if self.on_gpu else 0


def _laid_out_as(output: Any, cotangent: torch.Tensor | None) -> torch.Tensor | None:
    """Returns the cotangent in the output's layout, in which a network's next layer would hand it back."""
    alike = cotangent is not None and isinstance(output, torch.Tensor) and output.shape == cotangent.shape
    if cotangent is None or not alike or output.stride() == cotangent.stride():
        return cotangent
    return torch.empty_like(output, dtype=cotangent.dtype).copy_(cotangent)


def _build_report() -> Builds:
    """Sums up the builds. It raises a failed one that the solution caught, unless something else was built."""
    for failure in JOURNAL.failures:
        if not (isinstance(failure, BuildError) and JOURNAL.loaded):
            raise failure
    return Builds(
        extensions=len(JOURNAL.loaded),
        launches=sum(extension.counter("launches") for extension in JOURNAL.loaded),
        doubtful=any(each.uses_volatile or each.counter("partial_warps") for each in JOURNAL.loaded),
    )


def main(parent: Parent) -> None:
    runner = Runner(parent)
    while True:
        request = parent.receive()
        reply: Reply | Failed
        try:
            reply = replace(runner.handle(request), builds=_build_report())
            runner.cache_is_cold |= end_turn(runner.device)
        except BaseException as error:
            failure = classify(error, runner.source, runner.device)
            reply = Failed(failure.status, failure.reason, failure.message)
        parent.send(reply)
