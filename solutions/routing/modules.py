"""Gives a layer a subclass of its own class that routes its calls, and takes it away again."""

import functools
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize

from solutions.routing import layer as routes
from solutions.routing.router import Router

KINDS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose3d, nn.AvgPool3d)


def parameters_of(module: Any) -> tuple[Any, Any]:
    return (None, None) if isinstance(module, nn.AvgPool3d) else (module.weight, module.bias)


def _is_plain_call(x: Any, weight: Any) -> bool:
    """We have no rules for tensor subclasses, `torch.func` or forward mode, and a trace should be portable."""
    plain = type(x) in (torch.Tensor, nn.Parameter) and (weight is None or type(weight) in (torch.Tensor, nn.Parameter))
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return plain and not transformed and not torch.jit.is_tracing() and x.layout == torch.strided and not x.is_nested


def layer_for(module: Any, x: torch.Tensor, output_size: Any = None) -> routes.Layer | str:
    """Takes the arguments of the module's call."""
    layer = routes.layer_of(module)
    if output_size is None or isinstance(layer, str):
        return layer
    extra = module._output_padding(x, output_size, layer.stride, layer.padding, layer.kernel, 3, layer.dilation)
    return layer._replace(output_padding=tuple(extra))


def _forward(self: Any, input: torch.Tensor, *rest: Any, **keywords: Any) -> torch.Tensor:
    layer, (weight, bias) = layer_for(self, input, *rest, **keywords), parameters_of(self)
    if isinstance(layer, routes.Layer):
        if not torch.compiler.is_compiling():
            seen = self._router.prepare(layer, input, weight, bias) if _is_plain_call(input, weight) else None
            if seen and any(seen.choice.route):
                return routes.run(layer, seen.choice.route, *seen.form.operands(input, weight, bias))
        elif not torch.compiler._is_exporting_flag:  # In torch 2.11, is_exporting() is true in any compiled code.
            route = self._router.choose(layer, input, weight, bias).route
            if any(route):
                return routes.run(layer, route, *routes.form_of(layer, input, weight).operands(input, weight, bias))
    return self._unrouted.forward(self, input, *rest, **keywords)


def _blank(base: type) -> Any:
    return object.__new__(_routed_class(base))


@functools.cache
def _routed_class(base: type) -> Any:
    """It has the names of `base`, so that printing and `torch.fx` treat it alike. It is pickled by way of `base`."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (base,), self.__getstate__()

    members = {"forward": _forward, "_unrouted": base, "__reduce_ex__": reduce, "__module__": base.__module__}
    return type(base.__name__, (base,), members)


def router_of(module: nn.Module) -> Router | None:
    return vars(module).get("_router")


def obstacle(module: nn.Module) -> str:
    """Why a layer of one of the KINDS cannot be routed, or ""."""
    if router_of(module):
        return ""
    kind: Any = next(kind for kind in KINDS if isinstance(module, kind))
    for name in ("forward", "_conv_forward"):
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
