"""Calls a solution on a trial's inputs, and says whether what came back is right."""

from collections.abc import Callable
from typing import Any

import torch

from harness.device.memory import end_turn
from harness.device.shared import Slot
from harness.errors import Failure
from harness.judge import weights
from harness.judge.runner_client import RunnerClient, bad_reply
from harness.judge.trial import Trial
from harness.judge.verifier import Verifier
from harness.runner.replies import Called
from harness.runner.requests import Backward, Construct, Forward


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name.removeprefix("torch."), None), torch.dtype):
        raise bad_reply()
    return dtype


def construct_model(trial: Trial, runner: RunnerClient) -> weights.Sharing:
    """Gives the runner a new model with the trial's weights."""
    guess = runner.names or {name: name for name, _, _ in trial.manifest}
    known = {name for name, _, _ in trial.manifest}
    preload = trial.weights_for({ours: theirs for ours, theirs in guess.items() if ours in known})
    try:
        manifest = runner.ask(Construct(trial.recipe, preload)).manifest
    except Failure as failure:
        if failure.reason != "exception":
            raise
        raise failure.during("in ModelNew's constructor", "constructor_error") from None
    sharing = weights.match(trial.manifest, manifest)
    runner.names = sharing.names
    end_turn(trial.device)
    runner.ask(trial.weights_for(sharing.names))
    return sharing


def run(
    trial: Trial, runner: RunnerClient, names: dict[str, str], before: Callable[[], None] | None = None, **flags: Any
) -> Called:
    """Makes one call on the current inputs. `before` runs just ahead of the pass that is timed."""
    call = trial.call_for(names, **flags)
    end_turn(trial.device)
    if call.gradients:
        runner.ask(Forward(call))
    if before:
        before()
    return runner.ask(Backward(call) if call.gradients else call)


class CheckedSolution:
    def __init__(self, trial: Trial, runner: RunnerClient) -> None:
        self.trial, self.reference, self.runner = trial, trial.reference, runner
        self.calls = 0
        self.extra_bytes: int | None = None
        self.verifier = Verifier(trial)
        self.rebuild()
        gradients = self.reference.gradients
        if gradients and self.sharing.method == "seed":
            trial.keep_gradients(gradients.inputs, [])

    def rebuild(self) -> None:
        self.sharing = construct_model(self.trial, self.runner)

    def reload(self) -> None:
        end_turn(self.trial.device)
        self.runner.ask(self.trial.weights_for(self.sharing.names))

    def call(self, before: Callable[[], None] | None = None, **flags: Any) -> Called:
        """Calls the solution, and checks that it left its inputs and weights alone."""
        reply = run(self.trial, self.runner, self.sharing.names, before, **flags)
        self.calls += 1
        if self.reference.mutates_inputs:
            self.trial.redraw()
        elif self.trial.inputs.changed():
            raise Failure("incorrect", "changed_input", "it changed its input, or wrote beside it")
        if reply.changed_weights:
            raise Failure("incorrect", "changed_weights", f"it changed its weights: {', '.join(reply.changed_weights)}")
        if reply.extra_bytes is not None and self.calls > 1:  # A first call may build, tune and make handles.
            self.extra_bytes = max(self.extra_bytes or 0, reply.extra_bytes)
        return reply

    def _tensors(self, result: Called, expected: list[torch.Tensor]) -> list[torch.Tensor]:
        if len(result.outputs) != len(expected):
            message = f"it returned {len(result.outputs)} outputs, and the reference {len(expected)}"
            raise Failure("incorrect", "wrong_output_count", message)
        slots = []
        for label, slot, wanted, dtype in zip(
            self.trial.labels, result.outputs, expected, self.trial.dtypes, strict=False
        ):
            if slot is None:
                raise Failure("incorrect", "missing_gradient", f"{label} is missing: autograd does not reach it")
            if slot.shape != wanted.shape:
                raise Failure(
                    "incorrect", "wrong_shape", f"{label} has shape {list(slot.shape)}, not {list(wanted.shape)}"
                )
            if _dtype(slot.dtype) != dtype:
                raise Failure("incorrect", "wrong_dtype", f"{label} has dtype {slot.dtype}, not {dtype}")
            slots.append(Slot(slot.offset, slot.shape, slot.stride, dtype))
        assert self.trial.outputs
        try:
            return [self.trial.outputs.view(slot) for slot in slots]
        except ValueError:
            raise bad_reply() from None

    def verify(self, result: Called, expected: list[torch.Tensor] | None = None) -> None:
        """Compares a call's outputs with the oracle's, and raises Failure if they are wrong."""
        expected = expected or self.reference.exact()
        self.verifier.verify(self._tensors(result, expected), expected)

    def verify_quickly(self, result: Called) -> None:
        """Verifies a call's outputs, and runs the oracle only if they do not agree with PyTorch's own."""
        native = self.reference.native()
        pairs = enumerate(zip(self._tensors(result, native), native, strict=True))
        if not all(self.verifier.within_least(index, actual, wanted) for index, (actual, wanted) in pairs):
            del native, pairs
            self.verify(result)
