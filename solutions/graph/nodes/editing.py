"""Reads and edits a graph of ATen operators, each of whose nodes carries a fake tensor of its result."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx

from solutions.geometry import Arguments, Layout, Size, Window, windows_of
from solutions.geometry import Refused as Refused
from solutions.graph.nodes.values import Value, fake_of, is_number
from solutions.graph.nodes.values import layout_of as layout_of
from solutions.graph.nodes.values import value_of as value_of
from solutions.runtime import torch_private

aten: Any = torch.ops.aten
RESHAPES = aten.view, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze
PERMUTATIONS = aten.permute, aten.transpose, aten.t
VIEWS = *RESHAPES, *PERMUTATIONS
ALIASES = aten.alias, aten.detach  # Autograd saves a result as one.
CALLS = "source_fn_stack"  # Under this key, a node names the calls of the model's own code that it was traced from.
# Under these, it tells PyTorch's partitioner whether it may be worked out again, in which checkpoint, and its pass.
POLICY, CHECKPOINT, HALF = "recompute", "ac_graph_id", "partitioner_tag"
# The nodes of each graph that have been added or have lost users since it was last put in order.
_EDITED: WeakKeyDictionary[fx.Graph, list[fx.Node]] = WeakKeyDictionary()


def kind_of(node: Any) -> Any:
    """Returns the node's operator without its overload, or None if it calls no operator."""
    return getattr(node.target, "overloadpacket", None)


def base_of(node: Any) -> Any:
    """Returns the node that this one is a view of, or else itself."""
    return base_of(node.args[0]) if kind_of(node) in VIEWS else node


def name_of(node: fx.Node) -> str:
    return kind_of(node).__name__.strip("_") if kind_of(node) else node.op


def arguments_of(node: Any) -> dict[str, Any]:
    """Returns all of an operator's arguments by name, its defaults included."""
    return node.normalized_arguments(None, normalize_to_only_use_kwargs=True).kwargs


def understood(node: Any, names: str) -> dict[str, Any]:
    """Returns an operator's arguments by name. Raises Refused if one that `names` does not list is off its default."""
    given, known = arguments_of(node), {"input", *names.split()}
    for name, default in torch_private.defaults_of(node.target).items():
        if name not in known and given.get(name, default) != default:
            raise Refused(f"its argument {name} is {given[name]}")
    for name in known - {"input"}:
        if any(isinstance(each, fx.Node) and is_number(each) for each in torch_private.leaves(given.get(name))):
            raise Refused(f"its argument {name} may change")
    return given


def fitted(a: Arguments, extents: Sequence[int], kernel: Sequence[int] = ()) -> tuple[Window, ...]:
    """Returns a layer's windows, or refuses settings that PyTorch's tracer has let through and our operators do not."""
    try:
        return windows_of(a, extents, kernel)
    except ValueError as error:
        raise Refused(str(error)) from None


def symbols_in(graph: fx.Graph) -> dict[Any, fx.Node]:
    """Maps each symbol to the input that brings its value."""
    numbers = (node for node in graph.find_nodes(op="placeholder") if isinstance(node.meta.get("val"), torch.SymInt))
    return {symbol: node for node in numbers for symbol in torch_private.symbols_of(fake_of(node))}


def note_edited(*nodes: fx.Node) -> None:
    for node in nodes:
        _EDITED.setdefault(node.graph, []).append(node)


class Editor:
    """Adds nodes before `place`. Those that need later nodes are put in order by `tidy`."""

    def __init__(self, place: fx.Node) -> None:
        self.place = place

    def call(self, operator: Any, *arguments: Any, **keywords: Any) -> fx.Node:
        arguments, keywords = fx.node.map_aggregate((arguments, keywords), self._argument)  # type: ignore[assignment]
        with self.place.graph.inserting_before(self.place):
            note_edited(node := self.place.graph.call_function(operator, arguments, keywords))
        inherited = POLICY, CHECKPOINT, HALF, *[CALLS] * (kind_of(self.place) is not aten.convolution)
        node.meta |= {key: self.place.meta[key] for key in inherited if key in self.place.meta}
        return self.trace(node)

    def trace(self, node: Any) -> fx.Node:
        """Gives the node the fake tensor that its inputs now lead to."""
        given, named = fx.map_arg((node.args, node.kwargs), fake_of)
        values = (each.meta.get("val") for each in self.place.graph.nodes)
        with torch_private.as_traced(next(each.fake_mode for each in values if hasattr(each, "fake_mode"))):
            node.meta["val"] = node.target(*given, **named)
        node.meta.pop("value", None)
        return node

    def _argument(self, given: Any) -> Any:
        if not isinstance(given, Size):
            return given
        return self._evaluated(math.prod((factor.expression for factor in given.factors), start=given.coefficient))

    def size(self, traced: torch.SymInt) -> fx.Node | int:
        """Works an open size out from the graph's inputs."""
        expression = torch_private.expression_of(traced)
        return int(expression) if expression.is_Integer else self._evaluated(expression)

    def _evaluated(self, expression: Any) -> fx.Node:
        graph, symbols = self.place.graph, symbols_in(self.place.graph)
        proxies = {symbol: fx.Proxy(node, fx.proxy.GraphAppendingTracer(graph)) for symbol, node in symbols.items()}
        last = self.place.prev
        with graph.inserting_before(self.place):
            node = torch_private.worked_out(expression, proxies).node
        while (last := last.next) is not self.place:  # The partitioner needs the value of each step.
            last.meta["val"] = last.target(*fx.map_arg(last.args, fake_of))  # type: ignore[operator]
            note_edited(last)
        return node

    def reshaped(self, node: fx.Node, size: Sequence[int]) -> fx.Node:
        return node if value_of(node).shape == tuple(size) else self.call(aten.reshape.default, node, list(size))

    def permuted(self, node: fx.Node, order: Sequence[int]) -> fx.Node:
        return node if list(order) == sorted(order) else self.call(aten.permute.default, node, list(order))

    def converted(self, node: fx.Node, dtype: torch.dtype, device: torch.device) -> fx.Node:
        fits = (value_of(node).dtype, value_of(node).device) == (dtype, device)
        return node if fits else self.call(aten._to_copy.default, node, dtype=dtype, device=device)

    def empty(self, size: Sequence[Any], like: Value) -> fx.Node:
        kind = {"dtype": like.dtype, "device": like.device}
        return self.call(aten.empty_strided.default, list(size), list(like.strides), **kind)

    def laid_out(self, node: fx.Node, layout: Layout) -> fx.Node:
        if layout_of(node).has_strides_of(layout):
            return node
        room = self.call(aten.new_empty_strided.default, node, list(layout.size), list(layout.stride))
        return self.call(aten.copy.default, room, node)

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """Gives `new` the shape, type and strides of `old`, on which later views count, and then its users."""
        wanted = value_of(old)
        new = self.converted(self.reshaped(new, wanted.shape), wanted.dtype, wanted.device)
        old.replace_all_uses_with(self.laid_out(new, layout_of(old)))
        note_edited(old)


def laid_out_from(node: Any) -> fx.Node | None:
    """Takes either of the nodes that `Editor.laid_out` adds, and returns the one that it was given."""
    room = node.args[0] if kind_of(node) is aten.copy else node
    if kind_of(room) is not aten.new_empty_strided or room.kwargs or len(room.users) != 1:
        return None
    (copy,), source = room.users, room.args[0]
    copies = kind_of(copy) is aten.copy and copy.args == (room, source)
    return source if copies and value_of(room).shape == value_of(source).shape else None


def rewrite_each(graph: fx.Graph, kinds: Container[Any], rewrite: Callable[[Any], None]) -> None:
    """Offers `rewrite` each node of these kinds, and leaves those that it refuses."""
    for node in [node for node in graph.nodes if kind_of(node) in kinds]:
        with contextlib.suppress(Refused):
            rewrite(node)


def _sort(first: fx.Node, last: fx.Node) -> None:
    """Moves each node between these two that has come before one of its inputs to just after that."""
    before, node = first.prev, first
    placed: dict[fx.Node, None] = {}
    waiting: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    while node.op != "output" and (waiting or node <= last):
        ready, node = [node], node.next
        while ready:
            own = ready.pop()
            if missing := next((each for each in own.all_input_nodes if each >= first and each not in placed), None):
                waiting[missing].append(own)
            else:
                placed[own] = None
                ready += reversed(waiting.pop(own, []))
    for node in placed:
        if before.next is not node:
            before.append(node)
        before = node


def tidy(graph: fx.Graph) -> None:
    """Puts the edited nodes in order, and drops those that nothing uses. It looks at no others than it must."""
    if edited := [node for node in _EDITED.pop(graph, []) if not torch_private.is_erased(node)]:
        _sort(min(edited), max(edited))
    while edited:
        node = edited.pop()
        if not (torch_private.is_erased(node) or node.users or node.is_impure()):
            edited += node.all_input_nodes
            graph.erase_node(node)


def tidy_all(graph: fx.Graph) -> None:
    note_edited(*graph.nodes)
    tidy(graph)
