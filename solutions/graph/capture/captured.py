"""Reads a graph as Dynamo has captured it, before it is traced to ATen operators."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from solutions.geometry import Refused
from solutions.runtime import dynamo_private, torch_private

PLAIN = torch.Tensor, torch.nn.Parameter, torch_private.FakeTensor
_PARAMETERS = {
    "avg": "input kernel_size stride padding ceil_mode",
    "lp": "input norm_type kernel_size stride ceil_mode",
}
AVERAGES = {f"{kind}_pool{axes}d": (axes, names.split()) for kind, names in _PARAMETERS.items() for axes in (1, 2, 3)}
MOST_COMPILED_TAPS = 25  # The compiler makes a kernel of its own for a window of so many.
DROPOUTS: dict[Any, tuple[str, ...]] = {
    torch.nn.functional.dropout: ("input", "p", "training"),
    torch.dropout: ("input", "p", "train"),
}


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _reads_a_value(node: fx.Node) -> bool:
    """Under `fullgraph`, a graph may turn a tensor that it has computed into a number."""
    number = isinstance(example_of(node), torch.SymInt | torch.SymFloat | torch.SymBool)
    return number and node.target == "item" and node.all_input_nodes[0].op != "placeholder"


def has_gradients(graph: fx.Graph) -> bool:
    return any(
        getattr(example_of(node), "grad_fn", None) is not None for node in graph.nodes if node.op != "placeholder"
    )


def is_misjudged(axes: int, kernel_size: Any, padding: Any = 0, ceil_mode: Any = False, **_: Any) -> bool:
    """Says whether PyTorch's compiler can get an average's gradient wrong. A size that may change counts as large."""
    sizes = [each if isinstance(each, int) else math.inf for each in torch_private.leaves(kernel_size)]
    taps = math.prod(sizes * (axes // len(sizes)))
    return bool(ceil_mode or (any(torch_private.leaves(padding)) and taps > MOST_COMPILED_TAPS))


def _trains_misjudged(node: fx.Node) -> bool:
    axes, names = AVERAGES.get(getattr(node.target, "__name__", "").partition(".")[0], (0, []))
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return bool(axes) and example_of(node).requires_grad and is_misjudged(axes, **given)


def trains_misjudged_average(graph: fx.Graph) -> bool:
    return any(map(_trains_misjudged, graph.nodes))


def require_fusable(graph: fx.Graph) -> None:
    tensors = filter(torch.is_tensor, map(example_of, graph.nodes))
    if not all(map(dynamo_private.is_plain_fake, tensors)) or any(map(_reads_a_value, graph.nodes)):
        raise Refused("it has sparse or wrapped tensors, as under vmap, or numbers that depend on values")


def subclasses(graph: fx.Graph, examples: Sequence[Any]) -> list[int]:
    """Lists the places of the inputs that are of a subclass, and that Dynamo has traced as plain tensors."""
    fakes = map(example_of, graph.find_nodes(op="placeholder"))
    pairs = enumerate(zip(examples, fakes, strict=True))
    return [
        place for place, (real, fake) in pairs if type(fake) is torch_private.FakeTensor and type(real) not in PLAIN
    ]


def drop_idle_dropouts(module: fx.GraphModule) -> None:
    """Eager PyTorch returns the input of a dropout that drops nothing, where its tracer would make a copy."""
    for target, names in DROPOUTS.items():
        for node in module.graph.find_nodes(op="call_function", target=target):
            given = dict(zip(names, node.args, strict=False)) | node.kwargs
            if given.get(names[2]) is False or given.get("p") == 0:
                node.replace_all_uses_with(given["input"])
                module.graph.erase_node(node)
                module.recompile()


def overlappable(graph: fx.Graph) -> tuple[list[int], list[int]]:
    """Returns the places of the inputs that the graph writes to and of the others, if a caller could overlap them."""
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    given = {i: example_of(n) for i, n in inputs if torch.is_tensor(example_of(n)) and not dynamo_private.is_state(n)}
    written = [place for place, fake in given.items() if dynamo_private.was_written(fake) and len(given) > 1]
    return written, [place for place in given if place not in written]


def symbol_places(graph: fx.Graph) -> dict[Any, int]:
    """Maps each symbol to the place of the input that brings its value."""
    inputs = enumerate(map(example_of, graph.find_nodes(op="placeholder")))
    return {
        symbol: i for i, each in inputs if isinstance(each, torch.SymInt) for symbol in torch_private.symbols_of(each)
    }


def held_sizes(graph: fx.Graph) -> dict[int, torch.dtype]:
    """Finds the inputs whose values Dynamo knows, and so lets stand for a size. The tracer does not know them."""
    inputs = enumerate(map(example_of, graph.find_nodes(op="placeholder")))
    scalars = {i: each for i, each in inputs if torch.is_tensor(each) and not each.dim() and each.device.type == "cpu"}
    return {i: t.dtype for i, t in scalars.items() if not (t.is_floating_point() or dynamo_private.was_written(t))}
