"""Reads the pooling nodes of a graph: as part of a block, or as a call of one of our own operators."""

import math
import operator
from operator import index
from typing import Any, NamedTuple

import torch
from torch import fx

from solutions.geometry import Arguments, Probe, Size, Window
from solutions.geometry.arguments import per_axis
from solutions.graph.nodes.editing import (
    Editor,
    Refused,
    arguments_of,
    aten,
    base_of,
    fitted,
    kind_of,
    rewrite_each,
    understood,
    value_of,
)
from solutions.graph.nodes.grid import Grid, probe_of
from solutions.ops.block import Pool
from solutions.runtime.plan import C_TYPES

_NAMES = {"avg_pool{}d": "pool", "max_pool{}d_with_indices": "max_pool", "_adaptive_avg_pool{}d": "adaptive_pool"}
KINDS = {getattr(aten, name.format(axes)): (kind, axes) for name, kind in _NAMES.items() for axes in (2, 3)}
ADAPTIVE_MAXIMA = {aten.adaptive_max_pool2d: 2, aten.adaptive_max_pool3d: 3}
REDUCTIONS = {aten.sum: "sum", aten.mean: "sum", aten.amax: "max", aten.amin: "min"}
_WINDOW = "kernel_size stride padding ceil_mode"
_UNDERSTOOD = {
    "pool": f"{_WINDOW} count_include_pad divisor_override",
    "max_pool": f"{_WINDOW} dilation",
    "adaptive_pool": "output_size",
}


def require_kernel(x: fx.Node, device_type: str) -> None:
    """Takes a pool's input."""
    if (own := value_of(x)).device.type != device_type or own.dtype not in C_TYPES or not own.numel():
        raise Refused("it is empty, or we have no kernel for its device or type")


def _values_of(node: fx.Node) -> fx.Node:
    if [(user.target, user.args[1]) for user in node.users] != [(operator.getitem, 0)]:
        raise Refused("its indices are used")
    return next(iter(node.users))


def window_arguments(kind: str, node: fx.Node, axes: int) -> Arguments:
    """Takes an average or a max pool, or the gradient of an average."""
    given = understood(node, f"grad_output {_UNDERSTOOD[kind]}")
    size, stride = (per_axis("", each or given["kernel_size"], axes) for each in (None, given["stride"]))
    arguments = Arguments(kind, size, stride, per_axis("", given["padding"], axes, 0), ceil_mode=given["ceil_mode"])
    if kind == "pool":
        return arguments._replace(count_include_pad=given["count_include_pad"], divisor=given["divisor_override"])
    return arguments._replace(dilation=per_axis("", given["dilation"], axes))


def pool_of(node: fx.Node) -> tuple[Arguments, fx.Node]:
    """Returns a pooling node's arguments, and the node that holds its values."""
    kind, axes = KINDS[kind_of(node)]
    given, result = understood(node, _UNDERSTOOD[kind]), _values_of(node) if kind == "max_pool" else node
    if not value_of(result).numel() or not value_of(node.args[0]).numel():
        raise Refused("it is empty")
    if kind == "adaptive_pool":
        return Arguments(kind, output_size=tuple(given["output_size"])), result
    return window_arguments(kind, node, axes), result


def _joinable_input(node: Any) -> fx.Node:
    if base_of(x := node.args[0]).op == "placeholder" or not value_of(x).dtype.is_floating_point:
        raise Refused("it pools integers or one of the graph's inputs, and so can join no chain")
    return x


def _fix_windows(node: Any) -> None:
    """Makes a plain max pool of an adaptive one whose windows are all of one size.

    Without a batch, PyTorch's plain pool takes fewer layouts than its adaptive one.
    """
    axes, x, editor = ADAPTIVE_MAXIMA[kind_of(node)], _joinable_input(node), Editor(node)
    made = understood(node, "output_size")["output_size"]
    pairs, result = list(zip(value_of(x).shape[-axes:], made, strict=True)), _values_of(node)
    if value_of(x).dim() == axes + 2 and all(count and index(extent) % count == 0 for extent, count in pairs):
        plain = getattr(aten, f"max_pool{axes}d_with_indices").default
        pool = editor.call(plain, x, [extent // count for extent, count in pairs])
        editor.replace(result, editor.call(operator.getitem, pool, 0))


def _reduce_whole(node: Any) -> None:
    """Makes a reduction of a pool whose one window is all of space, which no tile need then hold."""
    (a, result), axes, editor = pool_of(node), KINDS[kind_of(node)][1], Editor(node)
    windows = fitted(a, value_of(_joinable_input(node)).shape[-axes:])
    if not a.divisor and all(w.size == w.extent and not w.before and w.out_extent == w.dilation == 1 for w in windows):
        kind = aten.amax.default if a.kind == "max_pool" else aten.mean.dim
        editor.replace(result, editor.call(kind, node.args[0], list(range(-axes, 0)), True))


def simplify_pools(graph: fx.Graph) -> None:
    rewrite_each(graph, ADAPTIVE_MAXIMA, _fix_windows)
    rewrite_each(graph, KINDS, _reduce_whole)


def reduced_dims(node: Any) -> list[int]:
    """Refuses a reduction that a sum in float32 of its input's values would not stand for."""
    x, given = value_of(node.args[0]), understood(node, "dim keepdim dtype correction")
    if given.get("dtype") not in (None, x.dtype, torch.float32):
        raise Refused(f"it converts each value to {given['dtype']} first")
    if not x.dim():
        raise Refused("its input has no dimensions")
    return sorted({dim % x.dim() for dim in given.get("dim") or range(x.dim())})


class Pooled(NamedTuple):
    pool: Pool
    scale: Any  # Of the sums, for an average. It is a node if the windows' divisors differ.
    node: fx.Node  # It holds the result.
    grid: Grid
    probe: Probe


def _scales(node: Any, axes: int) -> fx.Node:
    """Works out the reciprocal of each window's divisor, as the average of ones over their sum."""
    editor, x, given = Editor(node), value_of(node.args[0]), arguments_of(node)
    ones = editor.call(aten.full.default, [1, *x.shape[-axes:]], 1, dtype=torch.float32, device=x.device)
    windows = [given[name] for name in ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad")]
    return editor.call(aten.div.Tensor, *(editor.call(node.target, ones, *windows, by) for by in (None, 1)))


def _windows(node: fx.Node) -> tuple[str, dict[int, Window], Any, fx.Node]:
    """Returns the kind of a pool or of a reduction, the window of each dimension, its scale, and its result."""
    size = value_of(node.args[0]).shape
    if kind_of(node) in REDUCTIONS:
        whole = {dim: Window(index(size[dim]), size[dim], extent=size[dim]) for dim in reduced_dims(node)}
        count = math.prod(size[dim] for dim in whole) if kind_of(node) is aten.mean else 1
        return REDUCTIONS[kind_of(node)], whole, 1 / count, node
    (a, result), axes = pool_of(node), KINDS[kind_of(node)][1]
    is_open = any(isinstance(extent, Size) for extent in size[-axes:])
    windows = fitted(a, size[-axes:] if a.kind == "adaptive_pool" else value_of(node.args[0]).example[-axes:])
    if a.kind == "adaptive_pool" and any(w.extent % w.out_extent for w in windows):
        raise Refused("its windows differ in size")
    scale: Any = 1 if a.kind == "max_pool" else 1 / (a.divisor or math.prod(w.size for w in windows))
    # With `ceil_mode`, the last window may reach beyond the padding.
    cut_short = any((w.out_extent - 1) * w.stride + w.size > w.extent + 2 * w.before for w in windows)
    cut_short |= is_open and a.ceil_mode
    sides = zip(windows, size[-axes:], value_of(result).shape[-axes:], strict=True)
    windows = tuple(w._replace(extent=extent, out_extent=made) for w, extent, made in sides)
    if a.kind == "pool" and not a.divisor and (cut_short or (any(a.padding) and not a.count_include_pad)):
        scale = _scales(node, axes)
    return "max" if a.kind == "max_pool" else "sum", dict(enumerate(windows, len(size) - axes)), scale, result


def pooled(node: fx.Node, grid: Grid, probe: Probe) -> Pooled:
    """Takes a pool, or a reduction along some axes of space. Its input's dimensions must be the grid's axes."""
    kind, by_dim, scale, result = _windows(node)
    own = {pair: axis for axis, pair in enumerate(zip(grid.size, grid.probe().strides, strict=True)) if pair[0] > 1}
    axes = [own.get(pair) for pair in zip(probe.shape, probe.strides, strict=True)]
    windows = [Window(extent=n, out_extent=n) for n in grid.size]
    for dim, window in by_dim.items():
        if window.is_identity:
            continue
        axis = axes[dim]
        if axis is None or axis < 2:
            raise Refused("it runs along something other than an axis of space")
        windows[axis] = window
    if len(own) != sum(axis is not None for axis in axes):
        raise Refused("its input is not laid out as the convolution's output")
    after = Grid(tuple(window.out_extent for window in windows))
    if value_of(result).dim() < probe.dim():
        axes = [axis for dim, axis in enumerate(axes) if dim not in by_dim]
    strides = [1 if axis is None else after.probe().strides[axis] for axis in axes]
    return Pooled(Pool(kind, tuple(windows[2:])), scale, result, after, probe_of(value_of(result).shape, strides))


def merged(first: Pooled, second: Pooled) -> Pooled:
    """Makes one pool of two in a row."""
    pairs = list(zip(first.pool.windows, second.pool.windows, strict=True))
    plain = all(a.size == a.stride and a.dilation == b.dilation == 1 for a, b in pairs)
    if first.pool.kind != second.pool.kind or not plain or any(a.overhangs or b.overhangs for a, b in pairs):
        raise Refused("it follows a pool of another kind")
    windows = (Window(a.size * b.size, a.stride * b.stride, 1, 0, a.extent, b.out_extent) for a, b in pairs)
    return second._replace(pool=Pool(first.pool.kind, tuple(windows)), scale=first.scale * second.scale)
