"""Has the clock decide whether two pointwise layers run in one kernel. Where it cannot, they stay apart."""

from typing import Any

from solutions.geometry import filled
from solutions.graph.choice import timing
from solutions.graph.nodes.editing import Refused, value_of
from solutions.ops.fused import BLOCKS
from solutions.ops.pair import Pair
from solutions.runtime import planner
from solutions.runtime.contest import Contest, Trial

APART, TOGETHER = "in two kernels", "in one kernel"


def _trial(call: Any) -> Trial:
    own, device = BLOCKS[call.args[-1]], value_of(call.args[0]).device
    choice = own.choice(block := filled(own.block), device, may_build=True)
    assert choice, "it has been spliced in with one"
    return timing.trial_of(block, call.args[2] is not None, block.layer(device), planner.pick_of(choice), device)


def verdict_on(earlier: Any, later: Any, pair: Pair) -> tuple[timing.Verdict, planner.Choice]:
    """Takes the calls of the two blocks. Raises Refused if no kernel takes both."""
    layer = filled(pair).layer(device := value_of(earlier.args[0]).device)
    if not (choice := next(planner.choices(layer, pair.families), None)):
        raise Refused("no kernel takes layers of these widths, layouts and chains")
    together = timing.trial_of(pair, earlier.args[2] is not None, layer, planner.pick_of(choice), device)
    contest = Contest(device, {APART: (_trial(earlier), _trial(later)), TOGETHER: (together,)})
    return timing.Verdict(None, contest, contest.winner(), []), choice
