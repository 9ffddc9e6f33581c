"""What a rewrite has made of a graph, and the switch that prints how it chose."""

import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from solutions.graph.choice import timing
from solutions.graph.report import Note
from solutions.ops.fused import BLOCKS
from solutions.ops.repertoire import Repertoire
from solutions.runtime import Plan
from solutions.runtime.contest import Contest
from solutions.runtime.kernel import Builder

EXPLAIN = "KERNELGAUGE_EXPLAIN"
NOTE = "note"  # Under this key, the call of a block has the place of its note.


class Rewritten(NamedTuple):
    notes: list[Note]
    plans: list[Plan]
    blocks: list[Repertoire]
    verdicts: list[tuple[Note, timing.Verdict]]
    ahead: Builder | None
    layers: int  # The convolutions and their gradients, as the graph had them.

    def add(self, call: Any, plans: Iterable[Plan], note: Note) -> None:
        """Takes the call of a block that has been spliced in."""
        call.meta[NOTE] = len(self.notes)
        self.notes.append(note)
        self.plans.extend(plans)
        self.blocks.append(BLOCKS[call.args[-1]])

    @property
    def contests(self) -> list[Contest]:
        """Lists those that have yet to be held."""
        return [each.contest for _, each in self.verdicts if each.is_open]


def explain(found: Rewritten) -> None:
    """Prints each block's plans and times if the switch is set, and at 2 or more its source too."""
    if not (switch := os.environ.get(EXPLAIN, "").lstrip("0")):
        return
    for note, verdict in found.verdicts:
        print(note.line, *timing.table(verdict), sep="\n  ", file=sys.stderr)
        if verdict.option and switch != "1":
            print(verdict.option.choice.offer.plan().source(), file=sys.stderr)
