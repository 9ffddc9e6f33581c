"""Plans totals.cu, which joins the partial results that a fused kernel leaves of a total."""

import itertools
from dataclasses import replace

import torch

from solutions.epilogue.chain import TOTAL_WORDS, Chain
from solutions.epilogue.source import source_of
from solutions.geometry import Layout, Machine, ceil_div, dense
from solutions.runtime import Plan
from solutions.runtime.structs import Call, Tensor

FILE = "epilogue/totals.cu"
THREADS = 256
BATCH = 8  # Partial results that a thread loads together.
MOST = 4  # Totals in one launch. Their batches must fit a thread's registers.
LEAST_OWN_PARTS = 16  # Of a thread, before another launch pays.


def _plan(kind: str, count: int, partial: Layout, target: Layout, machine: Machine) -> Plan:
    """A block takes as many channels as leave each thread one batch, and in channels last at least a sector of them."""
    (_, c, length), last = partial.size, partial.channels_last
    lanes = 1 << (ceil_div(length // target.size[2], BATCH) - 1).bit_length()
    channels = min(1 << (c - 1).bit_length(), max(THREADS // lanes, 8 if last else 1))
    constants = {"kKind": list(TOTAL_WORDS).index(kind), "kThreads": THREADS, "kChannels": channels}
    constants |= {"kChannelsLast": last, "kBatch": BATCH, "kCount": count}
    call = Call(Tensor.of(partial.as_volume()), Tensor.of(target.as_volume()), machine.multiprocessors)
    return Plan(FILE, torch.float32, machine, constants, None, call=call)


def plans(kind: str, partial: Layout, machine: Machine, count: int, finish: Chain) -> list[tuple[Plan, Layout]]:
    """Returns one or two launches for `count` totals, each with the layout of a total's target.

    The last target has one result for each sample and channel, unless there is a `finish` to run on those.
    """
    (n, c, length), words, last = partial.size, TOTAL_WORDS[kind], partial.channels_last
    channels = min(c, 8 if last else 1)
    useful = ceil_div(8 * machine.multiprocessors, n * ceil_div(c, channels))
    pieces = min(useful, length // words * channels // (THREADS * LEAST_OWN_PARTS))
    layouts = [partial, *[dense((n, c, pieces * words), last)] * (pieces > 1), dense((n, c, words), False)]
    *found, (plan, target) = ((_plan(kind, count, *pair, machine), pair[1]) for pair in itertools.pairwise(layouts))
    fused = "" if finish.is_empty else source_of(Chain(), finish, "", Chain(), None)
    return [*found, (replace(plan, fused=fused), target)]
