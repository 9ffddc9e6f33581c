"""Finds the blocks that the gradient of a layer's weights could become, with or without a prologue and the bias's."""

from typing import Any

from torch import fx

from solutions.geometry import dense
from solutions.graph.candidates.blocks import Candidate, behind, is_in_memory, layer_arguments
from solutions.graph.candidates.prologue import prologue_of
from solutions.graph.candidates.regions import Region
from solutions.graph.nodes.editing import aten, layout_of, value_of
from solutions.graph.nodes.grid import Grid
from solutions.graph.nodes.padding import input_of
from solutions.graph.nodes.pools import reduced_dims
from solutions.ops.weight_gradient import WeightAndBiasGradient, WeightGradient


def result_of(node: fx.Node) -> fx.Node:
    """Returns the one gradient that is taken from a backward operator."""
    return next(iter(node.users))


def bare_block(node: Any) -> WeightGradient:
    dy, x, gradient = map(layout_of, (node.args[0], input_of(node), result_of(node)))
    target = dense(gradient.size, gradient.is_dense(True) and not gradient.is_dense(False))
    return WeightGradient(layer_arguments(node), value_of(node.args[0]).dtype, x, dy, dy, target)


def _bias_gradient(dy: fx.Node) -> fx.Node | None:
    own = value_of(dy)
    sums = (user for user in dy.users if user.target is aten.sum.dim_IntList and value_of(user).dtype == own.dtype)
    return next((each for each in sums if reduced_dims(each) == [0, *range(2, own.dim())]), None)


def _with_bias(plain: Candidate, total: fx.Node) -> Candidate:
    return plain._replace(block=WeightAndBiasGradient(*plain.block), nodes=[*plain.nodes, total], bias_gradient=total)


def candidates(node: Any) -> list[Candidate]:
    """The first holds the most. A transposed layer's input is the side that no kernel has a prologue for."""
    dy, x, block, root = node.args[0], input_of(node), bare_block(node), result_of(node)
    grid = Grid(block.target.size)
    region = Region(root, grid, grid.probe(), block.dtype).grow(())
    found = [Candidate(block, (x, dy, None, []), region, [node], {})]
    if block.arguments.kind != "transposed" and (prologue := prologue_of(node, is_in_memory)):
        found.insert(0, behind(prologue, found[0], prologue.source))
    total = _bias_gradient(dy)
    return [*(_with_bias(each, total) for each in found if total), *found]
