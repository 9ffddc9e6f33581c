"""The operators that a routed convolution leaves in a compiled graph.

Unlike the public ones they take whatever layout the compiler has, and play tapes. Only the outer one is known to
autograd, and it is traced away, so a compiled step pays for no check of it. A layer travels as text, which keeps its
meaning in the compiler's caches.
"""

import ast
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from solutions import convolution, library
from solutions.replay.recording import Tensors
from solutions.routing import layer as routes
from solutions.routing import passes
from solutions.routing.layer import Layer, Route


@functools.lru_cache(maxsize=4096)
def _layer(text: str) -> Layer:
    return Layer(*ast.literal_eval(text))


@functools.lru_cache(maxsize=4096)
def _passes(text: str) -> passes.Ours:
    return passes.ours(_layer(text))


def _define(name: str, signature: str, run: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    library.LIBRARY.define(name + signature, tags=(*tags, torch.Tag.pt2_compliant_tag))
    library.LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kernelgauge::{name}", fake, lib=library.LIBRARY)
    return getattr(torch.ops.kernelgauge, name).default


def _present(found: Tensors) -> list[torch.Tensor]:
    return [each for each in found if each is not None]


_FORWARD = _define(
    "routed_forward",
    "(Tensor input, Tensor weight, Tensor? bias, str layer) -> Tensor",
    lambda x, weight, bias, text: _passes(text).forward((x, weight, bias), 0)[0],
    lambda x, weight, bias, text: routes.forward(_layer(text), True, x, weight, bias),
    torch.Tag.flexible_layout,
)
_BACKWARD = _define(
    "routed_backward",
    "(Tensor grad, Tensor input, Tensor weight, int wanted, str layer) -> Tensor[]",
    lambda dy, x, weight, wanted, text: _present(_passes(text).gradients((dy, x, weight), wanted)),
    lambda dy, x, weight, wanted, text: _present(
        routes.gradients(_layer(text), True, dy, x, weight, routes.flags(wanted))
    ),
)


def _align_layouts(node: Any, dy: Any, x: Any, *rest: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Has Inductor write dy with its channels where x has them. Left to itself it may not, and we would copy dy."""
    from torch._inductor import ir

    x = ir.ExternKernel.realize_input(x)
    strides = ir.as_storage_and_layout(x, freeze=True)[1].stride
    ranks = list(reversed(range(len(strides))))
    if strides[1] == 1:
        ranks = [ranks[0], 0, *ranks[1:-1]]
    return (ir.ExternKernel.require_stride_order(dy, ranks), x, *rest), {}


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, text: str, route: Route) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.text, ctx.route = text, route
        return _FORWARD(x, weight, bias, text) if route[0] else routes.forward(_layer(text), False, x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        def gradients(layer: Layer, ours: bool, dy: Any, x: Any, weight: Any, wanted: Any) -> convolution.Gradients:
            if not (ours and any(wanted)) or torch.is_grad_enabled():
                return routes.gradients(layer, ours, dy, x, weight, wanted)
            found = iter(_BACKWARD(dy, x, weight, routes.bits(wanted), ctx.text))
            return [next(found) if want else None for want in wanted]

        # Inductor is slow to import, so it is told only once it is at work.
        if (lowering := sys.modules.get("torch._inductor.lowering")) and _BACKWARD not in lowering.lowerings:
            lowering.make_fallback(_BACKWARD, layout_constraint=_align_layouts, warn=False)
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        return *routes.routed_gradients(_layer(ctx.text), ctx.route, dy, x, weight, wanted, gradients), None, None


library.LIBRARY.define(
    "routed(Tensor input, Tensor weight, Tensor? bias, str layer, bool[] route) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
library.LIBRARY.impl("routed", lambda *arguments: _Traced.apply(*arguments), "CompositeImplicitAutograd")


def run(layer: Layer, route: Route, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    """`torch.compile` can trace this."""
    if layer.kind == "pool":
        return routes.run(layer, route, x, weight, bias)
    return torch.ops.kernelgauge.routed(x, weight, bias, str(tuple(layer)), route)
