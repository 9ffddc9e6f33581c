"""Describes the gradient of a convolution's weights as a block, so that it is chosen, built and run as any other."""

from dataclasses import replace

import torch

from solutions.geometry import Layer, Layout, machine_of
from solutions.ops import binding
from solutions.ops.block import Block
from solutions.ops.operator import layer_of


class WeightGradient(Block):
    """Its `weight` and `output` are both the gradient of the layer's output. Its `target` is that of the weights."""

    makes_bias = False

    def results(self) -> list[tuple[Layout, torch.dtype]]:
        return [(self.target, self.dtype), *[(Layout(self.weight.size[1:2], (1,)), self.dtype)] * self.makes_bias]

    def layer(self, device: torch.device) -> Layer:
        forward = layer_of(self.arguments, self.source, self.weight, self.target, self.dtype, machine_of(device))
        plain = binding.gradient_layers(forward, forward.target, forward.source, (False, True, self.makes_bias))[1]
        return replace(plain, fusion=self.fusion()._replace(makes_bias=self.makes_bias))

    def run(
        self,
        bound: binding.Pass,
        target: torch.Tensor,
        x: torch.Tensor,
        dy: torch.Tensor,
        _: None,
        *further: torch.Tensor,
    ) -> None:
        big, small = (dy, x) if self.arguments.kind == "transposed" else (x, dy)
        bound.correlate(big, small, None, target, further[-1] if self.makes_bias else None, None, *further)


class WeightAndBiasGradient(WeightGradient):
    """Its second result is the bias's gradient."""

    makes_bias = True
