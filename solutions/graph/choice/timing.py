"""Has the clock decide between the best few options for a convolution and what PyTorch would run."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from solutions.geometry import Fusion, Layer, Layout, Summing, dense, example_of, filled
from solutions.graph.candidates.blocks import summing_of
from solutions.graph.candidates.linear import LINEAR
from solutions.graph.choice import ranking
from solutions.graph.choice.ranking import Option
from solutions.graph.nodes.editing import aten, layout_of, name_of, value_of
from solutions.graph.nodes.padding import padding_of
from solutions.graph.nodes.passes import BACKWARD, RECOMPUTED
from solutions.ops import fused
from solutions.ops.block import Block
from solutions.runtime import Plan, clock, planner, selection
from solutions.runtime.contest import PYTORCH, Contest, Trial

MOST_RIVALS = 3  # Each is a build.
# An option is timed if its estimate is within this factor of the best. The rates are fitted to GPUs with `wgmma`.
CLOSE, CLOSE_UNFITTED = 1.25, 2
COSTLY_CHAIN = 24  # Instructions for each value. The estimates leave them out, so a block that holds less may win.
# It may also where a chain has both totals and tensors to read, whose loads few warps then wait for.
# A graph's layers share so many further tilings. Each gets one at least, if its estimate is within the factor.
FURTHER_BUILDS, CLOSE_IF_ONE = 24, 1.1
SPLIT = "split into phases"


class Verdict(NamedTuple):
    option: Option | None  # None leaves the convolution to PyTorch.
    contest: Contest
    winner: str | None  # It is None where the estimates have decided.
    options: list[Option]
    rivals: Sequence[Option] = ()  # Those of the options that enter the contest.

    @property
    def is_open(self) -> bool:
        """Says whether its contest has yet to be held."""
        return not self.winner and len(self.contest.entrants) > 1 and self.contest.times() is None

    def timed_plans(self) -> list[Plan]:
        return [plan for each in self.rivals for plan in filled(each.candidate.block).plans(each.choice)]

    def seconds(self) -> dict[str, float]:
        return {name: cost.device for name, cost in (self.contest.times() or {}).items()}

    def saved_seconds(self, against: str = PYTORCH) -> float:
        times = self.seconds()
        both = self.winner in times and math.isfinite(times.get(against, math.inf))
        return times[against] - times[self.winner] if self.winner and both else 0


def _pass(nbytes: int, device: torch.device) -> Trial:
    """Stands for a kernel of PyTorch's compiler, which moves this many bytes at the speed of memory."""

    def prepare() -> Callable[[], object]:
        return functools.partial(torch.neg, clock.sample(dense((1, max(nbytes // 8, 1)), False), torch.float32, device))

    return Trial(f"a pass over {nbytes} bytes", prepare)


def trial_of(block: Block, has_bias: bool, layer: Layer, pick: planner.Pick, device: torch.device) -> Trial:
    block = filled(block)

    def prepare() -> Callable[[], object]:
        x, weight = (clock.sample(each, block.dtype, device) for each in (block.source, block.weight))
        bias = clock.sample(Layout(block.output.size[1:2], (1,)), block.dtype, device) if has_bias else None
        operands = [
            clock.sample(given, own.dtype, device) for given, own in zip(block.given, block.operands, strict=True)
        ]
        choice = planner.remade(layer, pick, block.families)
        return functools.partial(fused.launcher(block, choice), x, weight, bias, *operands)

    return Trial(f"{layer.machine} {layer.tensor_cores} {block} {pick}", prepare, True)


def _ours(option: Option, device: torch.device) -> Trial:
    return trial_of(option.candidate.block, option.candidate.inputs[2] is not None, option.layer, option.pick, device)


def _trials(*options: Option, device: torch.device) -> tuple[Trial, ...]:
    """Lists their kernels, and the passes that they leave."""
    return tuple(trial for each in options for trial in (_ours(each, device), *(_pass(n, device) for n in each.passes)))


def _theirs(node: Any, tensor_cores: bool) -> Trial:
    """The compiler adds a bias in its own pass. In a backward pass, cuDNN may add in any order."""
    count, own = 3 if node.target is BACKWARD else 2, value_of(node.args[0])
    layouts, settings = filled(tuple(map(layout_of, node.args[:count]))), node.args[count + 1 :]
    operator = node.target

    def prepare() -> Callable[[], object]:
        tensors = (clock.sample(each, own.dtype, own.device) for each in layouts)
        return functools.partial(operator, *tensors, None, *settings)

    return Trial(
        f"{name_of(node)} {own.dtype} {tensor_cores} {layouts} {settings}", prepare, must_repeat=RECOMPUTED in node.meta
    )


def _cublas(node: Any) -> Trial:
    """It adds the bias itself."""
    own, has_bias = value_of(node), node.args[2] is not None
    made, taken = value_of(node.args[1]).shape[:2]
    sizes = [(example_of(own.numel()) // made, taken), (made, taken), (1, made)][: 2 + has_bias]

    def prepare() -> Callable[[], object]:
        x, weight, *bias = (clock.sample(dense(size, False), own.dtype, own.device) for size in sizes)
        return functools.partial(torch.nn.functional.linear, x, weight, *(each[0] for each in bias))

    return Trial(f"linear {own.dtype} {sizes}", prepare)


def _further_tilings(pairs: list[tuple[Option, Option]], layers: int) -> list[Option]:
    """Each pair is a tiling and the best of its family."""
    count = min(max(FURTHER_BUILDS // layers, 1), planner.MOST_FURTHER)
    return [each for each, first in pairs if count > 1 or each.clocks < CLOSE_IF_ONE * first.clocks][:count]


def _shortlist(options: list[Option], layers: int) -> list[Option]:
    best = options[0]
    most = best.clocks * (CLOSE if best.layer.machine.has_wgmma else CLOSE_UNFITTED)
    unlike: dict[Any, Option] = {}  # Of blocks that leave the same passes, the first holds most.
    firsts: dict[Any, Option] = {}
    further = []  # A family may have several offers for a block. Only those for the best block are timed.
    for each in options:
        if (first := firsts.setdefault((each.layer, each.pick.family, each.pick.copies), each)).pick == each.pick:
            unlike.setdefault((each.pick, each.passes), each)
        elif each.candidate is best.candidate and first.clocks <= most:
            further.append((each, first))
    found = [each for each in unlike.values() if each.clocks <= most][:MOST_RIVALS] + _further_tilings(further, layers)
    if best.candidate.block.instructions > COSTLY_CHAIN or (
        best.layer.fusion.streams and best.layer.fusion.partial_words
    ):
        least = min(options, key=lambda each: (each.candidate.block.instructions, each.clocks))
        found += [least] * all(each is not least for each in found)
    return found


def _is_rivalled(option: Option) -> bool:
    """Says whether cuDNN may take the layer. Where Hopper stands for an older GPU, it would still use `wgmma`."""
    return not option.layer.machine.as_older


def _is_wide_and_bare(option: Option) -> bool:
    layer = option.choice.offer.layer
    wide = selection.is_wide(min(layer.source_channels, layer.target_channels), option.layer.source.channels_last)
    return wide and layer.fusion._replace(makes_bias=False) == Fusion() and layer.tensor_cores


def verdict_on(node: Any, options: list[Option], layers: int) -> Verdict:
    """Takes the options with the best first, and the number of layers in the graph.

    Until their contest has been held, the estimates decide.
    """
    device, rivals = value_of(node.args[0]).device, {each.name: each for each in _shortlist(options, layers)}
    passes = functools.partial(_pass, device=device)
    entrants = {name: _trials(each, device=device) for name, each in rivals.items()}
    if (
        node.target in (aten.convolution.default, BACKWARD)
        and summing_of(node) == Summing()
        and _is_rivalled(options[0])
    ):
        left = ranking.passes_of_pytorch(node, options[0])
        entrants[PYTORCH] = _theirs(node, options[0].layer.tensor_cores), *map(passes, left)
    if LINEAR in node.meta:
        entrants = {PYTORCH: (_cublas(node), *map(passes, ranking.passes_of_pytorch(node, options[0]))), **entrants}
    contest = Contest(device, entrants)
    if winner := len(entrants) > 1 and contest.winner():
        return Verdict(rivals.get(winner), contest, winner, options, [*rivals.values()])
    leaves = LINEAR in node.meta or (
        _is_rivalled(options[0]) and _is_wide_and_bare(options[0]) and not padding_of(node)
    )
    return Verdict(None if leaves else options[0], contest, None, options, [*rivals.values()])


def verdict_on_split(node: Any, whole: Option, parts: list[Option]) -> tuple[Verdict, bool]:
    """Weighs a convolution against several blocks that would take its place, and says whether those are quicker."""
    device, share = value_of(node).device, sum(each.clocks for each in parts) / whole.clocks
    theirs = _theirs(node, whole.layer.tensor_cores), *(_pass(nbytes, device) for nbytes in whole.passes)
    entrants = {whole.name: _trials(whole, device=device), SPLIT: _trials(*parts, device=device)}
    entrants = {PYTORCH: theirs, **entrants} if _is_rivalled(whole) else entrants
    contest = Contest(device, entrants if share < CLOSE else {})
    winner = contest.winner() if contest.entrants else None
    return Verdict(None, contest, winner, [whole]), winner == SPLIT if winner else share * CLOSE < 1


def reason_for(verdict: Verdict) -> str:
    """Says why the convolution is left to PyTorch."""
    if not verdict.winner and next(iter(verdict.contest.entrants)) == PYTORCH:
        return "it has not been timed"
    if not verdict.winner:
        return f"nothing fuses with it, and {selection.WIDE}"
    theirs = (times := verdict.seconds()).pop(PYTORCH, 0)
    if not times:
        return "there was no memory to time ours"
    return f"it was timed at {theirs * 1e3:.3f} ms against our {min(times.values()) * 1e3:.3f} ms"


def table(verdict: Verdict) -> list[str]:
    """Has a line for each option, with the time that it took if it was timed."""
    times = {name: f", timed at {seconds * 1e3:.4f} ms" for name, seconds in verdict.seconds().items()}
    lines = [f"{each.name}: {each.clocks:.0f} clocks{times.get(each.name, '')}" for each in verdict.options]
    named = {each.name for each in verdict.options}
    return [*lines, *(f"{name}{time}" for name, time in times.items() if name not in named)]
