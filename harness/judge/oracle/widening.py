"""Runs the reference in a wider type, while it stays the same function."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from harness.errors import UsageError, one_line
from harness.problem.state import tensors_of


def widened(tensor: torch.Tensor, always_copy: bool = False) -> torch.Tensor:
    dtype = torch.get_default_dtype()
    wide = dtype if tensor.is_floating_point() else dtype.to_complex() if tensor.is_complex() else tensor.dtype
    return tensor.to(wide, copy=always_copy)


def copy_of(model: nn.Module) -> nn.Module:
    """Copies a model, even one that holds the result of a computation, as a weight norm does."""
    computed = {id(tensor): tensor.detach().clone() for tensor in tensors_of(model).values() if not tensor.is_leaf}
    try:
        return copy.deepcopy(model, computed)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise UsageError(f"the reference's model cannot be copied: {one_line(error)}") from error


def widened_model(model: nn.Module) -> nn.Module:
    wide = copy_of(model)._apply(widened)
    for module in wide.modules():
        vars(module).update({name: widened(t) for name, t in vars(module).items() if isinstance(t, torch.Tensor)})
    return wide


class _NarrowDefaults(TorchFunctionMode):
    """Fills in the arguments whose defaults depend on the input's type, as they are for `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._limits = torch.finfo(dtype)
        self._computing_eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, args, kwargs = getattr(func, "__name__", ""), list(args), dict(kwargs or {})

        def default(position: int, keyword: str, value: float) -> None:
            if len(args) > position:
                args[position] = value if args[position] is None else args[position]
            elif kwargs.get(keyword) is None:
                kwargs[keyword] = value

        if name == "rms_norm":
            default(3, "eps", self._computing_eps)
        elif name in ("nan_to_num", "nan_to_num_"):
            default(2, "posinf", self._limits.max)
            default(3, "neginf", self._limits.min)
        elif name in ("linalg_pinv", "linalg_matrix_rank") and len(args) == 1 and kwargs.keys() <= {"hermitian"}:
            kwargs["rtol"] = self._limits.eps * max(args[0].shape[-2:])
        return func(*args, **kwargs)


@contextlib.contextmanager
def widening(narrow: torch.dtype, wide: torch.dtype) -> Iterator[None]:
    """Makes `wide` the default type. What the reference derives from a type, such as an epsilon, stays `narrow`'s."""
    before, finfo = torch.get_default_dtype(), torch.finfo
    narrow = narrow if narrow.itemsize > 1 else torch.float32

    def narrow_finfo(dtype: torch.dtype = wide) -> torch.finfo:
        # Code that names float32 is common, and means it.
        return finfo(narrow if dtype == wide == torch.float64 else dtype)

    torch.set_default_dtype(wide)
    try:
        with _NarrowDefaults(narrow), mock.patch.object(torch, "finfo", narrow_finfo):
            yield
    finally:
        torch.set_default_dtype(before)
