"""Plans totals.cu, which joins the partial results that a fused kernel leaves of a total over space."""

import torch

from solutions.epilogue.chain import TOTAL_WORDS
from solutions.geometry import Layout, Machine, ceil_div, dense
from solutions.runtime import Plan
from solutions.runtime.structs import Call, Tensor

THREADS = 256
LEAST_OWN_PARTS = 16  # Of a thread, before another launch pays.


def plans(kind: str, partial: Layout, machine: Machine) -> list[tuple[Plan, Layout]]:
    """Returns one or two launches, each with its target. The last target has one result for each sample and channel."""
    (n, c, length), words, last = partial.size, TOTAL_WORDS[kind], partial.channels_last
    channels = min(1 << (c - 1).bit_length(), 32 if last else 8)
    constants = {"kKind": list(TOTAL_WORDS).index(kind), "kThreads": THREADS, "kChannels": channels}
    constants |= {"kChannelsLast": last}
    useful = ceil_div(8 * machine.multiprocessors, n * ceil_div(c, channels))
    pieces, found = min(useful, length // words * channels // (THREADS * LEAST_OWN_PARTS)), []
    for target in [dense((n, c, pieces * words), last)] * (pieces > 1) + [dense((n, c, words), False)]:
        call = Call(Tensor.of(partial.as_volume()), Tensor.of(target.as_volume()), machine.multiprocessors)
        found.append((Plan("epilogue/totals.cu", torch.float32, machine, constants, None, call=call), target))
        partial = target
    return found
