"""Times several ways to do one piece of work against each other, and keeps the times."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from harness.build import dry_run
from harness.build.cache import digest
from harness.build.journal import JOURNAL
from solutions.runtime import clock, store, torch_private
from solutions.runtime.clock import Cost
from solutions.runtime.kernel import Kernel, build_all, hides_progress, is_observed, kernels_of

DEVICES = ("cuda",)
PYTORCH = "PyTorch"  # The name of the entrant that runs none of our kernels.
MARGIN = 1.02  # A later entrant must be this much quicker, so that noise seldom changes the winner.


class Trial(NamedTuple):
    """One call to time. Trials with one `key` are timed once."""

    key: str
    prepare: Callable[[], Callable[[], object]]  # It makes the call's tensors, which live as long as the call does.
    builds: bool = False  # Whether it launches kernels of ours.
    must_repeat: bool = False  # Whether it counts as endless if two calls give different bits.


class Contest(NamedTuple):
    device: torch.device
    entrants: Mapping[str, tuple[Trial, ...]]  # Each takes as long as its trials together. The favourite comes first.

    @property
    def name(self) -> str:
        """It is the same on any machine that plans for the same GPU."""
        return digest([(name, [trial.key for trial in trials]) for name, trials in self.entrants.items()])[:12]

    @property
    def _key(self) -> str:
        return f"times of {self.name} on {_setting(self.device)} {torch.backends.cudnn.benchmark}"

    def times(self) -> dict[str, Cost] | None:
        """Returns None if it has not been held. An entrant that ran out of memory is left out."""
        found = store.read(self._key) if counts_times(self.device) else None
        return None if found is None else {name: Cost(*each) for name, each in found.items()}

    def winner(self) -> str | None:
        """Names the entrant that takes the GPU least time. A dry run has the winners of the run that it stands for."""
        if dry_run.current:
            return dry_run.current.winners.get(self.name)
        if not (times := self.times()):
            return None
        least = min(cost.device for cost in times.values())
        JOURNAL.winners[self.name] = next(name for name in times if times[name].device <= MARGIN * least)
        return JOURNAL.winners[self.name]


@functools.cache
def _setting(device: torch.device) -> tuple[Any, ...]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return name, torch.__version__, torch.backends.cudnn.version()


def counts_times(device: torch.device) -> bool:
    """In deterministic mode the estimates alone decide, since they are the same in every run."""
    repeats = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
    return device.type in DEVICES and not repeats


def can_time(device: torch.device) -> bool:
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return counts_times(device) and not (capturing or dry_run.current or is_observed())


def _cost(trial: Trial, device: torch.device) -> Cost:
    found = clock.cost(call := trial.prepare(), device)
    pairs = zip(*(torch_private.leaves(call()) for _ in range(2 * trial.must_repeat)), strict=True)
    repeats = all(a is None or torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs)
    return found if repeats else found._replace(device=math.inf)


def waive(contests: Iterable[Contest]) -> None:
    """Leaves them to the estimates for good, so that a later process chooses as this one has."""
    for each in contests:
        store.keep(each._key, {})


def hold(contests: Iterable[Contest], progress: bool = True) -> None:
    """Builds all their kernels side by side, and then times each trial alone. cuDNN tunes itself on an idle host."""
    pending = [each for each in contests if each.times() is None]
    trials = {(t.key, each.device): t for each in pending for own in each.entrants.values() for t in own}
    costs: dict[tuple[str, torch.device], Cost] = {}

    def kernels() -> Iterator[Kernel]:
        for trial in (each for each in trials.values() if each.builds):
            with contextlib.suppress(torch.OutOfMemoryError):
                yield from kernels_of(trial.prepare())

    with torch.no_grad(), torch_private.without_autocast():
        build_all(kernels(), progress)
        for (key, device), trial in tqdm(trials.items(), "timing", disable=hides_progress(progress and trials)):
            with contextlib.suppress(torch.OutOfMemoryError):
                costs[key, device] = _cost(trial, device)
    for each in pending:
        found = {name: [costs.get((t.key, each.device)) for t in own] for name, own in each.entrants.items()}
        totals = {name: [*map(sum, zip(*own, strict=True))] for name, own in found.items() if all(own)}  # type: ignore[arg-type]
        # Memory may be free another time.
        (store.keep if len(totals) == len(found) else store.hold)(each._key, totals)
