"""Finds the kernel that the shapes and strides of a stencil's pass call for."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from solutions.kernel import Kernel, Plan
from solutions.machine import machine_of
from solutions.stencil.geometry import Role, Stencil
from solutions.tensors import alignment_of, layout_of, volumes
from solutions.windows import Window


@functools.lru_cache(maxsize=4096)
def _kernel(choose: Callable[..., Plan], options: tuple[Hashable, ...], *fields: Any) -> Kernel:
    stencil = Stencil(*fields)
    return Kernel(choose(stencil, *options), stencil.source, stencil.target, stencil.machine)


class Family:
    """`choose` takes a Stencil and the options of a call, and returns a Plan."""

    def __init__(self, choose: Callable[..., Plan], pooling: bool) -> None:
        self._choose, self._pooling = choose, pooling

    def kernel(
        self, role: Role, windows: tuple[Window, ...], source: torch.Tensor, target: torch.Tensor, *options: Hashable
    ) -> Kernel:
        shapes = windows, layout_of(volumes(source)), layout_of(volumes(target)), source.dtype
        alignments = alignment_of(source), alignment_of(target)
        return _kernel(self._choose, options, role, self._pooling, *shapes, machine_of(source.device), alignments)
