"""Finds smaller sizes that a reference accepts, for a case that is too large to judge without a GPU.

The numbers in its source are lowered one at a time, and each step is tried on tensors with no values.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from harness.errors import Failure, UsageError
from harness.judge.problem import Problem
from harness.judge.size import MOST_EMULATED_FLOPS, Size, size_of, too_large_to_emulate
from harness.options import Options, Run


@dataclass(frozen=True)
class Budget:
    elements: int  # Of the inputs, outputs and weights, and of any one operator.
    flops: int

    def share(self, size: Size) -> float:
        assert size.work
        elements = max(size.elements + size.weights, size.work.most_elements)
        return elements / self.elements + size.work.flops / self.flops


SMALL = Budget(1 << 17, 1 << 23)  # An emulated call then takes a few hundredths of a second.
LARGER = Budget(1 << 22, 1 << 28)
# In turn, the least number that is lowered and the least that it may become. Smaller ones are mostly windows.
PASSES = ((13, 6), (8, 2))
LEAST_TILE = 16  # Of a product on tensor cores, which code may count on with no number of its own.
MOST_TRIES = 6  # For one step of one number.
_LADDER = sorted({*range(2, 16, 2), *(base << shift for base in (2, 3) for shift in range(3, 40))}, reverse=True)
# These do not depend on the sizes.
_CERTAIN = ("not_a_tensor", "wrong_device", "wrong_dtype", "wrong_keys", "wrong_output_count")


def _lower(full: int, now: int, unit: int) -> Iterator[int]:
    """Yields multiples of `unit` under `now`, those near its half first. None is rounder than `full`."""
    roundness = full // unit & -(full // unit)
    counts = dict.fromkeys(count + roundness * (count % (2 * roundness) == 0) for count in (*_LADDER, 1))
    values = [unit * count for count in counts if unit * count < now]
    far, near = [value for value in values if 2 * value <= now], [value for value in values if 2 * value > now]
    yield from (*far[:2], *reversed(near), *far[2:])


def _extents(size: Size) -> list[int]:
    """Lists the length of each axis of each tensor, and its elements from that axis on."""
    return [n for shape in size.shapes for n in (*shape, *itertools.accumulate(reversed(shape), operator.mul))]


def _is_alike(full: Size, small: Size, kept: Collection[int]) -> bool:
    """Says whether no axis has vanished, and whether the sizes suit code that holds the `kept` numbers."""
    if small.nbytes is None or [*map(len, full.shapes)] != [*map(len, small.shapes)]:
        return small.nbytes is not None and not kept  # Other operators ran, as in a loop over an axis.
    pairs = set(zip(_extents(full), _extents(small), strict=True))
    if any(after < min(before, 2) for before, after in pairs):
        return False
    if kept and any(before.bit_count() == 1 < after.bit_count() for before, after in pairs):
        return False
    return not any(before % number == 0 and after % number for before, after in pairs for number in kept)


def _fits(problem: Problem, run: Run, size: Size) -> bool:
    return not too_large_to_emulate(problem, run, size) and not (size.work and size.work.flops > MOST_EMULATED_FLOPS)


class _Search:
    """Numbers that were equal stay so, most that differed still do, and all lose a like share of their digits."""

    def __init__(self, problem: Problem, run: Run, options: Options, budget: Budget, kept: Collection[int]) -> None:
        self._measure = lambda each: size_of(each, run, options, least=0)
        self._budget, self._kept = budget, kept
        self._now = {number: number for number in problem.numbers()}
        self._units = {full: math.lcm(*(each for each in kept if full % each == 0)) for full in self._now}
        self.best, self.size = problem, self._measure(problem)
        self._full = self.size

    def _cost(self, size: Size) -> tuple[float, int]:
        return self._budget.share(size), size.work.work if size.work else 0

    def _takes(self, changes: dict[int, int]) -> bool:
        with contextlib.suppress(UsageError):
            size = self._measure(trial := self.best.resized(self.best.sizes | changes))
            if _is_alike(self._full, size, self._kept) and self._cost(size) < self._cost(self.size):
                self.best, self.size, self._now = trial, size, self._now | changes
                return True
        return False

    def _lowers_one(self, lowered: int, least: int) -> bool:
        def digits_left(number: int) -> tuple[float, int]:
            return math.log(self._now[number] / 4) / math.log(number / 4), number

        for number in sorted((each for each in self._now if each >= lowered), key=digits_left, reverse=True):
            values = _lower(number, self._now[number], self._units[number])
            free = (each for each in values if each >= least and each not in self._now.values())
            if any(self._takes({number: value}) for value in itertools.islice(free, MOST_TRIES)):
                return True
        return False

    def _halves_all(self, lowered: int, least: int) -> bool:
        """Moves numbers that can only move together, such as a width and the channels that must be twice that."""
        even = [each for each, now in self._now.items() if each >= lowered and now % (2 * self._units[each]) == 0]
        return self._takes({each: self._now[each] // 2 for each in even if self._now[each] >= 2 * least})

    def run(self) -> None:
        for bounds in PASSES if self._full.nbytes is not None else ():
            while self._budget.share(self.size) > 1 and (self._lowers_one(*bounds) or self._halves_all(*bounds)):
                pass


def _shrunk(problem: Problem, run: Run, options: Options, budget: Budget, kept: Collection[int]) -> Problem | None:
    """Returns the problem as near to the budget as it comes, or None if it is still too large to emulate."""
    (search := _Search(problem, run, options, budget, kept)).run()
    return search.best if _fits(search.best, run, search.size) else None


def stand_in(problem: Problem, run: Run, options: Options) -> Problem:
    """Returns the problem at the sizes on which every solution is first judged."""
    if _fits(problem, run, size_of(problem, run, options)):
        return problem
    if small := _shrunk(problem, run, options, SMALL, ()):
        return small
    message = (
        f"the case {run.case} is too large to emulate, and --shrink finds no smaller sizes that the reference takes"
    )
    raise Failure("not_judged", "too_large", message)


def described(problem: Problem) -> str:
    return f"at smaller sizes ({', '.join(f'{new} for {old}' for old, new in sorted(problem.sizes.items()))})"


def may_come_from_sizes(failure: Failure) -> bool:
    """A kernel may be compiled for its sizes, so a compile error may too."""
    in_a_call = failure.status in ("incorrect", "runtime_error") and failure.reason not in _CERTAIN
    return in_a_call or failure.reason == "compile_error"


def suited(problem: Problem, run: Run, options: Options, numbers: set[int], failure: Failure) -> Problem:
    """Returns the problem at sizes that suit the code of a solution, which holds these numbers and has failed.

    Each number still divides every extent that it divides at the full size, and a power of two is still one. So a size
    that is written into the code stays as it is, and a tile that needs no mask still needs none.
    """
    if found := _shrunk(problem, run, options, LARGER, numbers | {LEAST_TILE}):
        return found
    cause = "numbers in its code may tie it to the full size, which needs a GPU"
    raise Failure("not_judged", "tied_to_size", f"{cause}; {failure.message}")
