"""A routed layer as one autograd node, and the operator by which `torch.compile` reaches that node."""

import ast
import functools
from typing import Any

import torch

from solutions.geometry import POOLS, Arguments
from solutions.ops.library import define
from solutions.routing import decisions, routes, trials
from solutions.runtime.selection import Route


class _Routed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, arguments: Arguments, route: Route) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.arguments, ctx.route = arguments, route
        return routes.forward(arguments, route[0], x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        found = routes.routed_gradients(ctx.arguments, ctx.route, (dy, *ctx.saved_tensors), ctx.needs_input_grad[:3])
        return *found, None, None


def run(arguments: Arguments, route: Route, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    """Runs a layer by its route, under autograd."""
    if arguments.kind in POOLS:
        return routes.routed_pool(arguments, route, x)
    if not (torch.is_grad_enabled() and any(route)):
        return routes.forward(arguments, route[0], x, weight, bias)
    return _Routed.apply(x, weight, bias, arguments, route)


@functools.lru_cache(maxsize=4096)
def _settled(entry: trials.LayerCall, route: Route, wanted: tuple[bool, ...]) -> Route:
    if route == decisions.OPEN.route:
        route = decisions.at_first_sight(entry, wanted).route
    return trials.less_general(route, trials.routed_kernels(entry.arguments, route, entry.operands(), wanted))


def _traced(x: torch.Tensor, weight: Any, bias: Any, text: str, route: Route) -> torch.Tensor:
    entry = trials.LayerCall.as_given(Arguments(*ast.literal_eval(text)), x, weight, bias)
    route = decisions.apart(_settled, entry, tuple(route), trials.wanted_gradients(x, weight, bias))
    return run(entry.arguments, route, x, weight, bias)


# The compiler traces it away, and keeps the public operators that it calls. The layer's arguments travel as text.
ROUTED = define(
    "routed", "(Tensor input, Tensor weight, Tensor? bias, str layer, bool[] route) -> Tensor", _traced, None
)
