"""Gives a layer a subclass of its own class that routes its calls, and takes it away again."""

import copy
import functools
import operator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from solutions.geometry import Arguments
from solutions.replay import native
from solutions.routing import autograd, forms, kinds
from solutions.routing.interception import Interception
from solutions.routing.router import Router
from solutions.routing.settings import arguments_of, settings_of
from solutions.runtime import torch_private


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
    if arguments.kind != "transposed":
        return "it was called with too many arguments"
    geometry = arguments.stride, arguments.padding, arguments.kernel_size, len(arguments.stride), arguments.dilation
    return arguments_of(module, torch_private.output_padding(module, x, output_size, *geometry))


def _traced(router: Router, arguments: Arguments, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor | None:
    """Routes a call that the compiler traces. Returns None if it stays with PyTorch, which fuses a pool itself."""
    if torch_private.is_exporting() or weight is None:
        return None
    if not any(route := router.choose(arguments, x, weight, bias).route):
        return None
    operands = forms.form_of(arguments, x, weight).operands(x, weight, bias)
    return autograd.ROUTED(*operands, str(tuple(arguments)), route)


@torch_private.disable_dynamo  # A compiler that gave up on `_forward` would try each function that it calls.
def _eager(
    self: Any, arguments: Arguments, x: torch.Tensor, weight: Any, bias: Any, usual: bool
) -> torch.Tensor | None:
    """Routes an eager call. A `usual` one has no argument but the input, and leaves a shortcut for its like."""
    seen = self._router.prepare(arguments, x, weight, bias) if _is_plain_call(x, weight) else None
    if not seen:
        return None
    signature, moves = native.signature((), x, weight, bias), any(seen.choice.route)
    if signature and usual and (seen.played or not moves):
        # A setting may be a list, which can change in place.
        self._router.shortcuts[signature] = copy.deepcopy(self._settings(self)), seen.played
    if signature and seen.played:
        return seen.played(x, weight, bias)
    return autograd.run(arguments, seen.choice.route, *seen.form.operands(x, weight, bias)) if moves else None


def _routed(
    self: Any, arguments: Arguments, x: Any, weight: Any, bias: Any, usual: bool = False
) -> torch.Tensor | None:
    if torch.compiler.is_compiling():
        return _traced(self._router, arguments, x, weight, bias)
    return _eager(self, arguments, x, weight, bias, usual)


def _own_forward(self: Any, *given: Any, **keywords: Any) -> Any:
    """Runs the layer's own code, and routes the convolutions that it calls."""
    unrouted = kinds.unrouted(self)
    if getattr(self, "_router", None) is None or not isinstance(self, torch_private.ConvNd):
        return unrouted.forward(self, *given, **keywords)
    with Interception(functools.partial(_routed, self)):
        return unrouted.forward(self, *given, **keywords)


def _forward(self: Any, input: torch.Tensor, *rest: Any, **keywords: Any) -> torch.Tensor:
    """Another tool may keep this method and call it after `restore`, so it must also serve a layer with no router."""
    router, unrouted = getattr(self, "_router", None), kinds.unrouted(self)
    if router is None or kinds.runs_own_code(self, unrouted):
        return _own_forward(self, input, *rest, **keywords)
    (weight, bias), compiling = kinds.parameters_of(self), torch.compiler.is_compiling()
    usual = len(rest) + len(keywords) == 0  # The compiler cannot trace `not` of a tuple that holds traced sizes.
    if usual and not compiling:
        shortcut = router.shortcuts.get(native.signature((), input, weight, bias))
        if shortcut and shortcut[0] == self._settings(self):
            return shortcut[1](input, weight, bias) if shortcut[1] else unrouted.forward(self, input)
    arguments, y = arguments_for(self, input, *rest, **keywords), None
    if isinstance(arguments, Arguments):
        y = _routed(self, arguments, input, weight, bias, usual)
    return unrouted.forward(self, input, *rest, **keywords) if y is None else y


def _timm_forward(self: Any, x: torch.Tensor) -> torch.Tensor:
    return _forward(self, x)


def _blank(base: type) -> Any:
    return object.__new__(_routed_class(base))


@functools.cache
def _routed_class(base: Any) -> Any:
    """Makes a subclass with the names of `base`, so that printing and `torch.fx` treat it alike."""

    @functools.wraps(base.__init__)
    def initialize(self: Any, *arguments: Any, **keywords: Any) -> None:
        base.__init__(self, *arguments, **keywords)
        self._router = Router()

    def reduce(self: Any, protocol: int) -> Any:
        if "_unrouted" not in vars(type(self)):  # Another tool has put a class of its own on top.
            return base.__reduce_ex__(self, protocol)
        return _blank if "_router" in vars(self) else object.__new__, (base,), self.__getstate__()

    members = {"__init__": initialize, "__reduce_ex__": reduce, "__module__": base.__module__}
    members |= {
        "forward": _timm_forward if kinds.pads_same(base) else _forward if kinds.is_stock(base) else _own_forward
    }
    members |= {"_unrouted": base, "_settings": operator.attrgetter(*settings_of(base))}
    return type(base.__name__, (base,), members)


def router_of(module: nn.Module) -> Router | None:
    return vars(module).get("_router")


def obstacle(module: nn.Module) -> str:
    """Says why a layer of one of the KINDS cannot be routed, or returns ""."""
    if not (isinstance(module, torch_private.ConvNd) or kinds.is_stock(kinds.unrouted(module))):
        return "it has its own forward"
    if hasattr(module, "_unrouted"):  # What has wrapped our `forward` since then still calls it.
        return ""
    if "forward" in vars(module):
        return "it has its own forward"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy, and has not run yet"
    return ""


def _own_class(module: Any) -> Any:
    """Returns the layer's class, or the one under that which `parametrize` has made for it and needs on top."""
    return type(module).__base__ if type(module).__module__ == parametrize.__name__ else type(module)


def _set_own_class(module: Any, new: type) -> None:
    top = type(module)
    module.__class__ = new if _own_class(module) is top else type(top.__name__, (new,), dict(vars(top)))


def attach(module: Any) -> Router:
    if not hasattr(module, "_unrouted"):
        _set_own_class(module, _routed_class(_own_class(module)))
    module._router = router_of(module) or Router()
    return module._router


def detach(module: Any) -> None:
    """A class that another tool has put on top of ours stays, since copies may share it. Ours then routes nothing."""
    vars(module).pop("_router", None)
    if "_unrouted" in vars(_own_class(module)):
        _set_own_class(module, module._unrouted)
