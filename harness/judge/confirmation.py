"""Confirms a time, which a solution's own process has reported, by a clock that no solution can reach.

That clock sees a whole request. A baseline's runner, which is trusted, shows how much of one is not the call.
A busy host only adds time, so one checked call that is quick enough settles it.
"""

import random
import time
from dataclasses import dataclass, replace
from statistics import median

import torch

from harness.device.memory import end_turn
from harness.device.shared import Slot
from harness.errors import Failure
from harness.judge import checks, statistics, timing
from harness.judge.checked_solution import CheckedSolution
from harness.judge.hosted_model import HostedModel
from harness.judge.runner_client import RunnerClient
from harness.options import BASELINES
from harness.record import Samples
from harness.runner.replies import Called
from harness.runner.requests import Hold

LEAST_ROUNDS, MOST_ROUNDS = 3, 40
TIME_SLACK, OVERHEAD_SLACK = 1.15, 1.5
# A GPU's time leaves out the host's, which only the runner can measure. It is believed this far past the baseline's.
MOST_HOST_MS = 2.0
SAMPLED_WORDS = 1 << 18  # All of the smallest buffer, in which an answer may be one number.


@dataclass(frozen=True)
class Round:
    seen_ms: float  # The solution's request, by the judge's clock.
    host_ms: float  # Within it, as the solution's runner reports.
    overhead_ms: float  # The baseline's request, less its call.
    baseline_ms: float
    baseline_host_ms: float


def control_of(samples: Samples, device: torch.device) -> str | None:
    """Names the baseline to confirm a time against, or none if the time beats no baseline."""
    percentile = timing.PERCENTILE[device.type]
    claimed = statistics.estimate(samples.solution, percentile)
    if all(statistics.estimate(times, percentile) <= claimed for times in samples.baselines.values()):
        return None
    return min(samples.baselines, key=BASELINES.index)  # The first is the quickest to start.


def _witnessed(model: HostedModel, compiled: bool = False) -> tuple[Called, float]:
    """Makes a call on a new draw, and returns its milliseconds too. They end once its answer has been sampled."""
    trial, began = model.trial, list[float]()
    assert trial.outputs
    words = trial.outputs.span(Slot(0, (trial.outputs.handle.nbytes // 8,), (1,), torch.int64))
    step = len(words) // SAMPLED_WORDS | 1
    watched = words[random.SystemRandom().randrange(step) :: step]
    ended = list[tuple[torch.Tensor, float]]()

    def stop() -> None:
        sample = watched.clone()
        end_turn(trial.device, keep=True)
        ended.append((sample, time.perf_counter()))

    model.runner.ask(Hold(trial.number))  # Before the draw, since a solution could work in any of its turns.
    trial.draw()
    call = model.call if isinstance(model, CheckedSolution) else model.run
    reply = call(lambda: began.append(time.perf_counter()), after=stop, brief=True, compiled=compiled)
    model.runner.ask(Hold(None))
    if isinstance(model, CheckedSolution):
        checks.confirm(model, reply)
        if not torch.equal(watched, ended[0][0]):
            raise Failure("runtime_error", "bad_reply", "it replied to the harness before its answer was complete")
    return reply, (ended[0][1] - began[0]) * 1e3


def unexplained(rounds: list[Round], claimed_ms: float, baseline_ms: float, on_gpu: bool) -> list[float] | None:
    """Returns each call's time by the judge's clock, or None if one of them bears the claim out.

    `baseline_ms` is what the baseline took while the claim was measured.
    """
    # What a busy host adds to the baseline's requests must not excuse the solution's quickest.
    overhead = sorted(each.overhead_ms for each in rounds)[len(rounds) // 4]
    slowdown, host = 1.0, 0.0
    if on_gpu:
        believed = median(each.baseline_host_ms for each in rounds) + MOST_HOST_MS
        host = min(max(median(each.host_ms for each in rounds), 0), believed)
    else:  # Other programs slow the call itself.
        slowdown = max(median(each.baseline_ms for each in rounds) / baseline_ms, 1)
    if min(each.seen_ms for each in rounds) <= TIME_SLACK * slowdown * claimed_ms + host + OVERHEAD_SLACK * overhead:
        return None
    return [(each.seen_ms - overhead) / slowdown for each in rounds]


def confirmed(
    samples: Samples, solution: CheckedSolution, name: str, runner: RunnerClient, notes: list[str]
) -> Samples:
    """Returns the samples, with the judge's times in place of a claim that it cannot confirm.

    `runner` hosts the baseline of this `name`. If that fails, nothing can be confirmed, and no baseline is returned.
    """
    kind, rounds, control = solution.trial.device.type, list[Round](), None
    claimed, usual = (
        statistics.estimate(times, timing.PERCENTILE[kind]) for times in (samples.solution, samples.baselines[name])
    )
    for _ in range(MOST_ROUNDS):
        try:
            if control is None:  # Its first call may tune or compile.
                runner.reset_limits()
                _witnessed(control := HostedModel(solution.trial, runner), name == "compile")
            theirs, their_ms = _witnessed(control, name == "compile")
        except Failure as failure:
            notes.append(f"there is no speed-up, since the {name} baseline failed: {timing.first_line(failure)}")
            return replace(samples, baselines={}, confirmed=False)
        ours, our_ms = _witnessed(solution)
        rounds.append(Round(our_ms, ours.host_ms, their_ms - theirs.time_ms, theirs.time_ms, theirs.host_ms))
        seen = unexplained(rounds, claimed, usual, kind == "cuda")
        if seen is None and len(rounds) >= LEAST_ROUNDS:
            return replace(samples, confirmed=True)
    assert seen
    notes.append(f"its process reported {claimed:.4g} ms, which the judge's clock did not confirm, so that one counts")
    return replace(samples, solution=seen, confirmed=False)
