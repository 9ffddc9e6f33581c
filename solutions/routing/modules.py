"""Gives a layer a subclass of its own class that routes its calls, and takes it away again."""

import functools
import operator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from solutions.geometry import Arguments
from solutions.replay import native
from solutions.routing import autograd, forms, rules
from solutions.routing.router import Router
from solutions.routing.settings import arguments_of, settings_of
from solutions.runtime import torch_private

KINDS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose3d, nn.AvgPool3d)


def parameters_of(module: Any) -> tuple[Any, Any]:
    return (None, None) if isinstance(module, nn.AvgPool3d) else (module.weight, module.bias)


def _is_plain_call(x: Any, weight: Any) -> bool:
    """We have no rules for tensor subclasses, `torch.func` or forward mode, and a trace should be portable."""
    plain = type(x) in (torch.Tensor, nn.Parameter) and (weight is None or type(weight) in (torch.Tensor, nn.Parameter))
    transformed = torch_private.in_functorch() or torch_private.in_forward_mode()
    return plain and not transformed and not torch.jit.is_tracing() and x.layout == torch.strided and not x.is_nested


def arguments_for(module: Any, x: torch.Tensor, output_size: Any = None) -> Arguments | str:
    """Reads the module's settings for one call, which may ask for a size of output."""
    arguments = arguments_of(module)
    if output_size is None or isinstance(arguments, str):
        return arguments
    geometry = arguments.stride, arguments.padding, arguments.kernel_size, 3, arguments.dilation
    return arguments_of(module, torch_private.output_padding(module, x, output_size, *geometry))


def _traced(self: Any, arguments: Arguments, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor | None:
    """Routes a call that the compiler traces. Returns None if the call stays with PyTorch."""
    if torch_private.is_exporting():
        return None
    route = self._router.choose(arguments, x, weight, bias).route
    # A compiler fuses the bias and spares the host, so a pointwise layer must win without either.
    if not any(route) or (arguments.kind == "pointwise" and any(rules.slower(arguments, x, weight, bias=None))):
        return None
    return autograd.run(arguments, route, *forms.form_of(arguments, x, weight).operands(x, weight, bias))


@torch_private.disable_dynamo  # A compiler that gave up on `_forward` would try each function that it calls.
def _eager(
    self: Any, arguments: Arguments, x: torch.Tensor, weight: Any, bias: Any, usual: bool
) -> torch.Tensor | None:
    """Routes an eager call. A `usual` one has no argument but the input, and leaves a shortcut for its like."""
    seen = self._router.prepare(arguments, x, weight, bias) if _is_plain_call(x, weight) else None
    if not seen:
        return None
    signature, moves = native.signature(x, weight, bias), any(seen.choice.route)
    if signature and usual and (seen.played or not moves):
        self._router.shortcuts[signature] = self._settings(self), seen.played
    if signature and seen.played:
        return seen.played(x, weight, bias)
    return autograd.run(arguments, seen.choice.route, *seen.form.operands(x, weight, bias)) if moves else None


def _forward(self: Any, input: torch.Tensor, *rest: Any, **keywords: Any) -> torch.Tensor:
    (weight, bias), compiling = parameters_of(self), torch.compiler.is_compiling()
    usual = len(rest) + len(keywords) == 0  # The compiler cannot trace `not` of a tuple that holds traced sizes.
    if usual and not compiling:
        settings, played = self._router.shortcuts.get(native.signature(input, weight, bias), (None, None))
        if settings == self._settings(self):
            return played(input, weight, bias) if played else self._unrouted.forward(self, input)
    arguments, y = arguments_for(self, input, *rest, **keywords), None
    if isinstance(arguments, Arguments):
        operands = input, weight, bias
        y = _traced(self, arguments, *operands) if compiling else _eager(self, arguments, *operands, usual)
    return self._unrouted.forward(self, input, *rest, **keywords) if y is None else y


def _blank(base: type) -> Any:
    return object.__new__(_routed_class(base))


@functools.cache
def _routed_class(base: type) -> Any:
    """Makes a subclass with the names of `base`, so that printing and `torch.fx` treat it alike."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (base,), self.__getstate__()

    members = {"forward": _forward, "_unrouted": base, "__reduce_ex__": reduce, "__module__": base.__module__}
    members["_settings"] = operator.attrgetter(*settings_of(base))
    return type(base.__name__, (base,), members)


def router_of(module: nn.Module) -> Router | None:
    return vars(module).get("_router")


def obstacle(module: nn.Module) -> str:
    """Says why a layer of one of the KINDS cannot be routed, or returns ""."""
    if router_of(module):
        return ""
    kind: Any = next(kind for kind in KINDS if isinstance(module, kind))
    for name in ("forward", torch_private.CONV_FORWARD):
        if name in vars(module) or getattr(type(module), name, None) is not getattr(kind, name, None):
            return f"it has its own {name}"
    if parametrize.is_parametrized(module):
        return "it is parametrized"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy, and has not run yet"
    return ""


def attach(module: Any) -> Router:
    if not router_of(module):
        module.__class__, module._router = _routed_class(module.__class__), Router()
    return module._router


def detach(module: Any) -> None:
    if router_of(module):
        # A parametrization that came later has put a class of its own on top.
        if parametrize.is_parametrized(module):
            type(module).__bases__ = (module._unrouted,)
        else:
            module.__class__ = module._unrouted
        del module._router
