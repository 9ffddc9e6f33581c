"""Tries wrong answers on a problem, with the judge's own tolerances, and looks for what its output ignores."""

from collections.abc import Callable, Iterator

import torch
from torch.utils._pytree import tree_leaves

from harness.device.clock import GpuClock
from harness.device.memory import open_device
from harness.errors import Failure, UsageError
from harness.judge.messages import Audited, End, Error, Finding, Progress, Request
from harness.judge.problem import Problem
from harness.judge.trial import Trial, recipe_for
from harness.judge.verifier import Verifier
from harness.options import Options, Run
from harness.problem import models
from harness.process.channel import Parent

# A launch between two events takes about 5 microseconds, and an H100 moves about 3 TB a second.
LEAST_MS, NOMINAL_BYTES_PER_MS = 0.01, 3e9


def _damaged(output: torch.Tensor) -> torch.Tensor:
    """Takes a third from both ends of the last axis, as dropping one tap in three would."""
    damaged = torch.atleast_1d(output.clone().squeeze())
    if damaged.numel():
        ends = damaged[..., :: max(damaged.shape[-1] - 1, 1)]
        ends.copy_(ends * (2 / 3) if output.is_floating_point() or output.is_complex() else ends == 0)
    return damaged.reshape(output.shape)


def _constant(output: torch.Tensor) -> torch.Tensor:
    typical = output.nanmean() if output.is_floating_point() else output.flatten()[output.numel() // 2 :][:1].sum()
    return torch.full_like(output, typical.item())


class _Audit:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.reference, self.verifier = trial, trial.reference, Verifier(trial)
        movable = [name for name, _, _ in trial.manifest]
        trial.draw_weights(movable)
        self.other_parameters = dict(self.reference.model.named_parameters())
        trial.draw_weights(movable)
        trial.draw()
        self.other_inputs = [trial.inputs.view(slot).clone() for slot in trial.inputs.slots]
        self.other_answer = self.reference.native()
        trial.draw()
        self.expected = self.reference.exact()

    def accepts(self, answer: list[torch.Tensor]) -> bool:
        if [y.shape for y in answer] != [y.shape for y in self.expected]:
            return False
        try:
            self.verifier.verify(answer, self.expected)
        except Failure:
            return False
        return True

    def wrong_answers(self) -> Iterator[Finding]:
        own = self.reference.native()
        if not self.accepts(own):
            yield Finding("fail", "PyTorch's own answer is rejected, so the reference is too sensitive to rounding")
        damages: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
            "an answer of zeros": torch.zeros_like,
            "a constant answer": _constant,
            "an answer with a damaged border": _damaged,
        }
        for name, damage in damages.items():
            if self.accepts([damage(output) for output in own]):
                yield Finding("fail", f"{name} is accepted")
        if self.accepts(self.other_answer):
            yield Finding("fail", "another input's answer is accepted")

    @torch.no_grad()
    def ignored(self) -> Iterator[Finding]:
        inputs = zip(map(self.trial.inputs.view, self.trial.inputs.slots), self.other_inputs, strict=True)
        pairs = {f"input {index}": pair for index, pair in enumerate(inputs)}
        for name, parameter in self.reference.model.named_parameters():
            pairs[f"the parameter {name}"] = parameter, self.other_parameters[name]
        for name, (tensor, other) in pairs.items():
            if tensor.shape != other.shape or not tensor.numel() or 0 in tensor.stride():
                continue
            if torch.equal(tensor, other):
                yield Finding("warning", f"{name} is the same on every draw, so a solution need not read it")
                continue
            kept = tensor.clone()
            tensor.copy_(other)
            answer = self.reference.native()
            tensor.copy_(kept)
            if self.accepts(answer):
                yield Finding(
                    "warning", f"the output ignores {name}: with other values of it, it stays within the tolerance"
                )


def _measured_ms(trial: Trial) -> float:
    clock = GpuClock()

    def once() -> float:
        clock.start(spin=True)
        trial.reference.native()
        clock.stop()
        return clock.finish()

    return min(once() for _ in range(5))


def _estimated_ms(problem: Problem, run: Run, options: Options) -> float | None:
    """Returns the time that the run's bytes take, from shapes alone, or None if the reference needs values."""
    meta = torch.device("meta")
    try:
        with meta, problem.blamed("a call with no values"):
            model = models.build(problem.model, recipe_for(problem, run, options, 0), meta)
            inputs = problem.inputs(run.case)
            tensors = tree_leaves([inputs, model(*inputs), model.state_dict()])
    except UsageError:
        return None
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor)) / NOMINAL_BYTES_PER_MS


def _too_short(milliseconds: float | None, what: str) -> Iterator[Finding]:
    if milliseconds is not None and milliseconds < LEAST_MS:
        yield Finding("warning", f"too short to time: {what} {milliseconds * 1e3:.2g} µs, and a launch about 5 µs")


def _findings(problem: Problem, run: Run, options: Options, device: torch.device) -> Iterator[Finding]:
    try:
        with Trial(problem, run, options, device) as trial:
            audit = _Audit(trial)
            if not any(output.numel() for output in audit.expected):
                yield Finding("skipped", "its output is empty")
                return
            yield from audit.wrong_answers()
            yield from audit.ignored()
            if device.type == "cuda" and run.case in problem.cases:
                yield from _too_short(_measured_ms(trial), "PyTorch takes")
    except (torch.OutOfMemoryError, MemoryError):
        yield Finding("skipped", "it is too large for this machine's memory")


def main(parent: Parent) -> None:
    request: Request = parent.receive()
    job, options = request.job, request.options
    try:
        problem, device = Problem(job.name, job.reference, options), open_device()
        runs = problem.plan(options, device.type == "cuda")
        for index, run in enumerate(runs):
            parent.send(Progress(index, len(runs), f"{job.name}: {run.case}"))
            findings = list(_findings(problem, run, options, device))
            parent.send(Audited(run.case, run.dtype, findings, ran=all(each.level != "skipped" for each in findings)))
        for run in problem.plan(options, on_gpu=True) if device.type != "cuda" else []:
            estimate = _estimated_ms(problem, run, options) if run.case in problem.cases else None
            if findings := list(_too_short(estimate, "on an H100 its bytes would take")):
                parent.send(Audited(run.case, run.dtype, findings, ran=False))
    except UsageError as error:
        parent.send(Error(str(error)))
    parent.send(End())
