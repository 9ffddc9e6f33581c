"""Says whether an answer to the trial's current draw is close enough to the oracle's."""

import contextlib
import math

import torch

from harness.errors import Failure, UsageError
from harness.judge.oracle import compare, excuses, steps, tolerance
from harness.judge.oracle.dispute import Dispute
from harness.judge.trial import Trial

# A draw is reliable only if PyTorch's own error leaves this much room under the greatest tolerance.
MARGIN = 2
# If steps account for more than this share of an output's norm, they could hide a wrong kernel.
MOST_STEPPED_SHARE = 0.25
MOST_MISSED_TIES = 0.05  # Among many tied values, the probes may never pick the one that a solution has picked.


class Inconclusive(Exception):
    """The reference is not reliable on this draw, so the draw says nothing about the solution."""


class Verifier:
    """Unless it `trusts_pytorch`, an element that equals PyTorch's own is not right for that reason."""

    def __init__(self, trial: Trial, trusts_pytorch: bool = True) -> None:
        self.trial, self.reference, self._trusts_pytorch = trial, trial.reference, trusts_pytorch
        self.tolerances: tuple[float, float] | None = None  # Of the first output of the first answer.
        self.excused = 0  # Elements that were outside the tolerance, in the answers that passed.
        self.ties_decide = False  # Whether they have decided most of an output.
        self._scales: dict[int, float] = {}

    def verify(self, answer: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
        """Raises Failure or Inconclusive. It computes PyTorch's answer only if the least tolerance is not enough."""
        first, pairs = self.tolerances is None, dict(enumerate(zip(answer, expected, strict=True)))
        if not (doubtful := [index for index, pair in pairs.items() if not self.within_least(index, *pair)]):
            return
        own = self.reference.native(round_to_tf32=True, mode=(sampler := steps.Sampler()))
        disputes = [self._dispute(index, *pairs[index], own[index], note=first and index == 0) for index in doubtful]
        disputes = [each for each in disputes if each.count]
        if self._trusts_pytorch and not self.trial.stressed:
            self._excuse_near_pytorch(disputes, own)
        del own
        if pending := [each for each in disputes if each.remaining]:
            excuses.for_steps(self.reference, pending, sampler)
        has_ties = not self.reference.gradients and any(step.is_one_of(steps.ORDERS) for step, _ in sampler.samples)
        doubts = [doubt for each in disputes if (doubt := self._conclude(each, has_ties))]
        if doubts:
            raise Inconclusive(doubts[0])
        self.excused += sum(each.count for each in disputes)

    def _excuse_near_pytorch(self, disputes: list[Dispute], rounded: list[torch.Tensor] | None = None) -> None:
        """Excuses what equals PyTorch's usual answer, or the one that it gives with operands `rounded` to TF32."""
        answers = [rounded] if rounded else []
        if disputes and (self.reference.tf32 or not rounded):
            answers.append(self.reference.native())
        for dispute in disputes:
            for answer in (each[dispute.index] for each in answers if each[dispute.index].shape == dispute.shape):
                dispute.excuse_near(answer)

    def within_least(self, index: int, actual: torch.Tensor, expected: torch.Tensor) -> bool:
        if not compare.is_inexact(actual):
            return compare.needed_atol(actual, expected, 0) == 0
        atol, rtol = self._tolerances(index, compare.scale(expected), 0.0)
        self.tolerances = self.tolerances or (atol, rtol)
        return compare.needed_atol(actual, expected, rtol) <= atol

    def _tolerances(self, index: int, scale: float, own_error: float) -> tuple[float, float]:
        """Returns the atol and the rtol of one output."""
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

    def _dispute(
        self, index: int, actual: torch.Tensor, expected: torch.Tensor, own: torch.Tensor, note: bool
    ) -> Dispute:
        own = own if own.shape == expected.shape else expected
        if not compare.is_inexact(actual):
            return Dispute(index, actual, expected, own, 0.0, 0.0)
        # The error that rtol hides counts too: a serial sum multiplies all of it.
        precision = self._precision(index)
        whole_error = compare.needed_atol(own, expected, precision.rtol / precision.headroom)
        tolerances = self._tolerances(
            index, compare.scale(expected), math.inf if self.reference.is_blind else whole_error
        )
        self.tolerances = tolerances if note else self.tolerances
        return Dispute(index, actual, expected, own, *tolerances)

    def _conclude(self, dispute: Dispute, has_ties: bool) -> str:
        """Raises Failure if the output is wrong. Returns why the draw says nothing of it, or "" if it is right."""
        label, unreliable = self.trial.labels[dispute.index], False
        if dispute.remaining:
            unreliable = self._weigh_noise(dispute)
        # Where ties decide most elements, many answers that no order gives lie among those that one does.
        is_open = has_ties and dispute.stepped > 0 and dispute.count > dispute.shape.numel() / 2
        if dispute.remaining <= is_open * MOST_MISSED_TIES * dispute.count:
            self.ties_decide |= is_open
            most = MOST_STEPPED_SHARE * compare.norm(dispute.expected) if dispute.stepped and not is_open else 0
            return f"too much of {label} depends on steps or ties within rounding error" * (dispute.stepped > most**2)
        text, not_finite = compare.describe(dispute.actual, dispute.expected, dispute.atol, dispute.rtol, dispute.off)
        if self.trial.stressed and not unreliable:
            self._excuse_near_pytorch([dispute])
        if unreliable or not dispute.remaining:
            return f"PyTorch's own answer is near or over the greatest tolerance; in {label}, {text}"
        raise Failure("incorrect", "not_finite" if not_finite else "mismatch", f"in {label}, {text}")

    def _weigh_noise(self, dispute: Dispute) -> bool:
        """Excuses what is rounding in PyTorch's answer too. Returns whether the rest may be rounding as well."""
        precision, limit, headroom = self._precision(dispute.index), 0.0, 1.0
        greatest = compare.needed_atol(dispute.own, dispute.expected, dispute.rtol)
        if dispute.expected.is_floating_point():
            scale = compare.scale(dispute.expected)
            limit = tolerance.derive_atol(precision, scale, math.inf, self.trial.dtypes[dispute.index]) / MARGIN
            headroom = min(precision.headroom, excuses.NOISE_HEADROOM)
            with contextlib.suppress(UsageError):
                for greatest, usual in excuses.own_errors(self.reference, dispute):
                    if greatest > limit and self.trial.options.atol is None:
                        # A milder stress is a better check than a wider tolerance.
                        counts = usual > limit and not self.trial.stressed
                        atol = excuses.noise_atol(greatest, usual * counts, scale, self.reference.dtype)
                        dispute.excuse_near(dispute.expected, max(atol, dispute.atol))
                    if not dispute.remaining:
                        return False
        if greatest <= limit:
            return False
        if self.trial.stressed:
            return True
        own_count = int(compare.off(dispute.own, dispute.expected, limit, dispute.rtol).count_nonzero())
        far = compare.off(dispute.actual, dispute.expected, headroom * greatest, dispute.rtol) & dispute.off
        return dispute.remaining <= 10 * (own_count + 1) and not far.any()
