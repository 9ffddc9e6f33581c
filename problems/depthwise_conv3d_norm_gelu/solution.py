"""A stencil that sums the norm's moments as it stores, and one more pass for the norm and the GELU."""

from typing import Any

import torch
from torch import nn

from solutions.ops.functions import depthwise_conv3d_norm_gelu


class ModelNew(nn.Module):
    def __init__(self, channels: int, kernel_size: Any, stride: Any = 1, padding: Any = 0) -> None:
        super().__init__()
        self.conv = nn.Conv3d(channels, channels, kernel_size, stride, padding, groups=channels, bias=False)
        self.norm = nn.GroupNorm(channels, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        conv, norm = self.conv, self.norm
        return depthwise_conv3d_norm_gelu(
            x, conv.weight, norm.weight, norm.bias, conv.stride, conv.padding, eps=norm.eps
        )
