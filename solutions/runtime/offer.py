"""What a family of kernels gives the planner.

Every estimate is in clocks of the busiest multiprocessor. Its rates are a table of rates.toml.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from solutions.geometry import Gradients, Layer, Layout, dense
from solutions.runtime.plan import Plan
from solutions.runtime.rates import RATES, Rates

Recipe = tuple[int, ...]


def norm(*limits: float, power: int = 4) -> float:
    """Joins limits that overlap, but imperfectly where they are close to each other."""
    return sum(limit**power for limit in limits) ** (1 / power)


@dataclass(frozen=True)
class Offer:
    """One way to run a pass. Its `layer` is that pass as the kernel sees it."""

    layer: Layer
    rates: ClassVar = Rates()
    plain_weights: ClassVar[bool] = False  # Whether it needs contiguous weights, and not `layer.weight`.
    counts_operands: ClassVar[bool] = False  # Whether its estimate has the waits for a chain's large tensors.
    leaves_gaps: ClassVar[bool] = False  # Whether it can write a target with gaps between its rows.

    def clocks(self, r: Rates) -> float:
        raise NotImplementedError

    def plan(self) -> Plan:
        raise NotImplementedError

    @property
    def aligned_weights(self) -> bool:
        """Says whether the weights must start at a multiple of 16 bytes."""
        return self.plain_weights

    def variants(self) -> Iterable[Self]:
        """Lists the offers that share this one's build, and differ in their settings. Only these are estimated."""
        return (self,)

    @property
    def recipe(self) -> Recipe:
        """Lists the free choices from which `Family.remake` makes this tiling, for a layer of any size.

        Without one, the family plans afresh, which suits a family that has few builds and is quick to plan.
        """
        return ()

    @property
    def style(self) -> Recipe:
        """Lists the choices across which its estimate is least sure. Only the best of each style may be timed."""
        return ()

    def least_clocks(self) -> float:
        """Returns a cheap bound under every variant's estimate, so that the planner can pass most offers over."""
        return 0

    @property
    def made(self) -> Gradients:
        return Gradients()

    @property
    def fuses(self) -> bool:
        """Says whether the kernel can do what is fused with its layer."""
        return self.layer.fusion.is_elementwise

    @property
    def order(self) -> tuple[Any, ...]:
        """Names the order in which the kernel adds its products. On one layer, equal names give the same bits."""
        return (type(self).__module__,)

    @property
    def is_usable(self) -> bool:
        fusion = self.layer.fusion
        ordered = not fusion.summing.order or fusion.summing.order == self.order
        writes = self.leaves_gaps or not fusion.has_gaps
        return self.fuses and ordered and writes and (not fusion.makes_bias or bool(self.made.bias))

    @property
    def partials(self) -> int:
        """Counts the partial results that the kernel leaves of a total over space, for each sample and channel."""
        return 0

    @property
    def partial_samples(self) -> int:
        """Counts the samples that each get so many."""
        return self.layer.target.size[2 * self.layer.view.batch_as_depth]

    @property
    def partials_last(self) -> bool:
        """Says whether the kernel writes those best with their channels side by side."""
        return True

    @property
    def channel_partials(self) -> int:
        """Counts the partial results that the kernel leaves of a total across channels, for each position."""
        return 0


@dataclass(frozen=True)
class General(Offer):
    """The plain kernel of a pass. It is chosen only if nothing else is offered."""

    plain: Plan
    made: Gradients = Gradients()  # noqa: RUF009

    def clocks(self, r: Rates) -> float:
        return math.inf

    def plan(self) -> Plan:
        return replace(self.plain, general=True)


@dataclass(frozen=True)
class Copy:
    """Brings a tensor into a layout that a family can read. Without a plan, PyTorch copies it."""

    layer: Layer
    given: Layout
    layout: Layout
    plan: Plan | None = None
    rates: ClassVar = RATES["copy"]

    @classmethod
    def dense(cls, layer: Layer, given: Layout, channels_last: bool, alignment: int = 1) -> "Copy | None":
        """Returns None if the tensor is dense and aligned as it is."""
        fits = given.is_dense(channels_last) and given.alignment >= alignment
        return None if fits else cls(layer, given, dense(given.size, channels_last))

    def clocks(self, r: Rates) -> float:
        layer = self.layer
        moved = (self.given.elements + self.layout.elements) * layer.itemsize / layer.machine.multiprocessors
        return moved / r.bytes_per_clock * (r.halves if layer.itemsize == 2 else 1) + r.launch


class Family(NamedTuple):
    """`offers` takes the tensors as they are. `copy` proposes a copy of the source, or of a target that is read."""

    name: str
    offers: Callable[[Layer], Iterable[Offer]]
    copy: Callable[[Layer, bool], Copy | None] = lambda layer, of_source: None
    remake: Callable[[Layer, Recipe], Iterable[Offer]] | None = None  # If there is none, `offers` is searched.

    def offers_like(self, layer: Layer, recipe: Recipe) -> Iterable[Offer]:
        found = self.remake(layer, recipe) if self.remake and recipe else self.offers(layer)
        return (offer for offer in found if offer.is_usable and offer.recipe == recipe)
