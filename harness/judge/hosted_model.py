"""Builds a model in a runner, gives it the trial's weights, and calls it on the trial's inputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from harness.device.memory import end_turn
from harness.errors import Failure
from harness.judge.runner_client import RunnerClient
from harness.judge.trial import Trial
from harness.judge.weights.links import Link
from harness.judge.weights.sharing import Pairing, Sharing
from harness.runner.replies import Called, Constructed
from harness.runner.requests import Backward, Call, Construct, Forward, Given, Gradients, Weight, Weights


class HostedModel:
    """Stands for a solution's or a baseline's model."""

    def __init__(self, trial: Trial, runner: RunnerClient) -> None:
        self.trial, self.runner = trial, runner
        self.sharing = Sharing("none")
        self.pairing = Pairing(trial.manifest, self._construct(describe=True).manifest, trial.traits.updated)
        self.sharing = self.pairing.first
        if any(not link.is_equal for link in self.sharing.given) and not runner.baseline:
            self._construct()
        self.reload()

    def _weight(self, link: Link) -> Weight:
        return Weight(self.trial.weight_slots[link.name], link.transposed)

    def _construct(self, describe: bool = False) -> Constructed:
        trial = self.trial
        assert trial.inputs.buffer
        given = {
            link.theirs.serial or 0: Given(self._weight(link), link.theirs.constant if link.is_equal else None)
            for link in self.sharing.given
        }
        inputs = trial.inputs.buffer.handle, trial.inputs.arguments
        end_turn(trial.device)
        try:
            return self.runner.ask(
                Construct(trial.number, trial.recipe, trial.weights.handle, given, *inputs, describe)
            )
        except Failure as failure:
            if failure.reason != "exception":
                raise
            raise failure.during("in ModelNew's constructor", "constructor_error") from None

    def rebuild(self) -> None:
        self._construct()
        self.reload()

    def reload(self) -> None:
        weights = {link.theirs.name or "": self._weight(link) for link in self.sharing.loaded}
        end_turn(self.trial.device)
        self.runner.ask(Weights(self.trial.number, self.trial.weights.handle, weights))

    def run(
        self, before: Callable[[], None] | None = None, after: Callable[[], None] | None = None, **flags: Any
    ) -> Called:
        """Makes one call on the current inputs. `before` and `after` run just around the pass that is timed."""
        trial, wanted = self.trial, self.trial.reference.gradients
        assert trial.inputs.buffer and trial.outputs
        names = {link.name: link.theirs.name or "" for link in self.sharing.loaded}
        call = Call(
            trial.number,
            trial.inputs.buffer.handle,
            trial.inputs.arguments,
            trial.outputs.handle,
            trial.reference.tf32,
            trial.inputs.written,
            [names[name] for name in trial.traits.updated],
            wanted and Gradients(wanted.inputs, [names[name] for name in wanted.parameters], trial.inputs.cotangents),
        )
        call = replace(call, **flags)
        end_turn(trial.device)
        try:
            if call.gradients:
                self.runner.ask(Forward(call))
            if before:
                before()
            reply = self.runner.ask(Backward(call) if call.gradients else call)
            if after:
                after()
            return reply
        finally:
            trial.inputs.restore()
