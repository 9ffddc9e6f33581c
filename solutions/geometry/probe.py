"""A tensor's shape and strides without its values, and the views of it. Its sizes may be open."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from solutions.geometry.sizes import Refused


@dataclass(frozen=True)
class Probe:
    """Each method gives what a tensor's does, and raises Refused where that would raise an error."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> Any:
        return math.prod(self.shape)

    def is_contiguous(self) -> bool:
        return all(n == 1 or self.strides[i] == math.prod(self.shape[i + 1 :]) for i, n in enumerate(self.shape))

    def permute(self, order: Sequence[int]) -> "Probe":
        return Probe(tuple(self.shape[dim] for dim in order), tuple(self.strides[dim] for dim in order))

    def expand(self, shape: Sequence[Any]) -> "Probe":
        own, strides, reach = list(zip(self.shape, self.strides, strict=True)), [], 0
        for wanted in reversed(shape):
            size, stride = own.pop() if own else (1, reach)
            if size not in (1, wanted):
                raise Refused("it pairs sizes that may differ")
            strides.append(stride if size == wanted else 0)
            reach = wanted * strides[-1]
        return Probe(tuple(shape), tuple(reversed(strides)))

    def _runs(self) -> list[tuple[Any, Any]]:
        """Joins the dimensions that follow each other in memory, into a length and a stride. The innermost is last."""
        found = [(1, self.strides[-1] if self.strides else 1)]
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            length, step = found[-1]
            if size == 1 or stride == length * step:
                found[-1] = length * size, step
            else:
                found.append((size, stride))
        return found[::-1]

    def has_view(self, shape: Sequence[Any]) -> bool:
        """Says whether it can take this shape with no copy."""
        try:
            self.view(shape)
        except Refused:
            return False
        return True

    def view(self, shape: Sequence[Any]) -> "Probe":
        runs, strides = self._runs(), []
        left, step = runs.pop()
        for size in reversed(shape):
            while size != 1 and left == 1 and runs:
                left, step = runs.pop()
            if not size or left % size:
                raise Refused("it joins dimensions that lie apart in the convolution's output")
            strides.append(step)
            left, step = left // size, step * size
        if left != 1 or runs:
            raise Refused("it pairs sizes that may differ")
        return Probe(tuple(shape), tuple(reversed(strides)))
