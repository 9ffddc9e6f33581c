"""Runs each pass of a layer by either route: our operators, or PyTorch's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from solutions.geometry import POOLS, Arguments, paddings_of
from solutions.ops.convolution import DENSE, DEPTHWISE, POINTWISE, TRANSPOSED, MaybeTensors
from solutions.ops.max_pooling import MAX_POOL, POOLING
from solutions.ops.operator import Tensors
from solutions.ops.pooling import POOL
from solutions.runtime import kernel, torch_private
from solutions.runtime.selection import Route

PASSES = ("forward", "input", "weight")  # The bias's gradient goes with the weights'.
# A pool moves whole, because each side's backward pass reads what its own forward pass has kept.
POOL_CALLS = ("without gradients", "with gradients")
CONVOLUTIONS = {each.kind: each for each in (DENSE, DEPTHWISE, POINTWISE, TRANSPOSED)}


def _their_pool(a: Arguments, x: torch.Tensor) -> Any:
    axes = len(a.stride)
    if a.kind == "adaptive_pool":
        size = [wanted or extent for wanted, extent in zip(a.output_size, x.shape[2:], strict=True)]
        return getattr(functional, f"adaptive_avg_pool{axes}d")(x, size)
    if a.kind == "max_pool":
        return getattr(functional, f"max_pool{axes}d")(x, *MAX_POOL.values(a), return_indices=a.indices)
    return getattr(functional, f"avg_pool{axes}d")(x, *POOL.values(a)[: 6 if axes > 1 else 5])


def _theirs(a: Arguments, x: torch.Tensor) -> tuple[tuple[Any, ...], list[int]]:
    """Returns the settings of `torch.convolution`, which pads both sides alike, and what `pad` must add before it."""
    padding, further = a.padding, []
    if not padding:
        pairs = paddings_of(x.shape[2:], a.kernel_size, a.stride, (), a.dilation)
        padding = [before for before, _ in pairs]
        further = [amount for before, after in reversed(pairs) for amount in (0, after - before)]
    settings = a.stride, padding, a.dilation, a.kind == "transposed", a.output_padding, a.groups
    return settings, further if any(further) else []


def _is_direct(tensor: torch.Tensor) -> bool:
    """Says whether nothing would see an operator's call. The dispatcher costs the host several times a launch."""
    if torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled():
        return False
    if torch_private.dispatch_modes():
        return kernel.is_observed()
    return type(tensor) is torch.Tensor and not (tensor.is_neg() or torch.compiler.is_compiling())


def forward(arguments: Arguments, ours: bool, x: torch.Tensor, weight: Any, bias: Any) -> Any:
    if arguments.kind in POOLS:
        return POOLING[arguments.kind].call_checked(arguments, None, x) if ours else _their_pool(arguments, x)
    if not ours:
        settings, further = _theirs(arguments, x)
        return torch.convolution(functional.pad(x, further) if further else x, weight, bias, *settings)
    operator = CONVOLUTIONS[arguments.kind]
    return (operator.run if _is_direct(x) else operator.forward)(x, weight, bias, *operator.values(arguments))


def routed_pool(arguments: Arguments, route: Route, x: torch.Tensor) -> Any:
    return forward(arguments, route[torch.is_grad_enabled() and x.requires_grad], x, None, None)


def gradients(arguments: Arguments, ours: bool, tensors: Tensors, wanted: Sequence[bool]) -> MaybeTensors:
    """Takes a convolution's dy, input and weights. Returns the gradients of the input, the weights and the bias."""
    dy, x, weight = tensors
    if not any(wanted):
        return [None] * 3
    if ours:
        operator = CONVOLUTIONS[arguments.kind]
        return operator.gradients(operator.values(arguments), tensors, wanted, _is_direct(dy))
    settings, further = _theirs(arguments, x)
    x = functional.pad(x, further) if further else x
    found = torch.ops.aten.convolution_backward(dy, x, weight, [dy.shape[1]], *settings, wanted)
    dx, *rest = [gradient if wanted[index] else None for index, gradient in enumerate(found)]
    return [functional.pad(dx, [-n for n in further]) if further and dx is not None else dx, *rest]


def routed_gradients(arguments: Arguments, route: Route, tensors: Tensors, wanted: Sequence[bool]) -> MaybeTensors:
    """Batched gradients go to PyTorch, because our operators have no rules for `vmap` or `is_grads_batched`."""
    batched = not torch.compiler.is_compiling() and torch_private.is_batched(tensors[0])
    for_input, for_weight = (False, False) if batched else route[1:]
    if for_input == for_weight:
        return gradients(arguments, for_input, tensors, wanted)
    _, dweight, dbias = gradients(arguments, for_weight, tensors, (False, *wanted[1:]))
    return [gradients(arguments, for_input, tensors, (wanted[0], False, False))[0], dweight, dbias]
