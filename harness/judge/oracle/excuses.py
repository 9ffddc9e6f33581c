"""Excuses the errors that a right solution can have too. Every allowance is measured on the reference alone."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch

from harness.errors import UsageError
from harness.judge.oracle import compare, steps
from harness.judge.oracle.dispute import Dispute
from harness.judge.oracle.probes import Marker, Probe
from harness.judge.oracle.reference import Nudge, Reference
from harness.judge.oracle.ties import ChoiceSampler
from harness.problem.state import sample_of

LEAST_PAIRS, MOST_PAIRS = 4, 24
FEW_ELEMENTS = 256  # On so few, PyTorch's error may be small by luck, so it is measured on several nudged inputs.
NUDGES = 8
# An output whose true value is zero, such as the gradient of a bias before a norm, is all rounding in PyTorch too.
NOISE_RATIO, NOISE_HEADROOM = 1e3, 30
MOST_NOISE_SHARE = 0.05  # Of the RMS: where PyTorch's error is less, so much is all that the headroom can add up to.


def for_steps(reference: Reference, disputes: Sequence[Dispute], own: steps.Sampler) -> None:
    """Excuses the elements that depend on a step or a tie within rounding error. `own` has seen PyTorch's run."""
    if not (own.changes_values or (reference.gradients and own.samples)):
        return
    # A probe that cannot run excuses nothing.
    with contextlib.suppress(UsageError, torch.OutOfMemoryError, MemoryError):
        integers = [each for each in disputes if not each.expected.is_floating_point()]
        exact = ChoiceSampler() if integers else steps.Sampler()
        reference.exact_again(exact)
        margins, pending = steps.margins(own, exact, reference.tf32), list(disputes)
        for dispute in integers if isinstance(exact, ChoiceSampler) else ():
            if (right := exact.equally_right(dispute.actual, dispute.expected, margins)) is not None:  # type: ignore[attr-defined]
                dispute.excuse(right)
                dispute.own = dispute.expected
                pending.remove(dispute)
        del exact
        _probe(reference, pending, margins)
        for dispute in pending:
            if dispute.remaining:
                dispute.close_steps()


def _probe(reference: Reference, disputes: list[Dispute], margins: steps.Margins) -> None:
    """Runs pairs of probes until they explain every error, or plainly will not."""
    for pair in range(MOST_PAIRS):
        if not (disputes := [each for each in disputes if each.remaining]):
            return
        moved = dict.fromkeys(disputes, 0.0)
        for sign in (1, -1):
            answer = reference.exact_again(Probe(margins, pair, reference.inputs.device, sign))
            for each in disputes:
                if answer[each.index].shape == each.shape:
                    moved[each] += each.note_probe(answer[each.index])
            del answer
        unexplained = {each: each.weigh_steps(moved[each]) for each in disputes}
        # The gradient of a bias before a norm is all rounding, and no further probe would say more of it.
        heard = (each for each in disputes if moved[each] or pair + 1 >= LEAST_PAIRS)
        beyond = [each for each in heard if each.remaining and each.exceeds_steps(NOISE_RATIO)]
        disputes = [each for each in disputes if each not in beyond]
        if pair + 1 >= LEAST_PAIRS and any(unexplained[each] > max(each.count / 2, FEW_ELEMENTS) for each in disputes):
            return


def near_steps(reference: Reference) -> list[torch.Tensor]:
    """Returns a mask, for each output, of the elements that depend on a step within rounding error."""
    reference.native(round_to_tf32=True, mode=(own := steps.Sampler()))
    reference.exact_again(exact := steps.Sampler(), outputs=True)
    marker = Marker(steps.margins(own, exact, reference.tf32), 0, reference.inputs.device)
    return [(y if y.is_complex() else compare.plain(y)).isnan() for y in reference.exact_again(marker, outputs=True)]


def own_errors(reference: Reference, dispute: Dispute) -> Iterator[tuple[float, float]]:
    """Yields PyTorch's greatest error on the output, and one that many of its elements come near.

    The second may take further runs of the oracle, so the first comes alone before it, and often settles the matter.
    """

    def error(own: torch.Tensor, exact: torch.Tensor) -> float:
        return compare.needed_atol(own, exact, dispute.rtol) if own.numel() == exact.numel() else 0.0

    own, index = dispute.own, dispute.index
    if reference.is_blind:  # What a change in the last place of the inputs does is then the only measure.
        own = compare.plain(reference.native(nudge=Nudge(0, 2))[index])
    greatest = error(own, dispute.expected) if own.shape == dispute.expected.shape else 0.0
    yield greatest, 0.0
    if own.shape != dispute.expected.shape:
        return
    if own.numel() > FEW_ELEMENTS:
        a, e = (sample_of(each, steps.SAMPLE_ELEMENTS).double() for each in (own, dispute.expected))
        errors = ((a - e).abs() - dispute.rtol * e.abs()).nan_to_num(0.0, 0.0, 0.0).clamp(min=0)
        yield greatest, min(2 * errors.quantile(0.99).item(), greatest)
        return
    samples = [greatest]
    for seed in range(1, NUDGES):
        nudge = Nudge(seed, 2 if reference.is_blind else 64)
        exact = dispute.expected if reference.is_blind else reference.exact_again(nudge=nudge)[index]
        samples.append(error(reference.native(round_to_tf32=True, nudge=nudge)[index], exact))
    usual = sorted(samples)[-2]  # The greatest may be a step.
    yield max(greatest, usual), usual


def noise_atol(greatest: float, usual: float, scale: float, dtype: torch.dtype) -> float:
    """Returns the atol for an output on which PyTorch itself misses the greatest tolerance, by these errors.

    PyTorch sums some 16-bit gradients in 16 bits, and its error there says nothing of what a right kernel needs.
    """
    if not math.isfinite(greatest):
        return 0.0
    if usual > NOISE_RATIO * scale or greatest > NOISE_RATIO * scale > 0:
        return NOISE_HEADROOM * greatest
    if dtype.itemsize < 4:
        return 0.0
    return min(NOISE_HEADROOM * usual, math.inf if usual > scale else max(3 * usual, MOST_NOISE_SHARE * scale))
