"""The structs of primitives/ that a launcher takes. Every build checks each field's name and place against them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from solutions.geometry import Layout, Window

Struct = tuple[Any, ...]  # A NamedTuple of 64-bit integers and of other such tuples, named as its C struct.


class Extent(NamedTuple):
    n: int
    c: int
    d: int
    h: int
    w: int


class Tensor(NamedTuple):
    size: Extent
    stride: Extent

    @classmethod
    def of(cls, layout: Layout) -> "Tensor":
        return cls(Extent(*layout.size), Extent(*layout.stride))


class Call(NamedTuple):
    source: Tensor
    target: Tensor
    multiprocessors: int


class Taps(NamedTuple):
    size: int
    stride: int
    dilation: int
    before: int


class Windows(NamedTuple):
    d: Taps
    h: Taps
    w: Taps

    @classmethod
    def of(cls, windows: tuple[Window, ...]) -> "Windows":
        return cls(*(Taps(w.size, w.stride, w.dilation, w.before) for w in windows))


class Operands(NamedTuple):
    """The tensors of one launch. The C struct holds their addresses, and then that of the scratch memory."""

    source: torch.Tensor
    target: torch.Tensor
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    scale: torch.Tensor | None = None  # A norm's weights.
    weight_gradient: torch.Tensor | None = None
    bias_gradient: torch.Tensor | None = None
    source_gradient: torch.Tensor | None = None
    choices: torch.Tensor | None = None  # Those of a maximum, as are the next.
    indices: torch.Tensor | None = None


def fields_of(struct: Any, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yields the path and the value of each integer, in the order of memory."""
    for name, value in struct._asdict().items():
        yield from fields_of(value, f"{prefix}{name}.") if isinstance(value, tuple) else [(prefix + name, int(value))]


def layout_checks(name: str, paths: list[str]) -> list[str]:
    """Returns C++ that compiles only if the struct `name` has exactly these fields, of 8 bytes each, in this order."""
    checks = [f"offsetof({name}, {path}) == {8 * index}" for index, path in enumerate(paths)]
    checks.append(f"sizeof({name}) == {8 * len(paths)}")
    return [f'static_assert({check}, "Python expects {check}");' for check in checks]
