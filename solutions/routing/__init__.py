"""Sends each pass of a model's layers to our kernels or to PyTorch's."""
