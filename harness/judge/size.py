"""Finds out from shapes alone how large a case is, so that one which a CPU would stall on is refused at once."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.errors import Failure, UsageError
from harness.judge.messages import End, Finding, Request
from harness.judge.problem import Problem
from harness.judge.trial import recipe_for
from harness.options import Options, Run
from harness.problem import models
from harness.problem.work import WorkCounter
from harness.process.channel import Parent

# Fibers do about a hundred million simple operations a second.
MOST_EMULATED_ELEMENTS, MOST_EMULATED_FLOPS = 1 << 24, 2e9
# A check runs the reference tens of times, and a few cores take about a second for this much in float64.
MOST_CPU_ELEMENTS, MOST_CPU_FLOPS = 1 << 28, 3e10
# For each FLOP and each element of the reference's operators. A wasteful kernel with many barriers takes less.
SLOWEST_EMULATION_SECONDS = 2e-6
SLOWEST_INTERPRETER_SECONDS = 1e-3  # Triton's takes tens of microseconds for an operation on a single value.
MOST_OPERATORS = 3000
SURELY_SMALL = 1 << 18  # A call with no values makes PyTorch import its compiler, which takes longer than such a case.


class _Bounded(WorkCounter):
    """Ends a call whose operators are too many, as a recurrent layer's are. Each takes a millisecond with no values."""

    def __init__(self, shapes: list[torch.Size]) -> None:
        super().__init__()
        self.operators, self._shapes = 0, shapes

    def __torch_dispatch__(self, *arguments: Any, **keywords: Any) -> Any:
        self.operators += 1
        if self.operators > MOST_OPERATORS:
            raise UsageError("the reference has too many operators to count")
        result = super().__torch_dispatch__(*arguments, **keywords)
        self._shapes += [tensor.shape for tensor in models.tensors_in(result)]
        return result


@dataclass
class Size:
    """Describes a case. What cannot be found, because the reference needs values, is left out."""

    elements: int = 0  # Of the inputs and outputs.
    weights: int = 0
    nbytes: int | None = None  # Of all three.
    work: WorkCounter | None = None
    shapes: list[torch.Size] = field(default_factory=list)  # Of the inputs, the weights and each operator's results.

    @property
    def stalls_a_cpu(self) -> bool:
        moved, flops = (self.work.elements, self.work.flops) if self.work else (0, 0)
        return max(moved, self.elements + self.weights) > MOST_CPU_ELEMENTS or flops > MOST_CPU_FLOPS


def size_of(problem: Problem, run: Run, options: Options, least: int = SURELY_SMALL) -> Size:
    """Calls the reference on tensors with no values, unless its inputs and weights have under `least` elements."""
    meta, size = torch.device("meta"), Size()
    with contextlib.suppress(UsageError, MemoryError), meta:
        inputs = problem.inputs(run.case)
        size.elements = sum(tensor.numel() for tensor in models.tensors_in(inputs))
        with problem.blamed("a call with no values"):
            model = models.build(problem.model, recipe_for(problem, run, options, 0), meta)
            weights = models.tensors_in(dict(model.state_dict()))
            size.weights = sum(tensor.numel() for tensor in weights)
        if size.elements + size.weights >= least:
            size.shapes = [tensor.shape for tensor in (*models.tensors_in(inputs), *weights)]
            with _Bounded(size.shapes) as size.work:
                outputs, _ = problem.call(model, inputs)
            size.elements += sum(y.numel() for y in outputs)
            size.nbytes = sum(tensor.nbytes for tensor in (*models.tensors_in(inputs), *outputs, *weights))
    return size


def too_large_to_emulate(problem: Problem, run: Run, size: Size) -> bool:
    flops = problem.flops(run.case) or 0
    return size.elements > MOST_EMULATED_ELEMENTS or flops > MOST_EMULATED_FLOPS or size.stalls_a_cpu


def require_emulable(problem: Problem, run: Run, size: Size) -> None:
    if too_large_to_emulate(problem, run, size):
        message = f"the case {run.case} is too large to emulate: it needs a GPU, or --shrink"
        raise Failure("not_judged", "too_large", message)


def most_emulated_seconds(problem: Problem, run: Run, options: Options, interpreted: bool) -> float:
    """Returns the most that one call of a right solution may take under emulation."""
    size = size_of(problem, run, options, least=0)
    if not size.work or size.nbytes is None:
        return math.inf
    rate = SLOWEST_INTERPRETER_SECONDS if interpreted else SLOWEST_EMULATION_SECONDS
    return max(size.work.work, problem.flops(run.case) or 0) * (3 if run.backward else 1) * rate


def main(parent: Parent) -> None:
    """Sends a finding for each case that `harness.eval` would run on this machine, and that is too large for it."""
    request: Request = parent.receive()
    with contextlib.suppress(UsageError):
        problem = Problem(request.job.name, request.job.reference, request.options)
        for run in [] if torch.cuda.is_available() else problem.plan(request.options, on_gpu=False):
            if too_large_to_emulate(problem, run, size_of(problem, run, request.options)):
                parent.send(Finding("skipped", f"the case {run.case} is too large to judge without a GPU"))
    parent.send(End())
