"""Breaks norms and other composite operators into the elementwise operators and reductions that chains are made of."""

import functools
import operator
from typing import Any

from torch import fx

from solutions.graph.editing import Editor, arguments_of, aten, kind_of, tidy, value_of
from solutions.graph.lowering import LOWERINGS
from solutions.graph.norms import decompose_running_norms
from solutions.graph.pools import simplify_pools
from solutions.graph.slices import anchor_strided_views
from solutions.runtime import torch_private

COMPOSITES = """
    native_batch_norm cudnn_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional native_group_norm
    native_layer_norm _fused_rms_norm _softmax _log_softmax logsumexp linalg_vector_norm log_sigmoid_forward celu
    hardshrink softshrink addcmul addcdiv lerp nan_to_num logit isinf std std_mean aminmax nansum glu
"""
BROADCASTING = LOWERINGS.keys() - {aten._prelu_kernel}
FILLED = {
    aten.new_zeros: 0,
    aten.zeros_like: 0,
    aten.new_ones: 1,
    aten.ones_like: 1,
    aten.new_full: 0,
    aten.full_like: 0,
}


def _rrelu(
    x: Any, noise: Any, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, _: Any = None
) -> Any:
    """In eval mode it draws nothing."""
    return NotImplemented if training else (aten.leaky_relu(x, (lower + upper) / 2), noise)


@functools.cache
def table() -> dict[Any, Any]:
    found = torch_private.decompositions([getattr(aten, name) for name in COMPOSITES.split()])
    assert not any(each.overloadpacket in LOWERINGS for each in found)
    return found | {aten.rrelu_with_noise_functional.default: _rrelu}


def _plain_extremes(graph: fx.Graph) -> None:
    """Makes a plain reduction of each maximum or minimum of a whole tensor, or whose indices nothing reads."""
    for kind, plain in ((aten.max, aten.amax.default), (aten.min, aten.amin.default)):
        for node in graph.find_nodes(op="call_function", target=kind.default):
            (editor := Editor(node)).replace(node, editor.call(plain, node.args[0], []))
        for node in graph.find_nodes(op="call_function", target=kind.dim):
            if all(user.target is operator.getitem and user.args[1] == 0 for user in node.users):
                editor, (x, dim, *rest) = Editor(node), node.args
                for user in node.users:
                    editor.replace(user, editor.call(plain, x, [dim], *rest, **node.kwargs))


def _unexpanded(node: Any) -> fx.Node:
    """Only an operand of the same rank stands in, since a rank of 0 changes how types are promoted."""
    same = kind_of(node) is aten.expand and value_of(node.args[0]).dim() == value_of(node).dim()
    return _unexpanded(node.args[0]) if same else node


def _drop_expansions(graph: fx.Graph) -> None:
    """A chain cannot hold a view that repeats its values, and an operator that broadcasts needs none."""
    for node in [node for node in graph.nodes if kind_of(node) in BROADCASTING]:
        if any(_unexpanded(each) is not each for each in node.all_input_nodes):
            editor, (arguments, keywords) = Editor(node), fx.map_arg((node.args, node.kwargs), _unexpanded)
            if value_of(new := editor.call(node.target, *arguments, **keywords)).shape == value_of(node).shape:
                editor.replace(node, new)


def _free_constants(graph: fx.Graph) -> None:
    """A tensor that takes only its shape or type from another would otherwise count as a user of that one's values."""
    for node in [node for node in graph.nodes if kind_of(node) in FILLED]:
        result, number = value_of(node), arguments_of(node).get("fill_value", FILLED[kind_of(node)])
        editor, kind = Editor(node), {"dtype": result.dtype, "device": result.device}
        editor.replace(node, editor.call(aten.full.default, list(result.shape), number, **kind))


def simplify(graph: fx.Graph) -> None:
    decompose_running_norms(graph)
    anchor_strided_views(graph)
    _plain_extremes(graph)
    simplify_pools(graph)
    _drop_expansions(graph)
    _free_constants(graph)
    tidy(graph)
