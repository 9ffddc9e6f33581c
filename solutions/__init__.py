"""CUDA operators for the suite's problems. Kernels are built on first use, and emulated for CPU tensors."""

from solutions import aliases
from solutions.graph.exporting.loading import load
from solutions.graph.exporting.packaging import export
from solutions.graph.model import fuse
from solutions.ops.functions import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    depthwise_conv2d,
    depthwise_conv3d,
)
from solutions.ops.modules import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    DepthwiseConv2d,
    DepthwiseConv3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from solutions.ops.pool_functions import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from solutions.routing.acceleration import accelerate, report, restore

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "DepthwiseConv2d",
    "DepthwiseConv3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "accelerate",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "depthwise_conv2d",
    "depthwise_conv3d",
    "export",
    "fuse",
    "load",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "report",
    "restore",
]

aliases.install()
