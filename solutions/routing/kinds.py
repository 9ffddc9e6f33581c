"""The classes of layer that can be routed, and whether a layer still does what its class was written to do."""

import types
from typing import Any

from torch import nn

from solutions.runtime import torch_private

_NAMES = {
    "Conv": "dense",
    "ConvTranspose": "transposed",
    "AvgPool": "pool",
    "AdaptiveAvgPool": "adaptive_pool",
    "MaxPool": "max_pool",
}
# Each class, with the kind of its Arguments and the number of its axes.
_FORMS = tuple((getattr(nn, f"{name}{axes}d"), kind, axes) for name, kind in _NAMES.items() for axes in (1, 2, 3))
KINDS = tuple(form[0] for form in _FORMS)
# A method that was patched before this import was not written in torch.nn, and so is not among them.
_TORCH_METHODS = tuple(
    method
    for kind in KINDS
    for method in (kind.forward, getattr(kind, torch_private.CONV_FORWARD, None))
    if getattr(method, "__globals__", {}).get("__name__") == kind.__module__
)
_TIMM_MODULES = ("timm.layers.conv2d_same", "timm.models.layers.conv2d_same")


def kind_of(layer_class: type) -> tuple[str, int]:
    """Returns the kind and the number of axes. Any convolution that is not transposed counts as dense here."""
    return next((kind, axes) for base, kind, axes in _FORMS if issubclass(layer_class, base))


def unrouted(module: Any) -> Any:
    """Returns the class that the module had before `accelerate`."""
    return getattr(type(module), "_unrouted", type(module))


def pads_same(layer_class: Any) -> bool:
    """Says whether the class has the `forward` of timm's Conv2dSame. A wrapper may copy its names, but not its code."""
    method = layer_class.forward
    written = isinstance(method, types.FunctionType) and method.__module__ in _TIMM_MODULES
    return written and method.__code__.co_qualname == "Conv2dSame.forward"


def parameters_of(module: Any) -> tuple[Any, Any]:
    return (module.weight, module.bias) if isinstance(module, torch_private.ConvNd) else (None, None)


def is_stock(layer_class: Any) -> bool:
    return layer_class.forward in _TORCH_METHODS or pads_same(layer_class)


def runs_own_code(module: Any, layer_class: Any) -> bool:
    """Says whether the layer makes its weights, or has a method that is not torch.nn's. That may change at any time."""
    if not is_stock(layer_class):
        return True
    if not isinstance(module, torch_private.ConvNd):
        return False
    # The compiler watches a method that is looked up on the layer, but not the layer's dict.
    inner = getattr(module, torch_private.CONV_FORWARD)
    stock = isinstance(inner, types.MethodType) and inner.__self__ is module and inner.__func__ in _TORCH_METHODS
    return not stock or torch_private.is_parametrized(module)
