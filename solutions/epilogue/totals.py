"""Plans totals.cu, which joins the partial results that a fused kernel leaves of a total."""

import itertools

import torch

from solutions.epilogue.chain import TOTAL_WORDS, Chain
from solutions.epilogue.source import source_of
from solutions.geometry import Layout, Machine, ceil_div, dense, round_up
from solutions.runtime import Plan
from solutions.runtime.structs import Call, Tensor

FILE = "epilogue/totals.cu"
THREADS, MOST_THREADS = 256, 512  # Of a block, and of one that has been widened to whole groups.
WIDEST_GROUP = 128  # Channels that a finish may reduce together.
BATCH = 8  # Partial results that a thread loads together.
MOST = 4  # Totals in one launch. Their batches must fit a thread's registers.
LEAST_OWN_PARTS = 16  # Of a thread, before another launch pays.


def group_of(finish: Chain, channels: int) -> int:
    """Counts the channels at each position of a finish that sees them in groups. For any other, it is 0."""
    groups = max((tensor.layout.size[2] for _, tensor in finish.outputs), default=1)
    return channels // groups if groups > 1 or finish.reduces_channels else 0


def _plan(kind: str, count: int, partial: Layout, target: Layout, machine: Machine, finish: Chain) -> Plan:
    """A block takes as many channels as leave each thread one batch, and in channels last at least a sector of them."""
    (_, c, length), last = partial.size, partial.channels_last
    lanes = 1 << (ceil_div(length // target.size[2], BATCH) - 1).bit_length()
    channels = min(1 << (c - 1).bit_length(), max(THREADS // lanes, 8 if last else 1))
    group = group_of(finish, c)
    lanes, channels = THREADS // channels, round_up(channels, group or 1)
    threads = channels * min(lanes, 1 << (MOST_THREADS // channels).bit_length() - 1)
    constants = {"kKind": list(TOTAL_WORDS).index(kind), "kThreads": threads, "kChannels": channels}
    constants |= {"kChannelsLast": last, "kBatch": BATCH, "kCount": count, "kGroup": group}
    call = Call(Tensor.of(partial.as_volume()), Tensor.of(target.as_volume()), machine.multiprocessors)
    fused = "" if finish.is_empty else source_of(Chain(), finish, "", Chain(), None)
    return Plan(FILE, torch.float32, machine, constants, None, call=call, fused=fused)


def plans(kind: str, partial: Layout, machine: Machine, count: int, finish: Chain) -> list[tuple[Plan, Layout]]:
    """Returns one or two launches for `count` totals, each with the layout of a total's target.

    The last target has one result for each sample and channel, unless there is a `finish` to run on those.
    """
    (n, c, length), words, last = partial.size, TOTAL_WORDS[kind], partial.channels_last
    channels = min(c, 8 if last else 1)
    useful = ceil_div(8 * machine.multiprocessors, n * ceil_div(c, channels))
    together = max(channels, group_of(finish, c) * THREADS // MOST_THREADS)
    pieces = min(useful, length // words * together // (THREADS * LEAST_OWN_PARTS))
    layouts = [partial, *[dense((n, c, pieces * words), last)] * (pieces > 1), dense((n, c, words), False)]
    steps = zip(itertools.pairwise(layouts), [*[Chain()] * (pieces > 1), finish], strict=True)
    return [(_plan(kind, count, *pair, machine, chain), pair[1]) for pair, chain in steps]
