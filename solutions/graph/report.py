"""Says what became of a model's graphs, in the words of the model's own code."""

import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from solutions.graph.nodes.editing import CALLS, aten, kind_of, name_of, value_of
from solutions.graph.nodes.slices import owner_of
from solutions.graph.nodes.values import Value, is_number
from solutions.ops.concatenation import PART

MOST_NAMED = 6  # Of the functions that are left to PyTorch.
COPIES = aten.copy, aten._to_copy, aten.clone, aten.new_empty_strided
NOTHING_YET = (
    "It is fused, but has not run a convolution or a pool on a GPU yet. A part that you call alone needs its own fuse."
)
_LAST_PARTS = re.compile(r"(^|\.)(parametrizations\..*|[^.]*)$")  # What a parameter's name has beyond its layer's.
REPORTS: Any = WeakIdKeyDictionary()  # For each parameter, the report of every compiler that has read it.


class Note(NamedTuple):
    """What became of one convolution or pool."""

    weight: fx.Node | None
    text: str
    role: str = ""  # What it does in a backward pass.
    is_ours: bool = False
    saved_seconds: float = 0  # Against PyTorch's kernels, where both were timed.

    @property
    def line(self) -> str:
        return f"({self.role}) {self.text}" if self.role else self.text


class Tally(NamedTuple):
    taken: int
    layers: int
    taken_backward: int
    backward: int
    saved_seconds: float
    left: Counter[str]  # The bytes that each function writes.


def called_as(node: fx.Node) -> str:
    """Names the function or the layer whose call this node is a part of."""
    if node.target is PART:
        return "cat"
    # After a write, the tracer takes a slice again as a part of each call that reads it.
    if not (calls := node.meta.get(CALLS)) or kind_of(node) in (aten.slice, aten.select):
        return "copy" if kind_of(node) in COPIES else name_of(node)
    return getattr(target := calls[-1][1], "__name__", str(target)).strip("_")


def _left(graph: fx.Graph) -> Counter[str]:
    """A call that was traced to several operators counts its largest result."""
    largest: dict[tuple[str, str], int] = {}
    for node in graph.nodes:
        theirs = node.target is PART or getattr(node.target, "namespace", "kernelgauge") != "kernelgauge"
        if theirs and owner_of(node) is node and not is_number(node):
            values = value if isinstance(value := value_of(node), list) else [value]
            call = called_as(node), node.meta.get(CALLS, [[node.name]])[-1][0]
            largest[call] = max([largest.get(call, 0), *(each.nbytes for each in values if isinstance(each, Value))])
    found = Counter[str]()
    for (name, _), nbytes in largest.items():
        found[name] += nbytes
    return found


def parameters_of(graphs: Sequence[fx.Graph], inputs: Sequence[Any]) -> dict[str, Any]:
    """Maps each node's name to the parameter that it is first made of, as by a cast or a weight norm.

    The inputs are the first graph's. A backward graph knows what was saved by the same names.
    """
    names = [node.name for node in graphs[0].find_nodes(op="placeholder")]
    given = zip(names, inputs, strict=True) if len(names) == len(inputs) else ()
    found = {name: each for name, each in given if isinstance(each, torch.nn.Parameter)}
    for node in (node for graph in graphs for node in graph.nodes):
        if source := next((each.name for each in node.all_input_nodes if each.name in found), None):
            found.setdefault(node.name, found[source])
    return found


def _no_weights() -> None:
    return None


@dataclass(eq=False)
class Report:
    lines: list[tuple[Callable[[], Any], str]] = field(default_factory=list)  # Each has its weights, held weakly.
    tallies: dict[Any, Tally] = field(default_factory=dict)  # Of the newest graph of each place in the code.

    def watch(self, inputs: Iterable[Any]) -> None:
        for each in inputs:
            if isinstance(each, torch.nn.Parameter):
                REPORTS.setdefault(each, {})[self] = None

    def remark(self, text: str) -> None:
        """Adds a line about a whole graph, unless it is there."""
        if (line := (_no_weights, text)) not in self.lines:
            self.lines.append(line)

    def add(self, place: Any, graphs: Sequence[fx.Graph], notes: Sequence[Note], parameters: Mapping[str, Any]) -> None:
        """Takes the rewritten graphs of a call, and what `parameters_of` has found in them as they were traced."""
        for note in notes:
            weight = note.weight and parameters.get(note.weight.name)
            self.lines.append((_no_weights if weight is None else weakref.ref(weight), note.line))
        counts = [_counts([note for note in notes if bool(note.role) == backward]) for backward in (False, True)]
        left = sum(map(_left, graphs), Counter[str]())
        self.tallies[place] = Tally(*counts[0], *counts[1], sum(note.saved_seconds for note in notes), left)


def _counts(notes: Sequence[Note]) -> tuple[int, int]:
    """Counts the passes that are wholly ours, and all of them."""
    passes = {(note.weight, note.role) for note in notes if note.weight}
    return len(passes - {(note.weight, note.role) for note in notes if not note.is_ours}), len(passes)


def _summary(tallies: Sequence[Tally]) -> list[str]:
    taken, layers, ours, backward, saved = (sum(getattr(each, name) for each in tallies) for name in Tally._fields[:5])
    gradients = f" and {ours} of their {backward} backward passes" if backward else ""
    timed = f", which were timed at {saved * 1e3:.3f} ms a call less than PyTorch's" if saved > 0 else ""
    left = sum((each.left for each in tallies), Counter[str]()).most_common(MOST_NAMED)
    rest = ", ".join(f"{name} ({nbytes / 1e6:.3g} MB)" for name, nbytes in left) or "nothing"
    return [
        f"{taken} of {layers} convolutions{gradients} run our kernels{timed}.",
        f"Left to PyTorch, by size: {rest}.",
        "",
    ]


def lines_of(model: torch.nn.Module, own: Iterable[Report]) -> list[str]:
    """Returns a summary, and then a line for each convolution and pool of each graph that has read the model."""
    names = {id(each): _LAST_PARTS.sub("", name) for name, each in model.named_parameters()}
    reports = dict.fromkeys(own)
    for parameter in model.parameters():
        reports |= REPORTS.get(parameter, {})
    layers = ((names.get(id(weight()), "(a graph)"), text) for each in reports for weight, text in each.lines)
    if not (lines := [f"{name or '(the model)'} {text}" for name, text in layers]):
        return [NOTHING_YET] * bool(reports)
    return [*_summary([tally for each in reports for tally in each.tallies.values()]), *lines]
