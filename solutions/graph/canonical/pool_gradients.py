"""Gives the pools of a training step our operators, whose gradients run at the speed of memory.

PyTorch's compiler takes many times as long where windows overlap. It also divides a last window that overhangs by the
wrong count, and leaves a large window to a kernel that forgets the padding in channels last.
"""

import functools
import operator
from collections.abc import Callable, Container
from typing import Any

from torch import fx

from harness.build import NoCompiler
from solutions.geometry import Layer, dense, factors_in, filled
from solutions.graph.capture import captured, meetings
from solutions.graph.nodes import pools
from solutions.graph.nodes.editing import (
    ALIASES,
    Editor,
    Refused,
    arguments_of,
    aten,
    fitted,
    kind_of,
    layout_of,
    name_of,
    rewrite_each,
    tidy,
    value_of,
)
from solutions.graph.nodes.values import fake_of
from solutions.ops import stand_ins
from solutions.ops.families import FAMILIES
from solutions.ops.max_pooling import MAX_POOL
from solutions.ops.pooling import POOL
from solutions.runtime import planner
from solutions.runtime.kernel import Kernel, build_all

PLANNED = "planned"  # Under this key, a call of our operator has its former name and its plan.
AVERAGES = {aten.avg_pool2d_backward: 2, aten.avg_pool3d_backward: 3}
MAXIMA = {
    aten.max_pool2d_with_indices: aten.max_pool2d_with_indices_backward,
    aten.max_pool3d_with_indices: aten.max_pool3d_with_indices_backward,
}


def _plan(call: fx.Node, former: fx.Node, layer: Layer, must: bool = False) -> None:
    """Unless it `must` run our operator, a pool needs a tuned kernel."""
    if (plan := planner.choose(layer, FAMILIES).offer.plan()).general and not must:
        raise Refused("only a general kernel takes it")
    try:
        build_all([Kernel(plan)] * stand_ins.lacks_compiler(fake_of(former.args[0])), progress=False)
    except NoCompiler as missing:
        stand_ins.warn(missing)
        raise Refused("its kernel is missing") from None
    call.meta[PLANNED] = name_of(former), plan


def _is_misjudged(node: fx.Node) -> bool:
    return captured.is_misjudged(AVERAGES[kind_of(node)], **arguments_of(node))


def _average(node: Any, device_type: str) -> None:
    """Windows that lie side by side stay with the compiler, which needs no pass for them."""
    (dy, x), axes, editor = node.args[:2], AVERAGES[kind_of(node)], Editor(node)
    a = pools.window_arguments("pool", node, axes)
    pools.require_kernel(x, device_type)
    if not (must := _is_misjudged(node)) and (factors_in(layout_of(x)) or a.kernel_size == a.stride):
        raise Refused("the compiler is as quick, or our operator would be planned for each size")
    fitted(a, value_of(x).example[-axes:])
    batch = (1,) * (value_of(x).dim() == axes + 1)
    dy, size = editor.reshaped(dy, (*batch, *value_of(dy).shape)), (*batch, *value_of(x).shape)
    last = not batch and layout_of(x).channels_last
    dx = editor.call(POOL.backward, dy, list(size), last, *POOL.values(a))
    _plan(dx, node, POOL.gradient_layer(a, filled(layout_of(dx)), filled(layout_of(dy)), fake_of(dy)), must)
    editor.replace(node, dx)


def _readers(node: fx.Node) -> list[fx.Node]:
    """Looks through the aliases that autograd makes of what it saves."""
    passed = (_readers(user) if kind_of(user) in ALIASES else [user] for user in node.users)
    return [each for own in passed for each in own]


def _maximum(node: Any, device_type: str, met: Callable[[], Container[fx.Node]]) -> None:
    x, axes, editor = node.args[0], pools.KINDS[kind_of(node)][1], Editor(node)
    a = pools.window_arguments("max_pool", node, axes)
    pools.require_kernel(x, device_type)
    values, indices = ([user for user in node.users if user.args[1] == place] for place in (0, 1))
    gradients = [user for each in indices for user in _readers(each)]
    if not gradients or any(kind_of(each) is not MAXIMA[kind_of(node)] for each in gradients):
        raise Refused("it has no gradient, or its indices are used")
    if factors_in(layout_of(x)) or value_of(x).dim() != axes + 2 or node in met():
        raise Refused("its sizes are open, it has no batch, or its values meet their maxima")
    fitted(a, value_of(x).shape[2:])
    big, small = (dense(value_of(each).shape, layout_of(x).channels_last) for each in (x, indices[0]))
    settings, whole = MAX_POOL.values(a), ([*big.size], big.channels_last)
    call = editor.call(MAX_POOL.choosing, x, False, *settings)
    maxima, choices = (editor.call(operator.getitem, call, place) for place in (0, 1))
    _plan(call, node, MAX_POOL.choosing_layer(a, layout_of(x), small, fake_of(x)))
    spread = {}
    for each in gradients:
        spread[each] = Editor(each).call(MAX_POOL.backward, each.args[0], choices, *whole, *settings)
        _plan(spread[each], each, MAX_POOL.gradient_layer(a, big, small, fake_of(x)))
    for old, new in (dict.fromkeys(values, maxima) | spread).items():
        Editor(old).replace(old, new)


def take_pools(joint: fx.Graph, device_type: str) -> None:
    """Raises Refused if the compiler would be left with a gradient that it gets wrong."""
    rewrite_each(joint, AVERAGES, lambda node: _average(node, device_type))
    if any(_is_misjudged(node) for node in joint.nodes if kind_of(node) in AVERAGES and node.users):
        raise Refused("we have no kernel for one of its pools")
    met = functools.cache(lambda: set(meetings.met_totals(joint)))
    rewrite_each(joint, MAXIMA, lambda node: _maximum(node, device_type, met))
    tidy(joint)
