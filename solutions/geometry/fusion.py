"""What a kernel and its planner must know of the work that is fused with a layer."""

from typing import Any, NamedTuple

from solutions.geometry.layout import Layout
from solutions.geometry.windows import Window


class PrologueCost(NamedTuple):
    """What a prologue takes, through which the source passes on its way in."""

    instructions: int  # For each value.
    operands: int  # Each varies by sample and channel at most.
    registers: int  # For each channel, to hold what it makes of them.
    by_sample: bool = False  # Whether any of them varies by sample.


class Summing(NamedTuple):
    """What the graph around a layer asks of the way in which its sums are made."""

    order: tuple[Any, ...] = ()  # The `Offer.order` of another run of the layer, whose bits this one must repeat.
    exact: bool = False  # Whether TF32 is ruled out, whatever PyTorch's setting says.
    folded: bool = False  # Whether each weight is a sum of taps, whose last bit says that they differ in sign.


class Fusion(NamedTuple):
    source: str = ""  # The device code that epilogue/visitor.cuh calls.
    stores: bool = True  # Whether the kernel stores its target.
    other_bytes: int = 0  # Those that the device code itself reads and writes.
    streams: int = 0  # Its tensors that vary by position.
    like_target: int = 0  # The operands among those that have the target's type and layout.
    widest_item: int = 0  # The bytes of an element of the widest of those.
    strays: bool = False  # Whether any of those lies otherwise than the target.
    turns: bool = False  # Whether such a one also varies by channel.
    instructions: int = 0  # Those that it takes for each sum.
    sample_operands: int = 0  # Those of its operands that vary by sample and channel alone.
    across_channels: int = 0  # The reductions for which a tile must hold every channel.
    channel_totals: int = 0  # The words that each tile leaves for each cell, as partial results across its channels.
    partial_words: int = 0  # What each channel takes in each partial result of the totals over space.
    joins_samples: bool = False  # Whether those are over all samples too, so that a partial result may span several.
    prologue: PrologueCost | None = None
    pool: tuple[Window, ...] = ()  # Along d, h and w, over the layer's target.
    pooled: Layout | None = None  # What is then stored in the target's place.
    summing: Summing = Summing()
    has_gaps: bool = False  # Whether the rows of the target lie among those of another part of a concatenation.
    makes_bias: bool = False  # Whether the kernel for the weights' gradient must make the bias's too.

    @property
    def is_elementwise(self) -> bool:
        """Says whether a kernel can do it to one value at a time, just before it stores that value."""
        reduces = self.across_channels or self.channel_totals or self.partial_words
        return self.stores and not (reduces or self.prologue or self.pool)
