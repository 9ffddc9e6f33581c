"""Runs a kernel through Triton's interpreter, and makes that agree with a GPU where it would not by itself."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from types import MethodType, SimpleNamespace
from typing import Any

import numpy
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import JITFunction, interpreter

from harness.errors import Failure
from harness.runner.interpreter import syntax

_BUILDER = interpreter.interpreter_builder
# The functions of libdevice that PyTorch has under the same name, with the same meaning.
_MATH = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmax fmin fmod "
    "hypot lgamma log log10 log1p log2 pow rsqrt sin sinh sqrt tan tanh trunc"
)
_SYMBOL = re.compile(rf"__nv_(?:fast_)?({_MATH.replace(' ', '|')})i?f?")
_TF32_BITS = numpy.uint32(0xFFFFE000)


def _math(library: str, path: str, symbol: str, operands: list[Any], kind: Any, is_pure: bool) -> Any:
    if not (name := _SYMBOL.fullmatch(symbol)):
        raise NotImplementedError(f"it lacks {symbol} of libdevice")
    result = getattr(torch, name[1])(*(torch.tensor(each.data) for each in operands))
    return interpreter.TensorHandle(result.numpy(), operands[0].dtype.scalar)


def _truncating(dot: Callable[..., Any]) -> Callable[..., Any]:
    """Tensor cores read only the upper bits of a float32, which is Triton's default for a product."""

    def cut(operand: Any) -> Any:
        return interpreter.TensorHandle((operand.data.view(numpy.uint32) & _TF32_BITS).view(numpy.float32), tl.float32)

    def truncating(a: Any, b: Any, sums: Any, precision: Any, *rest: Any) -> Any:
        if precision.name == "TF32" and a.data.dtype == b.data.dtype == numpy.float32:
            a, b = cut(a), cut(b)
        return dot(a, b, sums, precision, *rest)

    return truncating


class _Bounds:
    """Knows the memory of a launch's tensors, outside which no access may lie."""

    def __init__(self, kernel: str, arguments: Any) -> None:
        leaves = (
            each if isinstance(each, torch.Tensor) else getattr(each, "base", None) for each in tree_leaves(arguments)
        )
        storages = [each.untyped_storage() for each in leaves if isinstance(each, torch.Tensor)]
        self._kernel, self._spans = kernel, {(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages}

    def _require_inside(self, pointers: numpy.ndarray, mask: numpy.ndarray) -> None:
        left = pointers[numpy.broadcast_to(mask, pointers.shape).astype(bool)]
        for start, end in self._spans:
            left = left[(left < start) | (left >= end)]
        if left.size:
            address = int(left[0])
            start, end = min(self._spans, key=lambda span: min(abs(address - edge) for edge in span), default=(0, 0))
            place = f"byte {address - start} of a tensor, which has {end - start} bytes"
            raise Failure("runtime_error", "illegal_access", f"the kernel {self._kernel} accessed {place}")

    def checked(self, access: Callable[..., Any], pointers: int, mask: int) -> Callable[..., Any]:
        """Wraps a method of the interpreter, whose arguments at these places are its pointers and its mask."""

        def check(*arguments: Any, **keywords: Any) -> Any:
            self._require_inside(arguments[pointers].data, arguments[mask].data)
            return access(*arguments, **keywords)

        return check


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return syntax.Rewriter(function).rewrite_ast()


@contextlib.contextmanager
def _language() -> Iterator[Any]:
    """Turns all of the language over to the interpreter, and back afterwards, since the compiler needs it too."""
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        interpreter._patch_builtin(cuda_libdevice, _BUILDER, scope)
        for name in vars(libdevice).keys() & vars(cuda_libdevice).keys():  # The compiler puts one for the other too.
            if not name.startswith("_"):
                scope.set_attr(libdevice, name, getattr(cuda_libdevice, name))
        scope.set_attr(_BUILDER, "create_extern_elementwise", _math)
        scope.set_attr(JITFunction, "__call__", lambda self, *given, **named: _rewritten(self.fn)(*given, **named))
        scope.set_attr(
            JITFunction, "__get__", lambda self, owner, kind: self if owner is None else MethodType(self, owner)
        )
        with numpy.errstate(all="ignore"), _disable_current_modes():  # What it asks of PyTorch is the kernel's work.
            yield scope
    finally:
        scope.restore()


def interpret(kernel: JITFunction, compiled: Any, grid: tuple[int, ...], arguments: Any, keywords: Any) -> None:
    with _language() as scope:
        if ".tf32" in compiled.asm["ptx"]:  # A small product is made of FMAs, whatever precision it asks for.
            scope.set_attr(_BUILDER, "create_dot", _truncating(_BUILDER.create_dot))
        if "tt.int_to_ptr" not in compiled.asm["ttir"]:  # A table of addresses leads to tensors that are not arguments.
            bounds = _Bounds(kernel.__name__, (arguments, keywords))
            for name, *places in (("masked_load", 0, 1), ("masked_store", 0, 2), ("atomic_rmw", 1, 3)):
                scope.set_attr(_BUILDER, f"create_{name}", bounds.checked(getattr(_BUILDER, f"create_{name}"), *places))
        interpreter.GridExecutor(_rewritten(kernel.fn), kernel.arg_names, grid)(*arguments, **keywords)
