"""Runs one pass of a stencil with the kernel that its shapes and strides call for."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from solutions.kernel import Kernel, Plan
from solutions.machine import machine_of
from solutions.stencil.geometry import Role, Stencil
from solutions.tensors import alignment_of, layout_of, on_device
from solutions.windows import Window


@functools.lru_cache(maxsize=4096)
def _kernel(choose: Callable[..., Plan], options: tuple[Hashable, ...], *fields: Any) -> Kernel:
    stencil = Stencil(*fields)
    return Kernel(choose(stencil, *options), stencil.source, stencil.target, stencil.machine)


class Family:
    """`choose` takes a Stencil and the options of a call, and returns a Plan."""

    def __init__(self, choose: Callable[..., Plan], pooling: bool) -> None:
        self._choose, self._pooling = choose, pooling

    def run(
        self,
        role: Role,
        windows: tuple[Window, ...],
        sides: tuple[torch.Tensor, torch.Tensor],
        operands: tuple[torch.Tensor | None, ...],
        *options: Hashable,
    ) -> None:
        """`sides` are the source and the target, and `operands` all the tensors that the launcher takes."""
        source, target = sides
        shapes = windows, layout_of(source), layout_of(target), source.dtype, machine_of(source.device)
        with on_device(source):
            alignments = alignment_of(source), alignment_of(target)
            _kernel(self._choose, options, role, self._pooling, *shapes, alignments)(*operands, device=source.device)
