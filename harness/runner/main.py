"""Serves the judge's requests for one solution or baseline."""

import gc
import importlib.util
import os
from dataclasses import replace
from typing import Any

import torch

from harness.build import BuildError, guarded_memory, loader
from harness.build.journal import JOURNAL, BuildEvent
from harness.device.memory import end_turn, open_device
from harness.errors import MACHINE_FAULT, MachineFault
from harness.problem.source import run_module, used_files
from harness.process.channel import Parent
from harness.runner import allocator, baselines, kernelbench, language_builds, no_gpu, sandbox, triton_builds
from harness.runner.calls import Caller
from harness.runner.faults import classify, emulated_fault
from harness.runner.files import report_files
from harness.runner.instance import Instance
from harness.runner.precompile import precompile
from harness.runner.replies import Builds, Checked, Constructed, Event, Failed, Loaded, Precompiled, Reply
from harness.runner.requests import (
    Backward,
    Call,
    Construct,
    Drop,
    Forward,
    Hold,
    KernelBenchCheck,
    Load,
    Precompile,
    Request,
    Weights,
)


class Runner:
    def __init__(self, parent: Parent) -> None:
        self.parent = parent
        self.device = open_device()
        self.caller = Caller(self.device)
        self.baseline: str | None = None
        self.factory: Any = None
        self.reference: dict[str, Any] = {}  # Its names, if the solution was run in its namespace.
        self.instances: dict[int, Instance] = {}
        self.holds_memory = False
        JOURNAL.notify = self._notify
        loader.install()
        if self.device.type != "cuda":
            no_gpu.refuse_gpu_calls()
            allocator.keep_host_pages()

    def _notify(self, event: BuildEvent) -> None:
        self.parent.send(Event(event))
        if event == "emulating":
            no_gpu.pose_as_gpu()
            if self.device.type == "cpu":
                guarded_memory.install()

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
            case Hold():
                self.holds_memory = request.model is not None
                if request.model is not None:
                    self.caller.reserve(self.instances[request.model])
            case Precompile():
                return Precompiled(precompile(request, self.factory, self.baseline, self.device))
            case KernelBenchCheck():
                return Checked(
                    kernelbench.passes(self.reference, self.factory, getattr(torch, request.dtype), self.device)
                )
            case Call():
                return self.caller.call(self.instances[request.model], request)
            case Forward():
                self.caller.forward(self.instances[request.call.model], request.call)
            case Backward():
                return self.caller.backward(self.instances[request.call.model], request.call)
        return Reply()

    def _load(self, request: Load) -> Loaded:
        self.caller.source, self.caller.is_baseline = request.path, bool(request.baseline)
        self.baseline = request.baseline
        JOURNAL.own_files = lambda: used_files(request.path, library=None)
        if request.reports_files:
            report_files(request.path, self.parent.send)
        if request.has_gpu_code and self.device.type == "cpu" and not request.ahead_for:
            no_gpu.answer_as_gpu()
            guarded_memory.install()
        if request.ahead_for is not None:
            os.nice(19)
            self.device = torch.device("meta")
            if request.ahead_for:
                no_gpu.build_for(request.ahead_for)
        if not request.baseline and any(b"triton" in text for text in used_files(request.path, None).values()):
            self._prepare_triton(request.ahead_for)
        if not request.baseline:
            language_builds.watch(self.device.type == "cuda")
        baselines.configure(request.baseline, self.device)
        name = "Model" if request.baseline else "ModelNew"
        for module in request.surroundings.imports:
            importlib.import_module(module)
        if request.surroundings.namespace:
            self.reference = vars(run_module(request.surroundings.namespace, "kernelgauge_reference"))
        self.factory = getattr(run_module(request.path, "kernelgauge_entry", self.reference), name, None)
        return Loaded(callable(self.factory))

    def _prepare_triton(self, ahead_for: tuple[int, ...] | None) -> None:
        triton_builds.watch()
        if self.device.type != "cuda" and importlib.util.find_spec("triton"):
            from harness.runner.interpreter import launches

            launches.install(ahead_for)
            if ahead_for is not None:  # A launcher often asserts that its tensors are on a GPU.
                no_gpu.pose_as_gpu(self.device)

    def _construct(self, request: Construct) -> Constructed:
        self._drop(request.model)
        instance = self.instances[request.model] = Instance(self.factory, request, self.device)
        instance.compiled = baselines.callable_of(instance.model, self.baseline)
        self.caller.cache_is_cold = True
        return Constructed(instance.manifest)

    def _drop(self, model: int) -> None:
        if model in self.instances:
            self.instances.pop(model).close()
            gc.collect()


def _build_report() -> Builds:
    """Sums up the builds. It raises a failed one that the solution caught, unless something else was built."""
    for failure in JOURNAL.failures:
        if not (isinstance(failure, BuildError) and JOURNAL.loaded):
            raise failure
    if fault := emulated_fault():
        raise fault
    return Builds(
        extensions=len(JOURNAL.loaded),
        launches=sum(extension.counter("launches") for extension in JOURNAL.loaded),
        doubtful=any(each.uses_volatile or each.counter("partial_warps") for each in JOURNAL.loaded),
        kernels=tuple({name for each in JOURNAL.loaded for name in each.text("kernels").split()}),
        refusal=JOURNAL.first_text("refusal"),
        winners=JOURNAL.winners,
        folded=JOURNAL.folded,
    )


def main(parent: Parent) -> None:
    request = parent.receive()
    if request.surroundings.sandbox:
        try:
            sandbox.enter(request.surroundings.sandbox)
        except MachineFault as fault:
            parent.send(Failed("not_judged", MACHINE_FAULT, str(fault)))
            return
        sandbox.limit_files()
    try:
        runner = Runner(parent)
    except RuntimeError as error:  # A GPU has room for only so many contexts, and no solution has run yet.
        parent.send(Failed("not_judged", MACHINE_FAULT, f"the GPU cannot be opened: {str(error).splitlines()[0]}"))
        return
    while True:
        reply: Reply | Failed
        try:
            reply = replace(runner.handle(request), builds=_build_report())
            runner.caller.cache_is_cold |= end_turn(runner.device, keep=runner.holds_memory)
        except BaseException as error:
            failure = classify(error, runner.caller.source, runner.device)
            reply = Failed(failure.status, failure.reason, failure.message)
        parent.send(reply)
        request = parent.receive()
