"""Breaks norms and other composite operators into the elementwise operators and reductions that chains are made of."""

import functools
import itertools
import operator
from typing import Any

import torch
from torch import fx

from solutions.graph.canonical import normalization
from solutions.graph.canonical.gradients import convolution_backward
from solutions.graph.canonical.norms import decompose_running_norms
from solutions.graph.capture.strided import anchor_strided_views
from solutions.graph.nodes.editing import (
    Editor,
    Refused,
    aten,
    kind_of,
    rewrite_each,
    tidy,
    tidy_all,
    understood,
    value_of,
)
from solutions.graph.nodes.lowering import LOWERINGS
from solutions.graph.nodes.passes import BACKWARD
from solutions.graph.nodes.pools import simplify_pools
from solutions.graph.nodes.slices import is_exposed
from solutions.graph.nodes.values import fake_of
from solutions.runtime import torch_private

COMPOSITES = """
    native_batch_norm cudnn_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional native_group_norm
    native_layer_norm _fused_rms_norm _softmax _log_softmax logsumexp linalg_vector_norm log_sigmoid_forward celu
    hardshrink softshrink addcmul addcdiv lerp nan_to_num logit isinf std std_mean aminmax nansum glu
    native_batch_norm_backward cudnn_batch_norm_backward native_group_norm_backward native_layer_norm_backward
    _fused_rms_norm_backward _softmax_backward_data _log_softmax_backward_data native_dropout_backward
    threshold_backward leaky_relu_backward _prelu_kernel_backward elu_backward silu_backward mish_backward
    hardtanh_backward hardswish_backward hardsigmoid_backward sigmoid_backward tanh_backward softplus_backward
    log_sigmoid_backward logit_backward hardshrink_backward softshrink_backward glu_backward
"""
BROADCASTING = LOWERINGS.keys() - {aten._prelu_kernel, aten.gelu_backward}
EXTREMES = {aten.max: aten.amax.default, aten.min: aten.amin.default}
SIZES = aten.sym_size, aten.sym_numel, aten.sym_stride, aten.sym_storage_offset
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


def _silu_backward(dy: Any, x: Any) -> Any:
    """A chain's sigmoid takes half the instructions of a quotient."""
    sigmoid = (x := x.to(torch.promote_types(x.dtype, torch.float32))).sigmoid()
    return (dy * (sigmoid * (1 + x * (1 - sigmoid)))).to(dy.dtype)


@functools.cache
def table() -> dict[Any, Any]:
    found = torch_private.decompositions([getattr(aten, name) for name in COMPOSITES.split()])
    assert not any(each.overloadpacket in LOWERINGS for each in found)
    found |= normalization.decompositions(found) | {aten.silu_backward.default: _silu_backward}
    return found | {aten.rrelu_with_noise_functional.default: _rrelu, BACKWARD: convolution_backward}


def _plain_extreme(node: Any) -> None:
    """Makes a plain reduction of a maximum or minimum of a whole tensor, or of one whose indices nothing reads."""
    editor, plain, given = Editor(node), EXTREMES[kind_of(node)], understood(node, "dim keepdim")
    if node.target is kind_of(node).default:
        editor.replace(node, editor.call(plain, node.args[0], []))
    elif "dim" in given and all(user.target is operator.getitem and user.args[1] == 0 for user in node.users):
        for user in node.users:
            editor.replace(user, editor.call(plain, node.args[0], [given["dim"]], given["keepdim"]))


def _unexpanded(node: Any) -> fx.Node:
    """Only an operand of the same rank stands in, since a rank of 0 changes how types are promoted."""
    same = kind_of(node) is aten.expand and value_of(node.args[0]).dim() == value_of(node).dim()
    return _unexpanded(node.args[0]) if same else node


def _drop_expansions(node: Any) -> None:
    """A chain cannot hold a view that repeats its values, and an operator that broadcasts needs none."""
    if any(_unexpanded(each) is not each for each in node.all_input_nodes):
        editor, (arguments, keywords) = Editor(node), fx.map_arg((node.args, node.kwargs), _unexpanded)
        if value_of(new := editor.call(node.target, *arguments, **keywords)).shape == value_of(node).shape:
            editor.replace(node, new)


def _plain_copy(node: Any) -> None:
    """Makes a clone of a copy that changes nothing. Autograd makes those after an activation in place on a view."""
    understood(node, "src non_blocking")
    editor, source = Editor(node), node.args[1]
    if isinstance(source, fx.Node) and value_of(source) == value_of(node) and not is_exposed(node):
        editor.replace(node, editor.call(aten.clone.default, source))


def drop_plain_copies(graph: fx.Graph) -> None:
    rewrite_each(graph, [aten.copy], _plain_copy)
    tidy(graph)


def _plain_cast(node: Any) -> None:
    (editor := Editor(node)).replace(node, editor.call(aten._to_copy.default, node.args[0], dtype=node.args[1]))


def use_plain_casts(graph: fx.Graph) -> None:
    """The tracer puts casts of its own around each operator that takes a Python float which may change."""
    rewrite_each(graph, [torch.ops.prims.convert_element_type], _plain_cast)


def _free_constant(node: Any) -> None:
    """A tensor that takes only its shape or type from another would otherwise count as a user of that one's values."""
    result, given = value_of(node), understood(node, "size fill_value dtype layout device pin_memory memory_format")
    if fake_of(node).layout != torch.strided or given["pin_memory"]:
        raise Refused("it is sparse or pinned")
    editor, kind = Editor(node), {"dtype": result.dtype, "device": result.device}
    number = given.get("fill_value", FILLED[kind_of(node)])
    editor.replace(node, editor.call(aten.full.default, list(result.shape), number, **kind))


def _typed_draw(node: Any) -> None:
    """On a GPU, Inductor gives truth values for this operator, whatever its type. What reads them expects that type."""
    editor = Editor(node)
    drawn = editor.call(node.target, *node.args, **node.kwargs)
    editor.replace(node, editor.call(aten._to_copy.default, drawn, dtype=value_of(node).dtype))
    node.graph.erase_node(node)


def _spelled_out_mish(node: Any) -> None:
    """Older detectors write `x * tanh(softplus(x))`, which takes over twice the instructions of the one function."""
    for x, gate in itertools.permutations(node.all_input_nodes, 2):
        is_gate = kind_of(gate) is aten.tanh and kind_of(inner := gate.all_input_nodes[0]) is aten.softplus
        if is_gate and understood(inner, "")["input"] is x and len(gate.users) == len(inner.users) == 1:
            (editor := Editor(node)).replace(node, editor.call(aten.mish.default, x))


def _free_size(node: Any) -> None:
    """A node that asks a tensor for its size would otherwise count as a user of its values."""
    node.replace_all_uses_with(Editor(node).size(fake_of(node)))


def simplify(graph: fx.Graph) -> None:
    rewrite_each(graph, SIZES, _free_size)
    graph.eliminate_dead_code()
    decompose_running_norms(graph)
    anchor_strided_views(graph)
    rewrite_each(graph, EXTREMES, _plain_extreme)
    simplify_pools(graph)
    rewrite_each(graph, BROADCASTING, _drop_expansions)
    rewrite_each(graph, [aten.mul], _spelled_out_mish)
    drop_plain_copies(graph)
    rewrite_each(graph, FILLED, _free_constant)
    rewrite_each(graph, [aten.bernoulli], _typed_draw)
    tidy_all(graph)
