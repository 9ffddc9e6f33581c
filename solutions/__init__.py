"""CUDA operators for the suite's problems. Kernels are built on first use, and emulated for CPU tensors."""

from solutions import aliases
from solutions.ops.functions import avg_pool3d, conv2d, conv3d, conv_transpose3d, depthwise_conv2d, depthwise_conv3d
from solutions.ops.modules import AvgPool3d, Conv2d, Conv3d, ConvTranspose3d, DepthwiseConv2d, DepthwiseConv3d
from solutions.routing.acceleration import accelerate, report, restore

__all__ = [
    "AvgPool3d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose3d",
    "DepthwiseConv2d",
    "DepthwiseConv3d",
    "accelerate",
    "avg_pool3d",
    "conv2d",
    "conv3d",
    "conv_transpose3d",
    "depthwise_conv2d",
    "depthwise_conv3d",
    "report",
    "restore",
]

aliases.install()
