"""Keeps what lies between two convolutions in channels last, which their kernels and cuDNN's read best.

Only operators that give the same values on any strides see the new ones. All others, and the graph's results, get the
strides that they were traced with.
"""

import itertools
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from solutions.geometry import Layout, filled, last_format
from solutions.graph.nodes import pools
from solutions.graph.nodes.editing import VIEWS, Editor, arguments_of, aten, kind_of, layout_of, tidy, value_of
from solutions.graph.nodes.lowering import LOWERINGS
from solutions.graph.nodes.passes import BACKWARD
from solutions.graph.nodes.rounding import IDENTITIES, MOMENTS
from solutions.graph.nodes.slices import SPLITS, STRIDED, is_exposed, owner_of
from solutions.graph.nodes.values import Value, fake_of
from solutions.ops.resampling import RESAMPLE

LEAST_CHANNELS, CHANNEL_UNIT = 16, 8  # With others, a position's channels are no whole vectors.
_OTHERS = """
    convolution convolution_backward cat slice select expand constant_pad_nd native_dropout _unsafe_index
    _unsafe_index_put avg_pool2d_backward avg_pool3d_backward slice_backward
    reflection_pad2d replication_pad2d reflection_pad3d replication_pad3d
    upsample_nearest2d upsample_nearest3d upsample_nearest2d_backward upsample_nearest3d_backward
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward _adaptive_avg_pool2d_backward
    _native_batch_norm_legit_no_training sym_size
"""
INDIFFERENT = {*LOWERINGS, *IDENTITIES, *VIEWS, *SPLITS, *MOMENTS, *pools.KINDS, *pools.REDUCTIONS}
INDIFFERENT |= {RESAMPLE.overloadpacket, *(getattr(aten, name) for name in _OTHERS.split())}


def is_indifferent(node: Any) -> bool:
    pools_by_offsets = "_low_memory_max_pool" in str(node.target)  # Those of `max_pools_that_save_bytes`.
    known = kind_of(node) in INDIFFERENT or node.target is operator.getitem or pools_by_offsets
    return known and node.target is not aten.view.dtype


def _roles(graph: fx.Graph, free: Collection[fx.Node]) -> tuple[set[fx.Node], set[fx.Node]]:
    """Returns the nodes that count on their inputs' strides, and those whose values reach a convolution."""
    fixed, feeding = set[fx.Node](), set(free)
    for node in reversed(graph.nodes):
        if not is_indifferent(node) or (owner_of(node) is not node and not fixed.isdisjoint(node.users)):
            fixed.add(node)
        elif kind_of(node) in (aten.convolution, aten.convolution_backward):
            feeding.update(node.args[: 1 + (node.target is BACKWARD)])
        elif node in feeding:
            feeding.update(node.all_input_nodes)
    return fixed, feeding


def _is_image(node: fx.Node) -> bool:
    if not isinstance(value := value_of(node), Value) or value.dim() not in (4, 5):
        return False
    channels = value.shape[1]
    return channels % CHANNEL_UNIT == 0 and channels >= LEAST_CHANNELS and any(size != 1 for size in value.shape[2:])


def _is_last(node: fx.Node) -> bool:
    return _is_image(node) and layout_of(node).channels_last


def _should_be_last(node: fx.Node) -> bool:
    given = node.all_input_nodes[0].all_input_nodes if node.target is operator.getitem else node.all_input_nodes
    follows = kind_of(node) is aten.convolution or any(map(_is_last, given))
    return follows and owner_of(node) is node and _is_image(node) and not _is_last(node)


def _is_private(node: fx.Node) -> bool:
    """Says whether no caller has the tensor. One who has may write to it, while a copy of it must not change."""
    owner = owner_of(node)
    return owner.op == "call_function" and kind_of(owner) is not aten.copy_ and not is_exposed(owner)


def _traced_again(node: Any) -> None:
    if kind_of(node) in (aten.view, aten._unsafe_view) and not value_of(node.args[0]).has_view(value_of(node).shape):
        node.update_arg(0, Editor(node).call(aten.clone.default, node.args[0], memory_format=torch.contiguous_format))
    Editor(node).trace(node)


def _passes_for_last(node: fx.Node) -> bool:
    """PyTorch goes by the strides of dimensions of one element too, which a view of a single sample can leave small."""
    size, stride, _ = filled(layout_of(node))
    pairs = itertools.pairwise((1, *reversed(range(2, len(size))), 0))
    return layout_of(node).channels_last and all(stride[outer] >= stride[dim] * size[dim] for dim, outer in pairs)


def _turn_parts(cat: Any, turned: dict[fx.Node, fx.Node]) -> None:
    """PyTorch gives a concatenation channels last only if each part has them. Concatenations share those copies."""
    editor, wanted = Editor(cat), last_format(fake_of(cat))
    if all(value_of(part).dim() == value_of(cat).dim() for part in cat.args[0]):
        for part in cat.args[0]:
            if part not in turned and not _passes_for_last(part):
                turned[part] = editor.call(aten.clone.default, part, memory_format=wanted)
        cat.update_arg(0, [turned.get(part, part) for part in cat.args[0]])
        editor.trace(cat)


def _restored(editor: Editor, node: fx.Node, layout: Layout) -> fx.Node:
    """A chain can hold a clone, and so store its values in that layout."""
    if layout.size[2:] and layout.is_dense(False):
        return editor.call(aten.clone.default, node, memory_format=torch.contiguous_format)
    return editor.laid_out(node, layout)


def _addresses_memory(node: Any) -> bool:
    """A global pool in channels last ends in an `as_strided` too, which only sets strides that no element uses."""
    if kind_of(node) is not aten.as_strided:
        return kind_of(node) in STRIDED
    own, given = layout_of(node), layout_of(node.args[0])
    return arguments_of(node)["storage_offset"] is not None or own.size != given.size or not own.has_strides_of(given)


def prefer_channels_last(graph: fx.Graph, free: Collection[fx.Node] = ()) -> None:
    """The `free` results may come in channels last too."""
    if any(map(_addresses_memory, graph.nodes)):
        return
    (fixed, feeding), changed, turned = _roles(graph, free), set[fx.Node](), dict[fx.Node, fx.Node]()
    for node in [node for node in graph.nodes if node not in fixed and node.target is not BACKWARD]:
        before, users, editor, new = value_of(node), list(node.users), Editor(node), node
        if not changed.isdisjoint(node.all_input_nodes) and kind_of(node) is not aten.sym_size:
            _traced_again(node)
        if node in feeding and kind_of(node) is aten.cat and _should_be_last(node):
            _turn_parts(node, turned)
        if node in feeding and _should_be_last(node):
            source = node.args[0] if kind_of(node) is aten.clone else node
            new = editor.call(aten.clone.default, source, memory_format=last_format(fake_of(node)))
            if value_of(source) == value_of(new) and fixed.isdisjoint(users) and _is_private(source):
                new = source  # The model made it contiguous, and that is now undone.
        if value_of(new) == before:
            continue
        changed.add(new)
        picky = [user for user in users if user in fixed and not (user.op == "output" and node in free)]
        old = new
        if picky and not layout_of(new).has_strides_of(layout := Layout(before.shape, before.strides)):
            old = _restored(editor, new, layout)
        for user in users:
            user.replace_input_with(node, old if user in picky else new)
    tidy(graph)
    graph.eliminate_dead_code()
