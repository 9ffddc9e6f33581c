"""Follows the elements of one output that are outside the tolerance, as some of them are excused."""

import torch

from harness.judge.oracle import compare
from harness.judge.oracle.chunks import chunks

# An element may be off by this many times the most that a probe has moved it, since a sum mixes several steps.
REACH_HEADROOM = 1.5


class Dispute:
    def __init__(
        self, index: int, actual: torch.Tensor, expected: torch.Tensor, own: torch.Tensor, atol: float, rtol: float
    ) -> None:
        self.index, self.atol, self.rtol = index, atol, rtol
        self.shape = expected.shape
        self.actual, self.expected, self.own = map(compare.plain, (actual, expected, own))
        self.off = compare.off(self.actual, self.expected, atol, rtol)
        self.count = self.remaining = int(self.off.count_nonzero())  # At first, and now.
        self.stepped = 0.0  # The squared norm of the errors that were put down to steps.
        self._reach: torch.Tensor | None = None
        self._most_moved = 0.0  # The squared norm of what a pair of probes has moved, at most.

    def excuse(self, mask: torch.Tensor) -> None:
        self.off &= ~mask
        self.remaining = int(self.off.count_nonzero())

    def excuse_near(self, other: torch.Tensor, atol: float | None = None) -> None:
        """Excuses the elements that are within the tolerance of `other`."""
        self.excuse(~compare.off(self.actual, compare.plain(other), atol or self.atol, self.rtol))

    def note_probe(self, probed: torch.Tensor) -> float:
        """Returns the squared norm of what the probe has moved."""
        if self._reach is None:
            self._reach = torch.zeros_like(self.expected, dtype=torch.float32)
        moved = 0.0
        for _, (new, old, reach) in chunks(compare.plain(probed), self.expected, self._reach):
            distance = (new.double() - old.double()).abs_().nan_to_num_(0.0, 0.0)
            moved += torch.linalg.vector_norm(distance).item() ** 2
            torch.maximum(reach, distance.float(), out=reach)
        return moved

    def _beyond_reach(self, answer: torch.Tensor, among: torch.Tensor) -> tuple[torch.Tensor, float]:
        """Returns a mask of the errors that no step explains, and the squared norm of the others."""
        beyond, explained = among.clone(), 0.0
        if self._reach is not None:
            for _, (a, e, reach, part) in chunks(answer, self.expected, self._reach, beyond):
                excess = (a.double() - e.double()).abs_().sub_(e.double().abs(), alpha=self.rtol).sub_(self.atol)
                inside = part & (excess <= REACH_HEADROOM * reach)
                explained += torch.linalg.vector_norm(excess.masked_fill_(~inside, 0)).item() ** 2
                part &= ~inside
        return beyond, explained

    def weigh_steps(self, moved: float) -> int:
        """Excuses all that is off if steps explain it, and returns how many elements they do not explain.

        The errors together may be no larger than those of taking every near step at once, which is what `moved` is.
        """
        self._most_moved = max(self._most_moved, moved)
        beyond, explained = self._beyond_reach(self.actual, self.off)
        if explained > self._most_moved * (1 + 1e-6):
            return self.remaining
        if not (unexplained := int(beyond.count_nonzero())):
            self.stepped, self.remaining = explained, 0
        return unexplained

    def exceeds_steps(self, times: float) -> bool:
        """Says whether some error is more than so many `times` all that a pair of probes has moved."""
        parts = (views for _, views in chunks(self.actual, self.expected, self.off))
        errors = ((a.double() - e.double()).abs_().masked_fill_(~off, 0).max() for a, e, off in parts)
        return any(error > times * self._most_moved**0.5 for error in errors)

    def close_steps(self) -> None:
        """Excuses what steps explain, though other elements stay off, and takes the steps out of PyTorch's answer."""
        beyond, explained = self._beyond_reach(self.actual, self.off)
        if explained <= self._most_moved:
            self.stepped = explained
            self.excuse(~beyond)
        own_off = compare.off(self.own, self.expected, self.atol, self.rtol)
        stepped = own_off & ~self._beyond_reach(self.own, own_off)[0]
        self.own = torch.where(stepped, self.expected.to(self.own.dtype), self.own)
