"""Makes a pointwise convolution of a linear layer, so that it can have a chain, and a linear layer of that again."""

import math
from typing import Any

from torch import fx

from solutions.geometry import Arguments, example_of
from solutions.graph.nodes.editing import RESHAPES, Editor, Refused, aten, kind_of, tidy, understood, value_of
from solutions.graph.nodes.rounding import HALVES
from solutions.ops.convolution import DENSE
from solutions.runtime import selection

PRODUCTS = aten.addmm.default, aten.mm.default
LINEAR = "linear"  # Under this key, a convolution says that it stands for such a layer.
POINTWISE = Arguments("dense", (), (1, 1), (0, 0), (1, 1))


def _reshapes(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if kind_of(user) in RESHAPES and user.target is not aten.view.dtype]


def _places(node: fx.Node) -> tuple[Any, ...]:
    """Returns the samples and the two axes of space that the rows stand for, by the view that follows."""
    rows, columns = value_of(node).shape
    for *places, last in (value_of(user).shape for user in _reshapes(node) if value_of(user).dim() > 2):
        if last == columns and places[0] != rows:
            return places[0], math.prod(places[1:-1]), places[-1]
    return 1, 1, rows


def as_convolution(node: Any) -> fx.Node:
    """Returns the convolution that has taken the node's place. Raises Refused where cuBLAS should keep it anyway.

    A layer of float32 stays, since PyTorch multiplies matrices without TF32 by default, and convolutions with it.
    """
    understood(node, "mat1 mat2")
    (*bias, x, weight), result = node.args, value_of(node)
    (taken, made), own = value_of(weight).shape, [value_of(each) for each in node.args]
    if result.dtype not in HALVES or any((each.dtype, each.device) != (result.dtype, result.device) for each in own):
        raise Refused("it is not of 16 bits")
    plain = value_of(x).is_contiguous() and value_of(weight).strides == (1, taken) and result.is_contiguous()
    if not plain or type(taken) is not int or type(made) is not int or not taken or taken % 8 or made % 8:
        raise Refused("its rows are no whole vectors")
    if (bias and value_of(bias[0]).shape != (made,)) or example_of(result.numel()) < selection.LEAST_ELEMENTS:
        raise Refused("it is small, or adds a matrix")
    editor = Editor(node)
    x = editor.permuted(editor.reshaped(x, (*_places(node), taken)), (0, 3, 1, 2))
    weight = editor.reshaped(editor.permuted(weight, (1, 0)), (made, taken, 1, 1))
    new = editor.call(DENSE.forward, x, weight, next(iter(bias), None), *DENSE.values(POINTWISE))
    new.meta[LINEAR] = True
    last = editor.permuted(new, (0, 2, 3, 1))
    # A chain cannot follow a view that joins its samples with its positions, and then one that parts them.
    for each in [*_reshapes(node), node]:
        editor.replace(each, last)
    tidy(node.graph)
    return new


def give_back(node: Any) -> None:
    (x, weight, bias), editor = node.args[:3], Editor(node)
    (samples, made, *space), taken = value_of(node).shape, value_of(weight).shape[1]
    rows = editor.reshaped(editor.permuted(x, (0, 2, 3, 1)), (samples * math.prod(space), taken))
    factors = rows, editor.permuted(editor.reshaped(weight, (made, taken)), (1, 0))
    product = editor.call(aten.addmm.default, bias, *factors) if bias else editor.call(aten.mm.default, *factors)
    editor.replace(node, editor.permuted(editor.reshaped(product, (samples, *space, made)), (0, 3, 1, 2)))
    tidy(node.graph)
