"""Depthwise 3-D convolution, a GroupNorm with one group a channel, and GELU, fused. It has no backward pass."""

import math
import struct
from collections.abc import Iterator
from typing import Any

import torch

from solutions import convolution, library, tensors
from solutions.depthwise_conv import DEPTHWISE, describe
from solutions.kernel import Kernel, Layout, Plan, ceil_div, widest_vector
from solutions.machine import machine_of
from solutions.stencil import search
from solutions.stencil.geometry import C, D, N, Stencil
from solutions.windows import Padding, Sizes


class _BySample(Stencil):
    def views(self) -> Iterator[Stencil]:
        """Moments are joined for each sample, so the march may not run along the batch."""
        return iter([view for view in super().views() if view.source.size[N] == self.source.size[N]] or [self])


def plan(stencil: Stencil, eps: float) -> Plan | None:
    walk = search.best(_BySample(**{name: getattr(stencil, name) for name in stencil.__dataclass_fields__}))
    if walk is None:
        return None
    tiling, size, itemsize = walk.tiling, stencil.target.size, stencil.dtype.itemsize
    positions, last = math.prod(size[D:]), size[C] > 1 and tensors.is_channels_last(stencil.target)
    # The moments take three more registers a channel, and the spot must be kept to the end.
    registers = tiling.registers + 24 + ceil_div(3 * tiling.filters * max(itemsize // 4, 1), 8) * 8
    constants = {
        **tiling.constants(),
        "kBlocksPerSm": max(min(tiling.blocks_per_sm, 4 * (512 // registers) // ceil_div(tiling.threads, 32)), 1),
        "kChannelsLast": last,
        "kVector": widest_vector(itemsize, size[C] if last else positions),
    }
    sizes = {"batch": size[N], "channels": size[C], "positions": positions}
    settings = walk.settings() | sizes | {"eps_bits": struct.unpack("q", struct.pack("d", eps))[0]}
    scratch_bytes = size[C] * (tiling.columns(walk.steps) + size[N]) * 4 * max(itemsize, 4)
    layouts = tiling.stencil.source, tiling.stencil.target
    return Plan("depthwise/norm_stencil.cu", stencil.dtype, constants, settings, scratch_bytes, layouts)


def _describe(x: torch.Tensor, weight: torch.Tensor, scale: Any, offset: Any, eps: float, *geometry: Any) -> Layout:
    tensors.check_alike(x, norm_weight=scale, norm_bias=offset)
    if scale.shape != weight.shape[:1] or offset.shape != weight.shape[:1]:
        shapes = tuple(scale.shape), tuple(offset.shape)
        raise ValueError(f"norm_weight and norm_bias must have {len(weight)} elements, but have shapes {shapes}")
    return describe(x, weight, None, *geometry)


def _kernel(y: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float, *geometry: Any) -> Kernel | None:
    sides, machine = (tensors.layout_of(x), tensors.layout_of(y)), machine_of(x.device)
    windows, alignments = convolution.windows(x, weight, *geometry), (tensors.alignment_of(x), 16)
    found = plan(Stencil("forward", False, windows, *sides, x.dtype, machine, alignments), eps)
    return Kernel(found, *sides, machine) if found else None


def _bind(y: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, scale: Any, offset: Any, *numbers: Any) -> Any:
    if fused := _kernel(y, x, weight, *numbers):
        return lambda x, *rest: fused(x, *(tensor.contiguous() for tensor in rest[:3]), rest[3])
    # A filter that fits no stencil runs first, and the norm is fused with one that changes nothing.
    eps, *geometry = numbers
    ones = weight.new_ones(len(weight), 1, 1, 1, 1)
    if not (rest := _kernel(y, y, ones, eps, *convolution.geometry(3, 1, 0, 1))):
        raise ValueError(f"input of shape {tuple(x.shape)} is too long along one axis")

    def launch(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor, y: Any) -> None:
        rest(DEPTHWISE.operator(x, weight, None, *geometry), ones, scale.contiguous(), offset.contiguous(), y)

    return launch


def _refuse(ctx: Any, dy: torch.Tensor) -> None:
    raise NotImplementedError("depthwise_conv3d_norm_gelu has no backward pass")


_ARGUMENTS = f"Tensor input, Tensor weight, Tensor norm_weight, Tensor norm_bias, float eps, {convolution.GEOMETRY}"
_FUSED = library.Forward("depthwise_conv3d_norm_gelu", _ARGUMENTS, _describe, _bind)
library.differentiate(_FUSED.operator, lambda ctx, *arguments: None, _refuse)


def depthwise_conv3d_norm_gelu(
    input: torch.Tensor,
    weight: torch.Tensor,
    norm_weight: torch.Tensor,
    norm_bias: torch.Tensor,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    eps: float = 1e-5,
) -> torch.Tensor:
    """The convolution takes no bias, because the norm would remove it."""
    tensors.check_input(input, 3)
    geometry = convolution.geometry(3, stride, padding, dilation)
    return _FUSED(None, input.dim() == 5, input, weight, norm_weight, norm_bias, eps, *geometry)
