"""Lets an eager call skip the dispatcher and Python's autograd, which cost the host more than its launches do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from solutions.geometry import Arguments
from solutions.ops.library import autocast_dtype, is_autocast
from solutions.replay import native, recording
from solutions.replay.recording import Function, Node, Tensors
from solutions.runtime import cache, kernel, torch_private

DEVICES = ("cuda",)  # Under emulation the host's share does not matter.


class Passes(NamedTuple):
    """The parts of `recording.node`, for calls with the same layouts as the one that they were made for."""

    name: str
    forward: Function
    gradients: Function
    keeps_input: bool
    autocast: bool = False


def _starts_replay(tensors: Tensors) -> bool:
    """The C++ takes a while to build, so only a call that needs gradients asks for it. Those gain the most."""
    x = tensors[0]
    if not (torch.is_grad_enabled() and torch_private.any_requires_grad(*tensors)):
        return False
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.device.type not in DEVICES:
        return False
    return not (torch_private.dispatch_modes() or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def _node(passes: Passes, tensors: Tensors) -> Node:
    node = recording.node(passes.name, passes.forward, passes.gradients, passes.gradients, passes.keeps_input)
    lower = autocast_dtype(tensors[0]) if passes.autocast else None
    casts = [lower is not None and is_autocast(each) and each.dtype != lower for each in tensors]
    if not any(casts):
        return node
    return lambda *given: node(*[each.to(lower) if cast else each for each, cast in zip(given, casts, strict=True)])


def signature_of(settings: tuple[Any, ...], tensors: Tensors) -> bytes | None:
    """Returns all that decides how a call goes, or None if it may not be replayed."""
    return None if torch.compiler.is_compiling() or kernel.is_observed() else native.signature(settings, *tensors)


def node_for(passes: Callable[[Arguments, Any], Passes | None], arguments: Arguments, tensors: Tensors) -> Node | None:
    """Returns what replays this call, or None if it must go through the dispatcher."""
    if torch.compiler.is_compiling() or kernel.is_observed():
        return None
    signature = native.signature((), *tensors)
    if not signature and _starts_replay(tensors) and native.module():
        signature = native.signature((), *tensors)
    if not signature:
        return None
    try:
        return cache.CALLS[signature, arguments]
    except KeyError:
        made = passes(arguments, tensors[0]) if tensors[0].device.type in DEVICES else None
        return cache.keep((signature, arguments), _node(made, tensors) if made else None)
