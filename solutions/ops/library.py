"""The one way to define an operator: its schema, its fake kernel, its derivative and its autocast rule."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from solutions.runtime import torch_private

LIBRARY = torch.library.Library("kernelgauge", "FRAGMENT")
_bits = torch_private.bits_of_keys
# Under autograd, a plain tensor's call would only come back to `run`. Any other key has something to do on the way.
_PASSED_KEYS = _bits(torch_private.key_set("CPU", "CUDA", "ADInplaceOrView", "BackendSelect"))
_OTHER_KEYS = _bits(torch_private.AFTER_AUTOGRAD) & ~_PASSED_KEYS
_PLAIN_KEYS = _PASSED_KEYS | _bits(torch_private.key_set("AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"))
_failures: ContextVar[list[Exception]] = ContextVar("failures")


class Derivative(NamedTuple):
    save: Callable[[Any, Sequence[Any], Any], None]  # It takes the context, the call's values and its result.
    # It takes the context and a cotangent for each output, and returns the gradients of the first few values.
    backward: Callable[..., Sequence[torch.Tensor | None]]


def is_autocast(value: object) -> bool:
    """Says whether autocast converts the value."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """Returns None where autocast is off, and on a device that we do not serve, which may not have it."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type
    return torch.get_autocast_dtype(kind) if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind) else None


def autocast_to(dtype: torch.dtype, values: Sequence[Any]) -> list[Any]:
    return [each.to(dtype) if is_autocast(each) else each for each in values]


def _needs_autograd(values: Sequence[Any]) -> bool:
    """In forward mode our autograd function raises an error, where the plain call would drop the tangent."""
    return (torch.is_grad_enabled() and torch_private.any_requires_grad(*values)) or torch_private.in_forward_mode()


def is_plain_call(tensors: Sequence[Any]) -> bool:
    """Says whether the dispatcher would only apply autocast and call `run`. It costs the host a third of a call."""
    if torch.compiler.is_compiling() or _needs_autograd(tensors):
        return False
    if torch.overrides.has_torch_function(tensors) or torch_private.is_profiling():
        return False
    keys = _bits(torch_private.keys_of_thread())
    for each in tensors:
        if each is not None:
            keys |= _bits(torch_private.keys_of(each))
    return not keys & ~_PLAIN_KEYS


@contextlib.contextmanager
def raising_failures() -> Iterator[None]:
    """Raises the first error of any of our operators inside it. AOTInductor's code only logs that, and goes on."""
    token = _failures.set(failures := list[Exception]())
    try:
        yield
    finally:
        _failures.reset(token)
        if failures:
            raise failures[0]


def _watched(run: Callable[..., Any]) -> Callable[..., Any]:
    def call(*values: Any) -> Any:
        try:
            return run(*values)
        except Exception as error:
            _failures.get([]).append(error)
            raise

    return call


def define(
    name: str,
    signature: str,
    run: Callable[..., Any],
    fake: Callable[..., Any] | None,
    derivative: Derivative | None = None,
    autocast: bool = False,
) -> Any:
    """Without a `fake` kernel, compilers and autograd look into `run` and see the operators that it calls."""
    # An output's layout follows the input's, so a compiler may not hand over the input in another.
    LIBRARY.define(name + signature, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    LIBRARY.impl(name, _watched(run), "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    operator = getattr(torch.ops.kernelgauge, name).default
    if fake:
        torch.library.register_fake(operator, fake, lib=LIBRARY)
    if derivative:
        LIBRARY.impl(operator, _autograd_kernel(operator, run, derivative), "Autograd", with_keyset=True)
    for device in ("CUDA", "CPU") * autocast:
        LIBRARY.impl(operator, _autocast_kernel(operator, device), f"Autocast{device}")
    return operator


def _autograd_kernel(operator: Any, run: Callable[..., Any], derivative: Derivative) -> Callable[..., Any]:
    """Does what `torch.library.register_autograd` does, which costs the host more than the rest of a call."""

    def below(keys: Any, values: Sequence[Any]) -> Any:
        with torch_private.below_autograd():
            return operator.redispatch(keys & torch_private.AFTER_AUTOGRAD, *values)

    def forward(ctx: Any, *values_and_keys: Any) -> Any:
        values, keys = values_and_keys[:-1], values_and_keys[-1]
        result = below(keys, values) if _bits(keys) & _OTHER_KEYS else run(*values)
        derivative.save(ctx, values, result)
        return tuple(result) if type(result) is list else result

    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        found = derivative.backward(ctx, *cotangents)
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(operator.name().replace("::", "_"), (torch.autograd.Function,), members)
    # The class's own `apply` adds only what `torch.func` needs, which takes the host longer than a launch.
    apply = super(torch.autograd.Function, function).apply

    def kernel(keys: Any, *values: Any) -> Any:
        if _needs_autograd(values):
            return (function.apply if torch_private.in_functorch() else apply)(*values, keys)
        return below(keys, values) if _bits(keys) & _OTHER_KEYS else run(*values)

    return kernel


def _autocast_kernel(operator: Any, device: str) -> Callable[..., Any]:
    """Runs the operator in the lower precision, as autocast does a convolution."""
    excluded, device_type = torch_private.key_set(f"Autocast{device}"), device.lower()

    def kernel(*values: Any) -> Any:
        dtype = torch.get_autocast_dtype(device_type)
        with torch_private.excluding(excluded):
            return operator(*autocast_to(dtype, values))

    return kernel
