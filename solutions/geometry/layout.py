"""Where a tensor's elements lie in memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from solutions.geometry.integers import widest_vector

N, C, D, H, W = range(5)


class Layout(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    alignment: int = 16  # The first element's address is a multiple of this many bytes, up to 16.

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        address = tensor.data_ptr() | 16
        return cls(tuple(tensor.shape), tensor.stride(), address & -address)

    @property
    def elements(self) -> int:
        return math.prod(self.size)

    @property
    def channels_last(self) -> bool:
        return _channels_are_closest(self.size, self.stride)

    def has_strides_of(self, other: "Layout", first_axis: int = 0) -> bool:
        """Compares the axes from `first_axis` on. An axis of one element may have any stride."""
        axes = list(zip(self.size, self.stride, other.stride, strict=True))
        return all(size == 1 or stride == wanted for size, stride, wanted in axes[first_axis:])

    def is_dense(self, channels_last: bool, first_axis: int = 0) -> bool:
        """Says whether the axes from `first_axis` on leave no gap."""
        return self.has_strides_of(dense(self.size, channels_last), first_axis)

    def vector(self, itemsize: int, *multiples: int, axis: int = C) -> int:
        """Returns the elements in the widest aligned access along `axis` that divides `multiples`."""
        others = [stride for i, stride in enumerate(self.stride) if i != axis and self.size[i] > 1]
        adjacent = self.stride[axis] == 1 or self.size[axis] == 1
        return widest_vector(itemsize, self.alignment // itemsize, *multiples, *others) if adjacent else 1

    def as_volume(self) -> "Layout":
        """Kernels see an image as a volume of one plane."""
        (n, c, *extents), (stride_n, stride_c, *steps) = self.size, self.stride
        more = 3 - len(extents)
        strides = stride_n, stride_c, *[extents[0] * steps[0]] * more, *steps
        return Layout((n, c, *[1] * more, *extents), strides, self.alignment)

    def empty(self, like: torch.Tensor) -> torch.Tensor:
        return like.new_empty_strided(self.size, self.stride)

    def restored(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor if it has these strides, or else a copy that has. A stride may be zero."""
        if (stride := tensor.stride()) == self.stride or self.has_strides_of(Layout(self.size, stride)):
            return tensor
        once, copy = tuple(slice(None if each else 1) for each in self.stride), self.empty(tensor)
        copy[once] = tensor[once]
        return copy


def _channels_are_closest(size: Sequence[int], stride: Sequence[int]) -> bool:
    spatial = [step for count, step in zip(size[2:], stride[2:], strict=True) if count > 1]
    return bool(spatial) and 0 < stride[C] <= min(spatial) and (size[C] > 1 or stride[C] == 1)


def is_channels_last(tensor: torch.Tensor) -> bool:
    """Says whether channels lie closer together than any two positions. A slice of such a tensor counts too."""
    return bool(_channels_are_closest(tensor.shape, tensor.stride()))


def dense(size: Sequence[int], channels_last: bool) -> Layout:
    spatial = [math.prod(size[axis + 1 :]) * (size[C] if channels_last else 1) for axis in range(2, len(size))]
    return Layout(tuple(size), (math.prod(size[1:]), 1 if channels_last else math.prod(size[2:]), *spatial))


def last_format(tensor: torch.Tensor) -> torch.memory_format:
    return torch.channels_last_3d if tensor.dim() == 5 else torch.channels_last


def is_flat(tensor: torch.Tensor) -> bool:
    """Says whether the tensor is dense in either layout."""
    return tensor.is_contiguous() or (tensor.dim() > 2 and _is_dense_last(tensor))


def _is_dense_last(tensor: torch.Tensor) -> bool:
    if tensor.dim() == 3:  # PyTorch has no format for this.
        return Layout(tuple(tensor.shape), tensor.stride()).is_dense(channels_last=True)
    return tensor.is_contiguous(memory_format=last_format(tensor))
