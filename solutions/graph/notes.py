"""Words the lines of the report: what a block took in, what it became, and what it left."""

import operator
import re
from typing import Any

from torch import fx

from solutions.geometry import Size
from solutions.graph.candidates.blocks import Candidate, is_convolution
from solutions.graph.candidates.regions import IDENTITIES
from solutions.graph.canonical.pool_gradients import PLANNED
from solutions.graph.nodes.editing import (
    VIEWS,
    kind_of,
    name_of,
    value_of,
)
from solutions.graph.nodes.padding import pads_space
from solutions.graph.report import Note, called_as
from solutions.ops.concatenation import CONCATENATED
from solutions.ops.fused import FUSED
from solutions.ops.resampling import RESAMPLINGS
from solutions.runtime import Plan


def input_label(node: Any) -> str:
    return label_of(node.args[0])


def label_of(source: fx.Node) -> str:
    x = value_of(source)
    sizes = (f"{example}{'*' * isinstance(size, Size)}" for size, example in zip(x.shape, x.example, strict=True))
    return f"on {'x'.join(sizes)} {str(x.dtype).removeprefix('torch.')}"


def _became(plans: list[Plan]) -> str:
    return f" became {' and '.join(dict.fromkeys(plan.name for plan in plans))}"


def in_other_kernels(note: Note, plans: list[Plan]) -> Note:
    return note._replace(text=re.sub(" became [^;]*", _became(plans), note.text))


def describe(candidate: Candidate, plans: list[Plan]) -> str:
    nodes = dict.fromkeys(
        node.all_input_nodes[0] if node.target is operator.getitem else node for node in candidate.nodes
    )
    named = [name_of(node) for node in nodes if kind_of(node) not in (*VIEWS, *IDENTITIES, None)]
    named += ["cat"] * any(stored.part for stored in candidate.region.results)
    text = f"{', '.join(named) or 'copy'}{_became(plans)}"
    left = {f"{called_as(n)} ({why})": None for n, why in candidate.left.items() if not _ends_chains(n)}
    return text + f"; left out: {', '.join(left)}" * bool(left)


def _ends_chains(node: fx.Node) -> bool:
    if pads_space(node):
        return all(map(_ends_chains, node.users))
    ours = node.target in (FUSED, CONCATENATED, *RESAMPLINGS) or PLANNED in node.meta
    return ours or node.op == "output" or is_convolution(node)


def left_to_pytorch(title: Note, reason: object) -> Note:
    return title._replace(text=f"{title.text}: left to PyTorch ({reason})")
