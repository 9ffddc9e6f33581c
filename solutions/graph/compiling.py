"""The backend of `torch.compile`. It traces and rewrites a graph on its first call with each set of sizes."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from harness.build.journal import JOURNAL
from solutions.epilogue import totals
from solutions.graph import decompositions, hoisting, rewriting
from solutions.graph.blocks import is_convolution
from solutions.graph.editing import VIEWS, kind_of
from solutions.ops import fused, replaying
from solutions.replay import native
from solutions.runtime import torch_private
from solutions.runtime.kernel import Kernel, build_all

MOST_FORMS = 64  # Of one graph. Further sizes go to PyTorch's compiler, which can leave them open.
LEAST_REPLAYED = 8  # Convolutions in a graph. Fewer do not repay the build of the C++ that plays tapes.
NORM_READS = 8  # A norm's second pass reads five tensors or more, and should still be one kernel with what follows it.
_TRACING = threading.RLock()  # torch's tracers keep their state in globals.

# Each line comes with a weak reference to the weights that it is about, if it has any.
Lines = list[tuple[Callable[[], Any], str]]
NOTES: Any = WeakIdKeyDictionary()  # For each parameter, the Lines of every graph that has read it.


def device_type(values: Sequence[Any]) -> str:
    """Says where our kernels would run on these tensors, or returns "". They are emulated only for the harness."""
    on_gpu = any(torch.is_tensor(each) and each.get_device() >= 0 and each.is_cuda for each in values)
    return "cuda" if on_gpu else "cpu" if JOURNAL.supervised else ""


def _is_trivial(node: fx.Node) -> bool:
    ours = getattr(node.target, "namespace", "") == "kernelgauge"
    return ours or node.op != "call_function" or node.target is operator.getitem or kind_of(node) in VIEWS


def _compiled(module: fx.GraphModule, values: Sequence[Any], lines: Lines) -> Callable[..., Any]:
    """Our kernels are built while PyTorch compiles the rest. Under emulation the rest runs as it is."""
    kind = device_type(values)
    if replays := kind in replaying.DEVICES and sum(map(is_convolution, module.graph.nodes)) >= LEAST_REPLAYED:
        native.start()
    notes, plans = rewriting.rewrite(module.graph, kind)
    blocks = [str(node.args[-1]) for node in module.graph.nodes if node.target is fused.FUSED]
    given = dict(zip(module.graph.find_nodes(op="placeholder"), values, strict=True))
    lines += [(weakref.ref(given[w]) if w in given else lambda: None, text) for w, text in notes]
    inputs_of = hoisting.hoist_joins(module.graph)
    module.recompile()
    if kind == "cpu" or all(map(_is_trivial, module.graph.nodes)):
        build_all(map(Kernel, plans), progress=kind == "cuda")
        run = module.forward
    else:
        with ThreadPoolExecutor(1) as thread:
            building = thread.submit(build_all, map(Kernel, plans), progress=True)
            normalizes = any(plan.file == totals.FILE for plan in plans)
            run = torch_private.compile_with_inductor(module, inputs_of(values), NORM_READS * normalizes)
            building.result()
    if replays:
        fused.replay(blocks)
    return lambda *values: run(*inputs_of(values))


def _is_open(tensor: torch.Tensor) -> bool:
    return not all(isinstance(each, int) for each in (*tensor.shape, *tensor.stride()))


class _Number(NamedTuple):
    """Stands in for a tensor of one element."""

    value: float

    def item(self) -> float:
        return self.value


class Graph:
    """Runs one of Dynamo's graphs. A size or a number that Dynamo has left open is fixed here, so each gets a form."""

    def __init__(self, module: fx.GraphModule, lines: Lines) -> None:
        self.module, self.lines = module, lines
        self.forms: dict[tuple[Any, ...], Callable[..., Any]] = {}
        inputs = module.graph.find_nodes(op="placeholder")
        examples = [node.meta.get("example_value") for node in inputs]
        # Dynamo hands over a float as a tensor, which the graph reads with `item`.
        self.floats = [i for i, node in enumerate(inputs) if node.users and all(u.target == "item" for u in node.users)]
        self.numbers = [i for i, each in enumerate(examples) if not torch.is_tensor(each)]
        self.open = [i for i, each in enumerate(examples) if torch.is_tensor(each) and _is_open(each)]

    @functools.cached_property
    def unfused(self) -> Callable[..., Any]:
        return torch.compile(self.module.forward, dynamic=True)

    def __call__(self, *values: Any) -> Any:
        numbers = [values[i] for i in self.numbers] + [values[i].item() for i in self.floats]
        numbers += [(values[i].shape, values[i].stride()) for i in self.open]
        key = (torch_private.tf32_allowed(), *numbers)
        if key not in self.forms:
            if len(self.forms) >= MOST_FORMS:
                return self.unfused(*values)
            with _TRACING:
                self.forms[key] = self._form(values)
        return self.forms[key](*values)

    def _form(self, example: Sequence[Any]) -> Callable[..., Any]:
        fixed = {i: example[i] for i in self.numbers} | {i: _Number(example[i].item()) for i in self.floats}
        places = [i for i in range(len(example)) if i not in fixed]
        for each in (example[i] for i in places if isinstance(example[i], torch.nn.Parameter)):
            NOTES.setdefault(each, {})[id(self.lines)] = self.lines

        def function(*tensors: torch.Tensor) -> Any:
            return self.module(
                *(value for _, value in sorted((fixed | dict(zip(places, tensors, strict=True))).items()))
            )

        def lazily(module: fx.GraphModule, fakes: Any) -> Callable[..., Any]:
            """The compilers run on the first call, where the tensors are real and no tracer is at work."""
            made: list[Callable[..., Any]] = []

            def run(tensors: list[torch.Tensor]) -> Any:
                if not made:
                    with _TRACING, torch_private.without_dispatch_modes():  # torch watches a first call with one.
                        made.append(_compiled(module, tensors, self.lines))
                return made[0](*tensors)

            return torch_private.boxed(run)

        traced = torch_private.traced_to_aten(function, [example[i] for i in places], lazily, decompositions.table())
        return lambda *values: traced(*[values[i] for i in places])


def _reads_a_value(node: fx.Node) -> bool:
    """Under `fullgraph`, a graph may turn a tensor that it has computed into a number."""
    number = isinstance(node.meta.get("example_value"), torch.SymInt | torch.SymFloat | torch.SymBool)
    return number and node.target == "item" and node.all_input_nodes[0].op != "placeholder"


def compile_graph(module: fx.GraphModule, examples: Sequence[Any], lines: Lines) -> Callable[..., Any]:
    kind, results = device_type(examples), module.graph.output_node().all_input_nodes
    if not kind:
        return module.forward
    values = [node.meta.get("example_value") for node in module.graph.nodes]
    plain = all(torch_private.is_plain_fake(each) for each in values if torch.is_tensor(each))
    plain = plain and not any(map(_reads_a_value, module.graph.nodes))
    gradients = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in examples)
    gradients = gradients or any(
        getattr(node.meta.get("example_value"), "requires_grad", False) and node.op != "placeholder" for node in results
    )
    if plain and not gradients:
        return Graph(module, lines)
    why = (
        "the call needs gradients"
        if gradients
        else "it has sparse tensors, subclasses, or numbers that depend on values"
    )
    lines.append((lambda: None, f"left to PyTorch ({why})"))
    return torch_private.compile_with_inductor(module, list(examples)) if kind == "cuda" else module.forward


def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """This is `torch.compile(model, backend="kernelgauge")`."""
    return compile_graph(module, examples, [])
