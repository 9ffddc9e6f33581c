"""Says where Dynamo's graphs end, and which of them tell each other that a size has changed.

Dynamo unrolls every loop, and remembers sizes by the code alone. A decoder that is called for each frame of a video
would then give one graph as long as the video, and blocks of one class would open sizes that never change.
"""

import functools
import inspect
from collections import defaultdict
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from solutions.runtime import dynamo_private, torch_private

MOST_UNROLLED = 200  # The convolutions that the repeated calls of one module may add to a graph.
# One call of a model may compile a module's method for this many sizes, as a cache fills. Further ones are left open.
MOST_STAGES = 3
_APART: Any = WeakIdKeyDictionary()


def has_own_code(module: nn.Module) -> bool:
    """Dynamo starts no graph in the `forward` of one of torch's own classes."""
    forward = inspect.getattr_static(type(module), "forward")
    return inspect.isfunction(forward) and not (forward.__module__ or "").startswith("torch.")


def _end_graph_at_repeats(module: nn.Module, earlier_calls: int) -> None:
    """The loop then runs in Python, and the module has graphs of its own."""
    layers = (isinstance(each, torch_private.ConvNd) for each in module.modules())
    if earlier_calls and has_own_code(module) and earlier_calls * sum(layers) > MOST_UNROLLED:
        _APART[module] = True
    if module in _APART and dynamo_private.current_frame().may_break:
        dynamo_private.break_graph("A module that is called many times gets a graph of its own")


def place() -> tuple[Any, int | None]:
    """Names the code that Dynamo is compiling, and its `self` if that is a module with parameters.

    Any other `self` may be made anew for each call, as a VAE's distribution or a replica of `nn.DataParallel` is.
    """
    frame = dynamo_private.current_frame()
    is_module = isinstance(frame.owner, nn.Module) and hasattr(frame.owner, "_modules")  # It may be under construction.
    return frame.code, id(frame.owner) if is_module and next(frame.owner.parameters(), None) is not None else None


@functools.lru_cache(1)
def _graphs_of(call: int) -> dict[Any, dict[Any, int]]:
    """Numbers the graphs that each place has compiled during this call."""
    return defaultdict(dict)


def _memory() -> str:
    """A graph compares its sizes with those that the same module had, at the same stage of earlier calls."""
    frame, (code, owner) = dynamo_private.current_frame(), place()
    stages = _graphs_of(frame.call)[code, owner]
    return f"{owner} {min(stages.setdefault(frame.graph, len(stages)), MOST_STAGES - 1)} "


@functools.cache
def steer(backend: type) -> None:
    dynamo_private.steer_dynamo(backend, _end_graph_at_repeats, _memory)
