"""Says whether an answer to the trial's current draw is close enough to the oracle's."""

import math

import torch

from harness.errors import Failure
from harness.judge import compare, tolerance
from harness.judge.trial import Trial

# A stressed draw counts only if PyTorch's own error leaves this much room under the greatest tolerance.
STRESS_MARGIN = 2


class Inconclusive(Failure):
    """A mismatch on a draw on which PyTorch itself is not reliable."""


class Verifier:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.reference = trial, trial.reference
        self.tolerances: tuple[float, float] | None = None  # Of the first output of the first answer.
        self._scales: dict[int, float] = {}

    def verify(self, answer: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
        """PyTorch's own answer is computed only if the least tolerance is not enough."""
        first = self.tolerances is None
        for index, (actual, wanted) in enumerate(zip(answer, expected, strict=True)):
            if not self.within_least(index, actual, wanted):
                self._weigh(index, actual, wanted, note=first and index == 0)

    def _tolerances(self, index: int, scale: float, own_error: float) -> tuple[float, float]:
        """(atol, rtol) for one output."""
        options, dtype = self.trial.options, self.trial.dtypes[index]
        precision = self._precision(index)
        rtol = precision.rtol if options.rtol is None else options.rtol
        if options.atol is not None:
            # A given atol is meant for the problem's own inputs, and grows with the output under stress.
            usual = self._scales.setdefault(index, scale)
            return options.atol * (max(scale / usual, 1.0) if usual and self.trial.stressed else 1.0), rtol
        return tolerance.derive_atol(precision, scale, own_error, dtype), rtol

    def _precision(self, index: int) -> tolerance.Precision:
        return tolerance.precision_of(self.trial.dtypes[index], self.reference.dtype, self.reference.tf32)

    def within_least(self, index: int, actual: torch.Tensor, expected: torch.Tensor) -> bool:
        if not compare.is_inexact(actual):
            return compare.needed_atol(actual, expected, 0) == 0
        atol, rtol = self._tolerances(index, compare.scale(expected), 0.0)
        self.tolerances = self.tolerances or (atol, rtol)
        return compare.needed_atol(actual, expected, rtol) <= atol

    def _weigh(self, index: int, actual: torch.Tensor, expected: torch.Tensor, note: bool) -> None:
        own = self.reference.native(round_to_tf32=True)[index]
        if not compare.is_inexact(actual):
            # Rounding may flip a close comparison, so PyTorch's own choice counts as right too.
            expected = torch.where(actual == own, own, expected)
            atol, rtol, reliable = 0.0, 0.0, True
        else:
            scale, precision = compare.scale(expected), self._precision(index)
            own_error = compare.needed_atol(own, expected, precision.rtol)
            # An oracle of the run's own precision cannot measure PyTorch's error, and has as much itself.
            blind = self.reference.oracle == "native" or self.reference.dtype == torch.float64
            # The error that rtol hides counts too: a serial sum multiplies all of it.
            whole_error = compare.needed_atol(own, expected, precision.rtol / precision.headroom)
            atol, rtol = self._tolerances(index, scale, math.inf if blind else whole_error)
            reliable = STRESS_MARGIN * own_error <= tolerance.derive_atol(precision, scale, math.inf, actual.dtype)
            if note:
                self.tolerances = atol, rtol
        del own
        if compare.needed_atol(actual, expected, rtol) <= atol:
            return
        text, not_finite = compare.describe(actual, expected, atol, rtol)
        text += "" if reliable else "; PyTorch's own answer is near or over the greatest tolerance too"
        kind = Failure if reliable else Inconclusive
        raise kind("incorrect", "not_finite" if not_finite else "mismatch", f"in {self.trial.labels[index]}, {text}")
