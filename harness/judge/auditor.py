"""Tries wrong answers on a problem, with the judge's own tolerances, and looks for what its output ignores."""

from collections.abc import Callable, Iterator

import torch

from harness.device.clock import GpuClock
from harness.device.memory import open_device
from harness.errors import Failure, UsageError
from harness.judge.messages import Audited, End, Error, Finding, Progress, Request
from harness.judge.oracle import compare
from harness.judge.oracle.verifier import Inconclusive, Verifier
from harness.judge.problem import Problem
from harness.judge.size import size_of
from harness.judge.trial import Trial
from harness.options import Options, Run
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
        self.trial, self.reference, self.verifier = trial, trial.reference, Verifier(trial, trusts_pytorch=False)
        movable = list(trial.weight_slots)
        trial.draw_weights(trial.next_seed(), movable)
        self.other_parameters = dict(self.reference.model.named_parameters())
        trial.draw_weights(trial.next_seed(), movable)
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
        except (Failure, Inconclusive):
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
    def half_read(self) -> Iterator[Finding]:
        """Replaces the second half of the largest inputs by their first, along each axis in turn."""
        tensors = [each for each in map(self.trial.inputs.view, self.trial.inputs.slots) if 0 not in each.stride()]
        shape = max((each.shape for each in tensors), key=torch.Size.numel, default=torch.Size())
        for axis, size in enumerate(shape):
            for tensor in (each for each in tensors if each.shape == shape):
                tensor.narrow(axis, size - size // 2, size // 2).copy_(tensor.narrow(axis, 0, size // 2).clone())
            answer = self.reference.native() if self.trial.inputs.changed() else None
            self.trial.redraw()
            if answer and self.accepts(answer):
                yield Finding("warning", f"an answer from half of the input, along axis {axis}, is accepted")
                return

    def underflows(self) -> Iterator[Finding]:
        """A zero counts only beside values that are too small for their type, since an activation makes zeros too."""
        for label, output, dtype in zip(self.trial.labels, self.expected, self.trial.dtypes, strict=True):
            if dtype.is_floating_point:
                tiny = compare.plain(output).abs() < torch.finfo(dtype).tiny
                share = tiny.count_nonzero().item() / max(output.numel(), 1)
                if share > 0.5 and (tiny & (compare.plain(output) != 0)).any():
                    yield Finding("warning", f"{share:.0%} of {label} underflows, so a solution need not compute it")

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


def _too_short(milliseconds: float | None, what: str) -> Iterator[Finding]:
    if milliseconds is not None and milliseconds < LEAST_MS:
        yield Finding("warning", f"too short to time: {what} {milliseconds * 1e3:.2g} µs, and a launch about 5 µs")


def _findings(problem: Problem, run: Run, options: Options, device: torch.device) -> Iterator[Finding]:
    if device.type == "cpu" and size_of(problem, run, options).stalls_a_cpu:
        yield Finding("skipped", "it is too large for a CPU: audit it on a GPU, or add small CHECK_CASES")
        return
    try:
        with Trial(problem, run, options, device) as trial:
            audit = _Audit(trial)
            if not any(output.numel() for output in audit.expected):
                yield Finding("skipped", "its output is empty")
                return
            yield from audit.wrong_answers()
            yield from audit.ignored()
            yield from audit.half_read()
            yield from audit.underflows()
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
            nbytes = size_of(problem, run, options, least=0).nbytes if run.case in problem.cases else None
            estimate = None if nbytes is None else nbytes / NOMINAL_BYTES_PER_MS
            if findings := list(_too_short(estimate, "on an H100 its bytes would take")):
                parent.send(Audited(run.case, run.dtype, findings, ran=False))
    except UsageError as error:
        parent.send(Error(str(error)))
    parent.send(End())
