"""Takes a model through `torch.export`, and rewrites that program's graph as `fuse` would."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from harness.build.cache import digest
from solutions.geometry import Refused
from solutions.graph import building
from solutions.graph.candidates.blocks import is_convolution
from solutions.graph.canonical import decompositions
from solutions.graph.capture import interpolation, meetings, strided
from solutions.graph.exporting import ones
from solutions.graph.exporting.assumptions import Assumption, points
from solutions.graph.exporting.encoding import encoded
from solutions.graph.exporting.inputs import Input, Open
from solutions.graph.nodes.editing import Editor, aten, tidy_all
from solutions.graph.nodes.values import fake_of
from solutions.graph.splice.buffers import make_buffers
from solutions.graph.splice.ranges import Range, open_factors
from solutions.graph.tracing import arrange
from solutions.ops.fused import BLOCKS, FUSED, FUSED_INTO
from solutions.runtime import Plan, torch_private
from solutions.runtime.kernel import digest_of


class Rewritten(NamedTuple):
    blocks: dict[str, Any]  # Each as the manifest holds it, by the name that the graph calls it.
    plans: list[Plan]
    options: dict[str, Any]  # Inductor's.
    layers: int


def traced(
    model: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], dynamic_shapes: Any, fuses: bool
) -> tuple[Any, list[Any]]:
    """Returns a program in the operators that the backend of `torch.compile` gets, and its unguarded conditions."""
    with ones.decisions() as decided:
        program = torch.export.export(model, arguments, keywords, dynamic_shapes=dynamic_shapes)
    conditions = [*map(torch_private.expression_of, decided), *ones.needed_by_operators(program)]
    with interpolation.kept_whole(program.graph_module) if fuses else contextlib.nullcontext():
        program = program.run_decompositions(torch_private.composite_decompositions() | decompositions.table())
    if written := sorted(program.graph_signature.user_inputs_to_mutate.values()):
        raise ValueError(f"the model writes to its input {', '.join(written)}: have it work on a clone")
    for node in program.graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        program.graph.erase_node(node)  # It would count as a reader of its tensor.
    return program, conditions


def _given(program: Any) -> list[fx.Node]:
    names = set(program.graph_signature.user_inputs)
    return [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]


def _size(program: Any, size: int | torch.SymInt, where: str) -> int | Open:
    if isinstance(size, int) or (expression := torch_private.expression_of(size)).is_Integer:
        return int(size)
    symbol, *others = expression.free_symbols
    shift, scale = expression.subs(symbol, 0), expression.diff(symbol)
    if others or not (scale.is_Integer and scale > 0):
        raise ValueError(f"{where} must follow one Dim, but is {expression}: name its Dim in dynamic_shapes")
    bounds = program.range_constraints[symbol]
    if not bounds.upper.is_Integer:
        raise ValueError(f"{where} has no greatest size, for which kernels must be built: give its Dim a max")
    return Open(str(symbol), int(scale), int(shift), max(int(bounds.lower), 1), int(bounds.upper))


def inputs_of(program: Any, examples: list[torch.Tensor]) -> Iterator[Input]:
    for node, example in zip(_given(program), examples, strict=True):
        sizes = enumerate(fake_of(node).shape)
        found = [_size(program, size, f"dimension {dim} of {node.name}") for dim, size in sizes]
        yield Input(node.name, str(example.dtype), example.device.type, found, list(example.dim_order()))


def require_whole_ranges(program: Any, conditions: list[Any], inputs: list[Input]) -> list[tuple[str, str]]:
    """Raises Refused if the trace fails on a sample of its inputs' sizes. Returns what each call must still check."""
    sizes, names, assumed, found = {}, {}, list[Any](), []
    for node, given in zip(_given(program), inputs, strict=True):
        for dim, (size, traced) in enumerate(zip(given.sizes, fake_of(node).shape, strict=True)):
            if isinstance(size, Open):
                sizes[size.symbol], names[size.symbol] = size, f"dimension {dim} of {given.name}"
                assumed = assumed or torch_private.assumptions_of(traced)
    for each in dict.fromkeys([*assumed, *conditions]):
        if (symbols := {*map(str, each.free_symbols)}) and symbols <= sizes.keys():
            bounds = {symbol: (size.low, size.high) for symbol, size in sizes.items() if symbol in symbols}
            stored = torch_private.as_python(each), " and ".join(names[symbol] for symbol in bounds)
            assumption = Assumption(*stored)
            if not all(map(assumption.holds, points(bounds))):
                raise Refused(assumption.failure)
            found.append(stored)
    return found


def _add_symbols(program: Any, inputs: list[Input]) -> dict[fx.Node, tuple[fx.Node, int, Open]]:
    """The rewrites take each symbol from an input of its own. Returns those, with the size that each comes from."""
    graph, found = program.graph, dict[fx.Node, tuple[fx.Node, int, Open]]()
    for node, given in zip(_given(program), inputs, strict=True):
        for dim, size in enumerate(given.sizes):
            if isinstance(size, Open) and all(size.symbol != each[2].symbol for each in found.values()):
                with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                    found[symbol := graph.placeholder(f"symbol_{size.symbol}")] = node, dim, size
                symbol.meta["val"] = (fake_of(node).shape[dim] - size.shift) // size.scale
    return found


def _drop_symbols(graph: fx.Graph, sources: dict[str, tuple[str, int, Open]]) -> None:
    inputs = {node.name: node for node in graph.find_nodes(op="placeholder")}
    editor = Editor(next(node for node in graph.nodes if node.op != "placeholder"))
    for name, (source, dim, size) in sources.items():
        whole = editor.call(operator.sub, editor.call(aten.sym_size.int, inputs[source], dim), size.shift)
        inputs[name].replace_all_uses_with(editor.call(operator.floordiv, whole, size.scale))
        graph.erase_node(inputs[name])


def _stored_blocks(graph: fx.Graph, plans: list[Plan]) -> dict[str, Any]:
    """Names each block by its picks too, so that it meets no other model's in the process that loads it."""
    found, shipped = {}, {digest_of(plan.source()) for plan in plans}
    for node in (node for node in graph.nodes if node.target in (FUSED, FUSED_INTO)):
        own = BLOCKS[node.args[-1]]
        stored = {"block": encoded(own.block), "picks": encoded([*own.picks.items()])}
        stored["sources"] = sorted(own.sources & shipped)
        found[name := digest(stored)] = stored
        BLOCKS.setdefault(name, own)
        node.args = *node.args[:-1], name
    return found


def rewritten(program: Any, inputs: list[Input], device: torch.device) -> Rewritten:
    """Changes the program in place. Raises Refused if it cannot serve all of its inputs' sizes."""
    module, symbols = program.graph_module, _add_symbols(program, inputs)
    sources = {node.name: (source.name, dim, size) for node, (source, dim, size) in symbols.items()}
    bounds = {torch_private.expression_of(fake_of(node)): each[2][-2:] for node, each in symbols.items()}
    arrange(module.graph, ())
    options = meetings.AS_EAGER if meetings.meets_own_total(module.graph) else {}
    layers = sum(map(is_convolution, module.graph.nodes))
    sizes = Range(open_factors([module.graph]), dict.fromkeys(bounds, 0), device)
    (found,) = building.rewritten([module], device)
    if strided.misleads_inductor(module.graph):
        raise Refused(strided.MISREAD)
    sizes.supply(found.blocks)
    plans = [*found.plans, *sizes.cover(bounds)]
    options = {"layout_optimization": not found.blocks} | options | make_buffers(module.graph)
    _drop_symbols(module.graph, sources)
    tidy_all(module.graph)
    blocks = _stored_blocks(module.graph, plans)
    module.recompile()
    return Rewritten(blocks, plans, options, layers)
