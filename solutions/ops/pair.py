"""Describes two pointwise layers in a row as one block, which never stores what lies between them."""

import torch

from solutions.epilogue.chain import Chain, Step, Strided
from solutions.epilogue.source import LAYER
from solutions.geometry import Fusion, Layout, dense
from solutions.kernels.pointwise.pair import PAIR
from solutions.ops.block import Block, Pool
from solutions.runtime import Family


def _row(count: int, dtype: torch.dtype) -> Strided:
    return Strided(dense((1, count, 1), False), dtype)


def _after_bias(chain: Chain, bias: Strided) -> Chain:
    """Returns the chain that first adds one more operand to its value."""
    head = Step("value"), Step("operand", number=len(chain.operands)), Step("add", (0, 1))
    steps = (step._replace(inputs=tuple(index + 2 for index in step.inputs)) for step in chain.steps[1:])
    outputs, totals = (tuple((index + 2, each) for index, each in own) for own in (chain.outputs, chain.totals))
    kept = None if chain.kept is None else chain.kept + 2
    return Chain((*head, *steps), (*chain.operands, bias), kept, outputs, totals)  # type: ignore[arg-type]


class Pair(Block):
    """The second layer takes a pool's place.

    Its weights are the last operand of the first chain, which no step reads. The second chain adds its bias.
    """

    @classmethod
    def of(cls, earlier: Block, later: Block, bias: Layout | None) -> "Pair":
        """Its operands are those of the earlier block, the later one's weights, its operands, and its bias."""
        weights, given = _row(later.weight.elements, later.dtype), (later.weight, *later.given, *filter(None, [bias]))
        return cls(*earlier)._replace(
            target=later.target,
            first=earlier.first._replace(operands=(*earlier.first.operands, weights)),
            pool=Pool(LAYER, ()),
            second=_after_bias(later.first, _row(bias.elements, later.dtype)) if bias else later.first,
            given=(*earlier.given, *given),
        )

    @property
    def families(self) -> tuple[Family, ...]:
        return (PAIR,)

    @property
    def second_weights(self) -> int:
        """Returns their place among the operands."""
        return len(self.prologue.operands) + len(self.first.operands) - 1

    def fusion(self) -> Fusion:
        return (own := super().fusion())._replace(source=f"#define KG_WEIGHTS {self.second_weights}\n{own.source}")
