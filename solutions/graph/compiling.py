"""The backend of `torch.compile`. It rewrites a graph in ATen operators, and has Inductor take the rest."""

import contextlib
import itertools
import types
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from harness.build.journal import JOURNAL
from solutions.geometry import Refused
from solutions.graph.building import CUDA_GRAPHS, Call, Passes
from solutions.graph.capture import captured, frames, strided
from solutions.graph.report import Report
from solutions.graph.splice.ranges import Range
from solutions.graph.tracing import Traced, Untraceable
from solutions.runtime import dynamo_private, inductor_private, torch_private

COMPILED = ("cuda",)  # The devices on which Inductor takes what is left. Under emulation that runs as it is.
MOST_HELD_SIZES = 64  # Values of a size that a tensor holds. Each takes a graph, and further ones run as they are.

Run = Callable[..., Any]
# The shapes that each input of each place in the code has had. Dynamo leaves a size open only once it has seen two.
_SHAPES: dict[tuple[Any, str], set[tuple[int, ...]]] = defaultdict(set)
_numbers = itertools.count()


def device_type(values: Sequence[Any]) -> str:
    """Says where our kernels would run on these tensors, or returns "". They are emulated only for the harness."""
    on_gpu = any(torch.is_tensor(each) and each.get_device() >= 0 and each.is_cuda for each in values)
    return "cuda" if on_gpu else "cpu" if JOURNAL.supervised else ""


class Graph:
    """One of Dynamo's graphs, compiled. A call that breaks what it was compiled for goes to a graph of its own."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], compiler: "Compiler") -> None:
        self.module, self.compiler, self.report = module, compiler, compiler.report
        _ = module.code  # Dynamo writes it only when it is asked for, which it could not do as it traced a call.
        self.written, self.others = captured.overlappable(module.graph)
        self.tf32, self.place = torch_private.tf32_allowed(), frames.place()
        self.range: Range | None = None
        self.pending: list[Callable[[], None]] = []  # What the first call waits for.
        self._fixed: dict[bool, Run] = {}
        self.run: Run = module.forward
        kind, symbols, options = device_type(examples), captured.symbol_places(module.graph), compiler.options
        device = next((each.device for each in examples if torch.is_tensor(each) and each.is_cuda), torch.device(kind))
        # DDP cuts the graph of one place into parts, which have other parameters.
        state = tuple(node.name for node in module.graph.find_nodes(op="placeholder") if dynamo_private.is_state(node))
        part = self.place, state if dynamo_private.is_cut_by_ddp() else ()
        call = Call(module.graph, device, kind in COMPILED, options, part, symbols, self._seen(examples, symbols))
        try:
            traced = Traced(module, examples, kind, call.compiles, bool(options.get(CUDA_GRAPHS)))
        except Untraceable as why:
            if isinstance(why.__cause__, torch_private.ReadsValue) and (held := captured.held_sizes(module.graph)):
                self.run = _with_sizes_fixed(module, held, compiler)
            elif captured.has_gradients(module.graph):
                raise Refused(f"it cannot be traced: {why}") from None
            else:
                self.report.remark(f"left to PyTorch (it cannot be traced: {why})")
            return
        if not traced.backward and strided.misleads_tracer(traced.forward.graph):
            self.report.remark(f"left to eager PyTorch ({strided.MISREAD})")
            return
        with torch.no_grad(), torch_private.without_autocast():
            traced.passes = passes = Passes(traced, call, self.report)
        self.run, self.range, self.pending = traced.run, passes.range, passes.pending

    def _seen(self, examples: Sequence[Any], places: dict[Any, int]) -> dict[Any, list[int]]:
        """Lists the values that each symbol has now, and had while it was fixed."""
        found = {symbol: [torch_private.example_of(examples[place])] for symbol, place in places.items()}
        for node, example in zip(self.module.graph.find_nodes(op="placeholder"), examples, strict=True):
            if torch.is_tensor(example) and not dynamo_private.is_state(node):
                shapes = _SHAPES[self.place, node.name]
                shapes.add(tuple(map(torch_private.example_of, example.shape)))
                for dim, size in enumerate(captured.example_of(node).shape):
                    for symbol in places.keys() & torch_private.symbols_of(size):
                        found[symbol] += [shape[dim] for shape in shapes if len(shape) == example.dim()]
        return found

    def _overlap(self, values: Sequence[Any]) -> bool:
        """Dynamo does not watch whether an input that is written shares its memory with another."""
        written, others = ([values[i].untyped_storage() for i in each] for each in (self.written, self.others))
        return len({*written}) < len(written) or not {*written}.isdisjoint(others)

    def __call__(self, *values: Any) -> Any:
        for wait in tuple(self.pending):
            # torch watches a first call with a dispatch mode.
            with torch_private.without_dispatch_modes():
                wait()
        self.pending.clear()
        if self.written and self._overlap(values):
            self.report.remark("left to eager PyTorch (it writes to an input that shares memory with another)")
            return self.module.forward(*values)
        if (tf32 := torch_private.tf32_allowed()) != self.tf32 or (self.range and not self.range.serves(values)):
            if tf32 not in self._fixed:
                self._fixed[tf32] = compile_apart(self.compiler, dynamic=False if tf32 == self.tf32 else None)
            return self._fixed[tf32](self.module.forward, values, {})
        return self.run(*values)


def _call(function: Run, arguments: Any, keywords: Any) -> Any:
    return function(*arguments, **keywords)


def compile_apart(compiler: "Compiler", dynamic: bool | None, whole: bool = False) -> Run:
    """Returns a compiled `_call` that shares no graphs, and no memory of the sizes that it has seen, with any other."""
    frames.steer(Compiler)
    name = f"call_{next(_numbers)}"
    own = types.FunctionType(_call.__code__.replace(co_name=name, co_qualname=name), globals())
    return dynamo_private.watching_hooks(torch.compile(own, backend=compiler, dynamic=dynamic, fullgraph=whole))


def _with_sizes_fixed(module: fx.GraphModule, held: dict[int, torch.dtype], compiler: "Compiler") -> Run:
    """Compiles a graph for each value of these inputs. The tracer knows that of a tensor which is made of a number."""
    compiled: dict[tuple[int, ...], Run] = {}

    def forward(numbers: tuple[int, ...], *values: Any) -> Any:
        given = list(values)
        for (place, dtype), number in zip(held.items(), numbers, strict=True):
            given[place] = torch.tensor(number, dtype=dtype, device="cpu")
        return module.forward(*given)

    def call(*values: Any) -> Any:
        if (numbers := tuple(values[place].item() for place in held)) not in compiled:
            if len(compiled) >= MOST_HELD_SIZES:
                return module.forward(*values)
            compiled[numbers] = compile_apart(compiler, dynamic=None, whole=True)
        return compiled[numbers](forward, (numbers, *values), {})

    return call


def _on_plain_tensors(run: Run, places: list[int]) -> Run:
    """Dynamo has traced what a subclass does with each call, and gives the results their class itself."""

    def call(*values: Any) -> Any:
        given = list(values)
        with torch_private.without_subclasses():
            for place in places:
                given[place] = torch.Tensor.as_subclass(given[place], torch.Tensor)
        return run(*given)

    return call if places else run


class Compiler:
    """A backend that writes to `report`, and hands `options` on to Inductor."""

    def __init__(self, report: Report, options: dict[str, Any]) -> None:
        self.report, self.options = report, options

    def __call__(self, module: fx.GraphModule, examples: Sequence[Any]) -> Run:
        try:
            return self._compiled(module, examples)
        except inductor_private.inductor_error():
            if not captured.symbol_places(module.graph):
                raise
            self.report.remark("compiles each size by itself (PyTorch's compiler fails where its sizes are open)")
            fixed = compile_apart(self, dynamic=False)
            return lambda *values: fixed(module.forward, values, {})

    def _compiled(self, module: fx.GraphModule, examples: Sequence[Any]) -> Run:
        if not (kind := device_type(examples)):
            return module.forward
        self.report.watch(dynamo_private.real_inputs(module.graph))
        subclasses = captured.subclasses(module.graph, examples)
        if any(torch.is_tensor(each) and each.is_neg() for each in examples):
            self.report.remark("left to eager PyTorch (an input is a negated view, whose sign PyTorch's tracer loses)")
            return _on_plain_tensors(module.forward, subclasses)
        try:
            captured.require_fusable(module.graph)
            captured.drop_idle_dropouts(module)
            # The tracer of torch 2.11 cannot take a changing float without `__torch_function__`.
            plain = torch_private.without_subclasses() if subclasses else contextlib.nullcontext()
            with plain, dynamo_private.unseen_by_ddp():
                return _on_plain_tensors(Graph(module, examples, self), subclasses)
        except Refused as why:
            if strided.names_strided(module.graph):
                self.report.remark(f"left to eager PyTorch ({why}, and {strided.MISREAD})")
            elif captured.trains_misjudged_average(module.graph):
                self.report.remark(f"left to eager PyTorch ({why}, and its compiler gets an average's gradient wrong)")
            else:
                self.report.remark(f"left to PyTorch ({why})")
                if kind in COMPILED:
                    return inductor_private.compile_with_inductor(module, list(examples), **self.options)
        return _on_plain_tensors(module.forward, subclasses)


def backend(
    module: fx.GraphModule, examples: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Run:
    """This is `torch.compile(model, backend="kernelgauge")`. Its `mode` and `options` are Inductor's."""
    return Compiler(Report(), inductor_private.inductor_options(mode, options))(module, examples)
