"""CUDA operators for the suite's problems. Kernels are built on first use, and emulated for CPU tensors."""

from solutions.acceleration import accelerate, report, restore
from solutions.avg_pool import AvgPool3d, avg_pool3d
from solutions.conv_transpose import ConvTranspose3d, conv_transpose3d
from solutions.dense_conv import Conv2d, Conv3d, conv2d, conv3d
from solutions.depthwise_conv import DepthwiseConv2d, DepthwiseConv3d, depthwise_conv2d, depthwise_conv3d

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
