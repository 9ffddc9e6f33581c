"""Keeps samples and channels apart. An instance norm merges them, which no tensor in channels last can follow."""

from typing import Any

from torch import fx

from solutions.graph.nodes.editing import RESHAPES, Editor, Refused, arguments_of, aten, kind_of, tidy, value_of
from solutions.graph.nodes.lowering import LOWERINGS
from solutions.graph.nodes.pools import reduced_dims
from solutions.graph.nodes.rounding import IDENTITIES
from solutions.graph.nodes.values import is_number


def _before_merging(node: Any) -> fx.Node | None:
    """If the node is a view that makes one sample of all the channels, returns what it is a view of."""
    if kind_of(node) not in RESHAPES or value_of(node).dim() < 3 or value_of(node.args[0]).dim() < 3:
        return None
    samples, channels, *space = value_of(node.args[0]).shape
    return node.args[0] if samples != 1 and value_of(node).shape == (1, samples * channels, *space) else None


def _elementwise(node: Any, editor: Editor, shape: tuple[Any, ...]) -> None:
    def apart(given: fx.Node) -> fx.Node:
        if is_number(given) or value_of(given).numel() == 1:
            return given
        own = (1,) * (len(shape) - value_of(given).dim()) + value_of(given).shape
        if own[:2] != (1, shape[0] * shape[1]) or len(own) != len(shape):
            raise Refused("it does not vary by instance")
        source = _before_merging(given)
        return editor.reshaped(source or given, (*shape[:2], *own[2:]))

    arguments, keywords = fx.map_arg((node.args, node.kwargs), apart)
    editor.replace(node, editor.call(node.target, *arguments, **keywords))


def _reduction(node: Any, editor: Editor, source: fx.Node) -> None:
    if 1 in (dims := reduced_dims(node)) or dims == [0]:
        raise Refused("it does not reduce each instance over space")
    given = arguments_of(node) | {"dim": [dim for dim in dims if dim]}
    del given["input"]
    new = editor.call(node.target, source, given.pop("dim"), **given)
    for user in list(node.users) if kind_of(node) is aten.var_mean else ():
        editor.replace(user, editor.call(user.target, new, user.args[1]))
    if kind_of(node) is aten.sum:
        editor.replace(node, new)


def keep_samples_apart(graph: fx.Graph) -> None:
    """Moves each such view past the operators that follow it, until it meets the view that undoes it."""
    for node in list(graph.nodes):
        if not (source := next(filter(None, map(_before_merging, node.all_input_nodes)), None)):
            continue
        editor, kind = Editor(node), kind_of(node)
        try:
            if kind in RESHAPES and value_of(node) == value_of(source):
                node.replace_all_uses_with(source)
            elif kind in (*LOWERINGS, *IDENTITIES) and kind not in (aten._prelu_kernel, aten.alias, aten.detach):
                _elementwise(node, editor, value_of(source).shape)
            elif node.target in (aten.var_mean.correction, aten.sum.dim_IntList):
                _reduction(node, editor, source)
        except Refused:
            continue
    tidy(graph)
    graph.eliminate_dead_code()
