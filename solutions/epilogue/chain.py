"""A chain as data: a small graph over the values of one convolution, each with its sample, channel and position."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from solutions.epilogue.operations import OPERATIONS
from solutions.geometry import C, Layout, dense

TOTAL_WORDS = {"sum": 1, "max": 1, "min": 1, "moments": 3}  # The kinds of total, in the order of totals.cu.
ACROSS = {f"{kind} across channels": kind for kind in ("sum", "max", "min")}
WORDS = "words"  # Gathers the count, the mean and the squares of a tile's channels, as a partial result of moments.


class Step(NamedTuple):
    """Its inputs are earlier steps. Its operation is one of OPERATIONS or ACROSS, "value", "constant" or "operand".

    A total may be WORDS. A prologue may also have "inside", which is 0 for padding and 1 for the input's own values.
    A finish has "word", which counts through the words of a block's totals.
    """

    operation: str
    inputs: tuple[int, ...] = ()
    number: float = 0  # A constant's value, or the index of an operand or a word.


class Strided(NamedTuple):
    """A tensor as samples by channels by positions. An axis along which it does not vary has one element."""

    layout: Layout
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.layout.elements * self.dtype.itemsize

    @property
    def is_large(self) -> bool:
        """Says whether it varies by both channel and position."""
        return min(self.layout.size[1:]) > 1

    def lies_as(self, other: "Strided") -> bool:
        """Says whether it has that one's type and layout. A single sample may have any stride."""
        alike = (self.dtype, self.layout.size) == (other.dtype, other.layout.size)
        return alike and self.layout.has_strides_of(other.layout)

    def has_vectors_of(self, target: "Strided | None") -> bool:
        """Says whether it is laid out as the target is, or holds a row of channels for each sample, or one for all."""
        size = self.layout.size
        rows = size[C] > size[2] == 1 and self.layout.has_strides_of(dense(size, False))
        return rows or (target is not None and (self.layout == target.layout or self._is_slice_of(target.layout)))

    def _is_slice_of(self, target: Layout) -> bool:
        """Says whether it is a slice of a larger tensor, such as a concatenation, whose gaps are whole vectors."""
        last, size = target.channels_last, self.layout.size
        inner, axes = C if last else 2, zip(size, self.layout.stride, target.stride, strict=True)
        kept = (n == 1 or own == theirs or (own % 8 == 0 and (last or theirs % 8 == 0)) for n, own, theirs in axes)
        return size == target.size and size[inner] > 1 and self.layout.stride[inner] == 1 and all(kept)


class Chain(NamedTuple):
    """Step 0 is the value that it starts from."""

    steps: tuple[Step, ...] = (Step("value"),)
    operands: tuple[Strided, ...] = ()
    kept: int | None = 0  # The step that takes the value's place in the kernel.
    outputs: tuple[tuple[int, Strided], ...] = ()  # Further steps that are stored.
    # Steps that are reduced over the positions, and the kind of each. One of ACROSS or WORDS is over the channels.
    totals: tuple[tuple[int, str], ...] = ()

    @property
    def is_empty(self) -> bool:
        return self == Chain()

    @property
    def results(self) -> list[int]:
        return [*[self.kept] * (self.kept is not None), *(step for step, _ in (*self.outputs, *self.totals))]  # type: ignore[list-item]

    @property
    def instructions(self) -> int:
        return sum(OPERATIONS[step.operation].instructions for step in self.steps if step.operation in OPERATIONS)

    def operands_like(self, target: Strided | None) -> list[int]:
        """Lists the operands that have the target's type and layout."""
        return [index for index, each in enumerate(self.operands) if target and each.lies_as(target)]

    def is_across(self, step: int) -> bool:
        return self.steps[step].operation in (*ACROSS, WORDS)

    @property
    def reduces_channels(self) -> bool:
        return any(map(self.is_across, range(len(self.steps))))

    def variation(self) -> list[tuple[bool, bool]]:
        """Says of each step whether it varies from cell to cell, and from channel to channel."""
        found: list[tuple[bool, bool]] = []
        for step in self.steps:
            if step.operation == "operand":
                size = self.operands[int(step.number)].layout.size
                found.append((size[0] * size[2] > 1, size[C] > 1))
            elif step.operation in ("value", "inside", "word", *ACROSS):
                found.append((True, step.operation not in ACROSS))
            else:
                found.append((any(found[i][0] for i in step.inputs), any(found[i][1] for i in step.inputs)))
        return found

    def needing_value(self) -> set[int]:
        """Returns the steps that differ from value to value even where the operands do not."""
        found: set[int] = set()
        for index, step in enumerate(self.steps):
            if step.operation in ("value", "inside") or not found.isdisjoint(step.inputs):
                found.add(index)
        return found

    def needed(self, results: Iterable[int], given: Iterable[int] = ()) -> list[int]:
        """Lists the steps that lead to these results, in order, without looking behind those that are given."""
        found, stops = set(results), set(given)
        for index in reversed(range(len(self.steps))):
            found.update(self.steps[index].inputs if index in found and index not in stops else ())
        return sorted(found)

    def pruned(self) -> tuple["Chain", list[int]]:
        """Drops what leads to no result. Also returns the former indices of the operands that are left."""
        new = {old: index for index, old in enumerate(self.needed([0, *self.results]))}
        used = [int(self.steps[old].number) for old in new if self.steps[old].operation == "operand"]
        steps = tuple(
            Step(name, tuple(new[i] for i in inputs), used.index(int(number)) if name == "operand" else number)
            for name, inputs, number in (self.steps[old] for old in new)
        )
        outputs = tuple((new[step], tensor) for step, tensor in self.outputs)
        totals, kept = tuple((new[step], kind) for step, kind in self.totals), new.get(self.kept)  # type: ignore[arg-type]
        return Chain(steps, tuple(self.operands[index] for index in used), kept, outputs, totals), used
