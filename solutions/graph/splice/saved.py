"""Readies what a forward pass has saved, for a backward pass that writes over some of it and counts on its strides."""

import functools
from typing import Any

from torch import fx

from solutions.geometry import Layout, factors_in, filled
from solutions.graph.nodes.editing import layout_of, symbols_in, value_of
from solutions.graph.nodes.slices import owner_of
from solutions.graph.nodes.values import Value
from solutions.graph.splice.buffers import OVERWRITE
from solutions.runtime import torch_private

MOST_SIZES = 256  # Whose layouts are remembered.


class Saved:
    """It takes the backward pass as it was rewritten."""

    def __init__(self, backward: fx.Graph) -> None:
        places = {node: place for place, node in enumerate(backward.find_nodes(op="placeholder"))}
        calls: list[Any] = [node for node in backward.nodes if OVERWRITE in node.meta]
        overwritten = {owner_of(call.args[3][call.meta[OVERWRITE].operand]) for call in calls}
        self._overwritten = [place for node, place in places.items() if node in overwritten]
        self._symbols = {symbol: places[node] for symbol, node in symbols_in(backward).items()}
        tensors = (node for node in places if "val" in node.meta and isinstance(value_of(node), Value))
        self._open = tuple((places[node], layout_of(node)) for node in tensors if not value_of(node).is_contiguous())
        self._layouts = functools.lru_cache(MOST_SIZES)(self._layouts_for)

    def _layouts_for(self, *numbers: int) -> tuple[tuple[int, Layout], ...]:
        point = dict(zip(self._symbols, numbers, strict=True))
        sizes = {each.text: torch_private.worked_out(each.expression, point) for each in factors_in(self._open)}
        return filled(self._open, sizes)

    def ready(self, values: list[Any]) -> list[Any]:
        """A graph that is kept needs its tensors again.

        A hook that offloads a tensor may bring it back contiguous, and Inductor may fill the gaps of a view.
        """
        for place in self._overwritten if torch_private.keeps_graph() else ():
            values[place] = values[place].clone()
        for place, layout in self._layouts(*(values[place] for place in self._symbols.values())):
            values[place] = layout.restored(values[place])
        return values
