"""Times a solution and its baselines in turns, on fresh inputs, and checks every timed answer."""

import random
import time
from collections.abc import Sequence

import torch

from harness.errors import Failure
from harness.judge import checks, statistics
from harness.judge.baselines import Baselines
from harness.judge.checked_solution import CheckedSolution
from harness.judge.hosted_model import HostedModel
from harness.judge.runner_client import RunnerClient
from harness.record import Record, Samples

LEAST_ROUNDS, ENOUGH_ROUNDS, MOST_ROUNDS = 10, 100, 1000
SECONDS = {"cuda": 2.0, "cpu": 6.0}
TIGHT = 0.015  # The width of an interval, as a share of its value, at which more rounds add little.
# Two processes that run the same code differ by up to this much, so a smaller gain is no win.
WIN_MARGIN = {"cuda": 1.02, "cpu": 1.10}
# A CPU is shared with other programs, which only ever add time.
PERCENTILE = {"cuda": 50, "cpu": 10}
HOST_EVERY = 4
LEAST_MS = 1e-6


class CacheFlush:
    """Empties the L2 from the judge's process, where no solution can interfere. All processes share that cache."""

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._ballast = (
            torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size, device=device) if on_gpu else None
        )

    def __call__(self) -> None:
        # Reading leaves clean lines. Writing would make the timed kernel pay for their write-back.
        if self._ballast is not None:
            self._ballast.sum().item()


def first_line(failure: Failure) -> str:
    return failure.message.splitlines()[0][:200]


def measure(
    solution: CheckedSolution, baselines: Baselines, names: Sequence[str], notes: list[str], compiles: bool
) -> Samples:
    """Times the solution against the baselines of these `names`. One that fails is left out, and named in `notes`.

    `compiles` is false where torch.compile is known to take too long.
    """
    trial, flush = solution.trial, CacheFlush(solution.trial.device)
    samples = Samples(baselines={name: [] for name in names if compiles or name != "compile"})
    limit = trial.options.compile_timeout
    too_slow = f"torch.compile took more than {limit:g} s (--compile-timeout), so it is not among the baselines"
    notes += [too_slow] * (len(samples.baselines) < len(names))
    models: dict[RunnerClient, HostedModel] = {}

    def baseline_ms(name: str, first: bool = False) -> float:
        runner, compiled = baselines[name], name == "compile"
        try:
            if first:
                runner.reset_limits(limit if compiled else None)
            if runner not in models:
                models[runner] = HostedModel(trial, runner)
            time_ms = models[runner].run(flush, outputs=None, spin=True, compiled=compiled).time_ms
        except Failure as failure:
            late = first and compiled and failure.reason == "timeout"
            notes.append(too_slow if late else f"the {name} baseline failed: {first_line(failure)}")
            # After a plain exception, the process can still serve the baseline that shares it.
            if failure.reason != "exception" or runner not in models:
                baselines.discard(name)
            del samples.baselines[name]
            time_ms = 0.0
        if first:
            runner.reset_limits()
        return max(time_ms, LEAST_MS)

    trial.draw()
    # torch.compile comes first, because its process may have to be replaced.
    for name in sorted(samples.baselines, key=lambda name: name != "compile"):
        baseline_ms(name, first=True)
        if name in samples.baselines:
            baseline_ms(name)

    order = random.Random(trial.options.seed)
    began, kind = time.monotonic(), trial.device.type
    spare_rounds = LEAST_ROUNDS  # A solution that goes on building does so as a part of its call.
    seconds = trial.options.timing_seconds or SECONDS[kind]
    while not _enough(samples, (time.monotonic() - began) / seconds, PERCENTILE[kind]):
        # Behind the spin, a call that synchronises would count the spin as its own host time.
        if trial.device.type == "cuda" and len(samples.solution) >= HOST_EVERY * len(samples.host):
            trial.draw()
            samples.host.append(checks.confirm(solution, solution.call()).host_ms)
        trial.draw()
        times, result = {}, None
        for name in order.sample(["", *samples.baselines], 1 + len(samples.baselines)):
            if name:
                times[name] = baseline_ms(name)
            else:
                result = solution.call(flush, spin=True)
        assert result
        checks.confirm(solution, result)
        if solution.runner.built and spare_rounds:
            spare_rounds -= 1
        else:
            samples.solution.append(max(result.time_ms, LEAST_MS))
            for name, taken in samples.baselines.items():
                taken.append(times[name])
    return samples


def _enough(samples: Samples, spent: float, percentile: int) -> bool:
    """Says whether to stop, with the share `spent` of the time gone. Rounds are checks too, so some always run."""
    count = len(samples.solution)
    if count < LEAST_ROUNDS:
        return False
    if spent >= 1 or count >= MOST_ROUNDS:
        return True
    if (spent < 0.5 and count < ENOUGH_ROUNDS) or count % (5 if count < ENOUGH_ROUNDS else 50):
        return False
    low, high = statistics.interval(samples.solution, percentile, next(iter(samples.baselines.values()), None))
    return high - low <= TIGHT * low


def enter(samples: Samples, device: torch.device, record: Record) -> None:
    percentile = PERCENTILE[device.type]
    record.time_ms, record.samples = statistics.estimate(samples.solution, percentile), len(samples.solution)
    record.time_ci_ms = statistics.interval(samples.solution, percentile)
    record.host_ms = statistics.estimate(samples.host or samples.solution, percentile)
    typical = record.baselines_ms = {
        name: statistics.estimate(times, percentile) for name, times in samples.baselines.items()
    }
    record.time_confirmed, paired = samples.confirmed, samples.paired and samples.confirmed is not False
    intervals = {
        name: statistics.interval(times, percentile, samples.solution, paired)
        for name, times in samples.baselines.items()
    }
    if "eager" in typical:
        record.eager_ms, record.speedup_ci = typical["eager"], intervals["eager"]
        record.speedup = record.eager_ms / record.time_ms
    if tuned := min(typical.keys() - {"eager"}, key=typical.__getitem__, default=None):
        record.tuned_ms, record.speedup_tuned_ci = typical[tuned], intervals[tuned]
        record.speedup_tuned = record.tuned_ms / record.time_ms
    if not samples.paired:
        record.flags.append("shared_baselines")
    if intervals:
        record.win = all(low > WIN_MARGIN[device.type] for low, _ in intervals.values())
