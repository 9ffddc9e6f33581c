"""Casts each pass of a pointwise convolution as a matrix product, and tiles it."""

from typing import NamedTuple

import torch

from solutions.kernel import Plan, ceil_div
from solutions.machine import Machine
from solutions.stencil.geometry import Role

LEAST_PART_DEPTH = 512  # A part costs a float32 tile to write and to read, which a shorter sum would not repay.


class Pointwise(NamedTuple):
    batch: int
    in_channels: int
    out_channels: int
    positions: int  # Of one sample.
    channels_last: bool
    dtype: torch.dtype
    machine: Machine


class Side(NamedTuple):
    """An operand: its rows or columns of the product, and whether its depth is contiguous."""

    extent: int
    deep: bool
    weights: bool = False


class Product(NamedTuple):
    left: Side
    right: Side
    depth: int
    batch: int

    @property
    def sums(self) -> bool:
        """Over the batch too."""
        return not (self.left.weights or self.right.weights)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int

    @property
    def blocks(self) -> int:
        """That a multiprocessor's registers hold, at about 64 a thread beside the sums."""
        return min(512 // (self.rows * self.columns // 128 + 64), 6)

    @property
    def shared_bytes(self) -> int:
        """At most, since the padding depends on which axis is contiguous."""
        return self.stages * sum(2 * n * self.depth + 16 * max(n, self.depth) for n in (self.rows, self.columns))


def product_of(layer: Pointwise, role: Role) -> Product:
    """The product's columns are contiguous, so the layout decides which operand is on the left."""
    last = layer.channels_last or layer.positions == 1
    batch, positions = (1, layer.batch * layer.positions) if last else (layer.batch, layer.positions)
    if role == "weight":
        return Product(Side(layer.out_channels, not last), Side(layer.in_channels, not last), positions, batch)
    made, depth = (layer.out_channels, layer.in_channels)[:: 1 if role == "forward" else -1]
    weights, activations = Side(made, role == "forward", weights=True), Side(positions, last)
    return Product(activations, weights, depth, batch) if last else Product(weights, activations, depth, batch)


def _cover(side: Side, most: int) -> int:
    return min(max(1 << (side.extent - 1).bit_length(), 32), most)


def _tiles(product: Product, rows: int, columns: int) -> int:
    return ceil_div(product.left.extent, rows) * ceil_div(product.right.extent, columns)


def _sum_tiling(product: Product, machine: Machine) -> Tiling:
    if product.batch * product.depth <= LEAST_PART_DEPTH and _tiles(product, 64, 64) < machine.multiprocessors // 2:
        return Tiling(32, 32, 64, 3)
    # The wider side gets the longer edge. Where the depth is contiguous, longer runs of it suit DRAM.
    edges = (128, 64) if product.left.extent >= product.right.extent else (64, 128)
    depth = (128, 2) if product.left.deep and product.depth > 256 else (64, 3)
    return Tiling(_cover(product.left, edges[0]), _cover(product.right, edges[1]), *depth)


def tiling_of(product: Product, machine: Machine) -> Tiling:
    """Up to 64 sums a thread, so that four blocks hide each other's loads. There are few, since each is a build."""
    if product.sums:
        return _sum_tiling(product, machine)
    tiles = product.batch * _tiles(product, 64, 64)
    if tiles < machine.multiprocessors // 2:
        return Tiling(32, 32, 128, 3)
    # Positions get the longer edge, unless a sample has few, or a tile of them is costly enough to be worth sharing.
    wide = product.left.weights and product.left.extent > 64
    if wide and (product.depth > 64 or product.right.extent <= 64):
        return Tiling(128, 64, 64, 2)
    edges = (64, 128) if product.left.weights else (128, 64)
    return Tiling(_cover(product.left, edges[0]), _cover(product.right, edges[1]), 64, 2)


def _resident(product: Product, tiling: Tiling, machine: Machine) -> int:
    """Blocks on a multiprocessor. A shallow product has fewer stages than its tiling allows."""
    return min(tiling.blocks, machine.blocks_fitting(tiling.shared_bytes)) if product.sums else tiling.blocks


def _slice_steps(product: Product, tiling: Tiling, machine: Machine) -> int:
    steps = ceil_div(product.depth, tiling.depth)
    if not product.sums:
        return steps
    tiles = _tiles(product, tiling.rows, tiling.columns)
    resident = machine.multiprocessors * _resident(product, tiling, machine)
    # One wave of blocks.
    return max(ceil_div(steps * product.batch, max(resident // tiles, 1)), ceil_div(LEAST_PART_DEPTH, tiling.depth))


def plan(layer: Pointwise, role: Role) -> Plan:
    product = product_of(layer, role)
    tiling = tiling_of(product, layer.machine)
    rows, columns = product.left.extent, product.right.extent
    warps = 4 if tiling.rows >= 4 * tiling.columns else 1 if tiling.columns >= 4 * tiling.rows else 2
    sides = {}
    settings: dict[str, int] = {}
    for name, side, extent, count in (
        ("Left", product.left, tiling.rows, warps),
        ("Right", product.right, tiling.columns, 4 // warps),
    ):
        sides[name] = {"kExtent": extent, "kWarps": count, "kDeep": side.deep, "kWeights": side.weights}
        shape = (side.extent, product.depth) if side.deep else (product.depth, side.extent)
        settings |= _matrix(name, *shape, batched=not side.weights)
    slice_steps = _slice_steps(product, tiling, layer.machine)
    slices = ceil_div(product.batch * ceil_div(product.depth, tiling.depth), slice_steps)
    settings |= _matrix("product", rows, columns, batched=True)
    settings |= {"depth": product.depth, "batch": product.batch, "slices": slices, "slice_steps": slice_steps}
    constants = {"kDepth": tiling.depth, "kStages": tiling.stages, "kSums": product.sums}
    constants["kRaggedEnd"] = any(side.extent * product.depth % 8 for side in (product.left, product.right))
    constants |= {"kBlocks": _resident(product, tiling, layer.machine), "kHopper": layer.machine.capability >= (9, 0)}
    scratch_bytes = 4 * slices * rows * (columns + 1) if product.sums and slices > 1 else 0
    return Plan("pointwise/product.cu", layer.dtype, {**constants, **sides}, settings, scratch_bytes)


def _matrix(name: str, rows: int, length: int, batched: bool) -> dict[str, int]:
    return {f"{name}.rows": rows, f"{name}.length": length, f"{name}.batch_stride": rows * length * batched}
