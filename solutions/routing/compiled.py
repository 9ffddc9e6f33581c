"""Settles a route while the compiler traces a layer, and remembers it for the report."""

import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from solutions.geometry import Arguments, Layout
from solutions.routing import race
from solutions.routing.routes import Route
from solutions.runtime import torch_private

clock = itertools.count()  # It puts traced calls and the making of routers in order.
# For each traced call: when it came, the route that it asked for and the one that it got. Layers of one kind share
# their graphs, so a call cannot be tied to one layer.
_TRACED: dict[race.Entry, tuple[int, Route, Route]] = {}


def _layout(tensor: torch.Tensor) -> Layout:
    """Takes sizes that are left open as they were in the traced call. Only speed depends on them."""
    size, stride = (tuple(map(torch_private.example_of, each)) for each in (tensor.shape, tensor.stride()))
    return Layout(size, stride)


@functools.lru_cache(maxsize=4096)
def _tuned(entry: race.Entry, route: Route, wanted: tuple[bool, ...]) -> Route:
    @torch.no_grad()
    def plan() -> Route:
        return race.less_general(route, race.routed_kernels(entry.arguments, route, entry.operands(), wanted))

    # Planning needs real tensors, and a new thread has none of the modes by which the compiler fakes and traces them.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(plan).result()


def tuned_route(arguments: Arguments, route: Route, x: torch.Tensor, weight: Any, bias: Any) -> Route:
    """Returns the route less the passes that only a general kernel takes."""
    layouts = tuple(None if each is None else _layout(each) for each in (x, weight, bias))
    entry = race.Entry(arguments, layouts, x.dtype, x.device)
    given = _tuned(entry, tuple(route), race.wanted_gradients(x, weight, bias))
    _TRACED[entry] = next(clock), tuple(route), given
    return given


def traced(arguments: Arguments, weight: Any, since: int) -> Iterator[tuple[race.Entry, Route, Route]]:
    """Yields the calls that were traced after a time of `clock`, for layers with these settings and such weights."""
    for entry, (time, asked, given) in list(_TRACED.items()):
        weights = entry.layouts[1]
        if time > since and entry.arguments == arguments and (weights is None or weights.size == weight.shape):
            yield entry, asked, given
