"""Runs each pass of a layer by either route: our operators, or PyTorch's."""

from collections.abc import Sequence
from typing import Any

import torch

from solutions.geometry import Arguments, is_channels_last
from solutions.ops.convolution import DENSE, DEPTHWISE, POINTWISE, TRANSPOSED, MaybeTensors
from solutions.ops.operator import Tensors
from solutions.ops.pooling import POOL
from solutions.runtime import kernel, torch_private

PASSES = ("forward", "input", "weight")  # The bias's gradient goes with the weights'.
Route = tuple[bool, ...]  # For each pass, whether it is ours.
CONVOLUTIONS = {each.kind: each for each in (DENSE, DEPTHWISE, POINTWISE, TRANSPOSED)}


def bits(wanted: Sequence[bool]) -> int:
    return sum(want << index for index, want in enumerate(wanted))


def flags(wanted: int) -> tuple[bool, ...]:
    return tuple(bool(wanted >> index & 1) for index in range(3))


def _theirs(a: Arguments) -> tuple[Any, ...]:
    return a.stride, a.padding, a.dilation, a.kind == "transposed", a.output_padding, a.groups


def _is_direct(tensor: torch.Tensor) -> bool:
    """Says whether nothing would see an operator's call. The dispatcher costs the host several times a launch."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    watched = torch_private.dispatch_modes()
    return kernel.is_observed() if watched else type(tensor) is torch.Tensor and not tensor.is_neg()


def forward(arguments: Arguments, ours: bool, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    if arguments.kind == "pool":
        return (POOL.forward if ours else torch.nn.functional.avg_pool3d)(x, *POOL.values(arguments))
    if not ours:
        return torch.convolution(x, weight, bias, *_theirs(arguments))
    operator = CONVOLUTIONS[arguments.kind]
    return (operator.run if _is_direct(x) else operator.forward)(x, weight, bias, *operator.values(arguments))


def gradients(arguments: Arguments, ours: bool, tensors: Tensors, wanted: Sequence[bool]) -> MaybeTensors:
    """Takes dy, the input and the weights. Returns the gradients of the input, the weights and the bias."""
    dy, x, _ = tensors
    if not any(wanted):
        return [None] * 3
    if arguments.kind == "pool" and ours:
        return [POOL.backward(dy, x.shape, is_channels_last(x), *POOL.values(arguments)), None, None]
    if arguments.kind == "pool":
        return [torch.ops.aten.avg_pool3d_backward(dy, x, *POOL.values(arguments)), None, None]
    if ours:
        operator = CONVOLUTIONS[arguments.kind]
        return operator.gradients(operator.values(arguments), tensors, wanted, _is_direct(dy))
    found = torch.ops.aten.convolution_backward(*tensors, [dy.shape[1]], *_theirs(arguments), wanted)
    return [gradient if wanted[index] else None for index, gradient in enumerate(found)]


def routed_gradients(
    arguments: Arguments, route: Route, tensors: Tensors, wanted: Sequence[bool], one_way: Any = gradients
) -> MaybeTensors:
    """Batched gradients go to PyTorch, because our operators have no rules for `vmap` or `is_grads_batched`."""
    batched = not torch.compiler.is_compiling() and torch_private.is_batched(tensors[0])
    for_input, for_weight = (False, False) if batched else route[1:]
    if for_input == for_weight:
        return one_way(arguments, for_input, tensors, wanted)
    _, dweight, dbias = one_way(arguments, for_weight, tensors, (False, *wanted[1:]))
    return [one_way(arguments, for_input, tensors, (wanted[0], False, False))[0], dweight, dbias]
