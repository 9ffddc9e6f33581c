"""CUDA operators for the suite's problems. Kernels are built on first use, and emulated for CPU tensors."""

from solutions.conv_transpose import ConvTranspose3d

__all__ = ["ConvTranspose3d"]
