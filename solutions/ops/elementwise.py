"""Describes a chain with no convolution as a block, so that it is built and run as any other."""

import torch

from solutions.geometry import Layer, Window, dense, machine_of
from solutions.kernels.elementwise.walk import ELEMENTWISE
from solutions.ops import binding
from solutions.ops.block import Block, as_rows
from solutions.runtime import Family, Operands


class Elementwise(Block):
    """Its chain reads nothing but operands, and keeps no value. Those that vary by position lie as `target` does."""

    @property
    def families(self) -> tuple[Family, ...]:
        return (ELEMENTWISE,)

    def layer(self, device: torch.device) -> Layer:
        side = as_rows(self.target).as_volume()
        windows = tuple(Window(extent=n, out_extent=n) for n in side.size[2:])
        weight, machine = dense((side.size[1], 1, 1, 1, 1), False), machine_of(device)
        return Layer(
            "gather", windows, side, side, weight, side.size[1], self.dtype, machine, False, fusion=self.fusion()
        )

    def run(
        self, bound: binding.Pass, target: torch.Tensor, x: torch.Tensor, _: object, __: None, *further: torch.Tensor
    ) -> None:
        bound.kernel.launch(Operands(x, target), *further)
