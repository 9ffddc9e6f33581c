"""The private names of torch by which the library asks Dynamo what it is tracing, and steers it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from solutions.runtime.torch_private import FakeTensor, is_exporting


def is_plain_fake(tensor: Any) -> bool:
    """Says whether Dynamo's example stands for a dense tensor of no subclass, whose sizes depend on no value."""
    plain = type(tensor) is FakeTensor and tensor.layout == torch.strided
    return plain and all(isinstance(size, int) or size.node.hint is not None for size in tensor.shape)


def was_written(fake: torch.Tensor) -> bool:
    """Says whether the graph that Dynamo has traced changes this example."""
    return fake._version > 0


def is_state(placeholder: Any) -> bool:
    """Says whether an input of Dynamo's graph is a module's parameter or buffer."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def real_inputs(graph: Any) -> list[Any]:
    """Lists the values of the inputs of Dynamo's graph. For the parts that DDP cuts, a backend is given fake ones."""
    return [getattr(node.meta.get("grapharg"), "example", None) for node in graph.find_nodes(op="placeholder")]


def tracing_lock() -> Any:
    """Returns the lock that Dynamo holds as it traces. torch's tracers keep their state in globals."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


class Frame(NamedTuple):
    """The function that Dynamo is compiling, without those that it has inlined."""

    code: Any  # Names its code.
    owner: Any  # Its `self`, if it has one.
    graph: Any  # Names this compilation of it, which may take several traces.
    call: int  # Counts the calls of all compiled functions.
    may_break: bool


def _root() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx()


def _wrapper_of(graph: Any) -> Any:
    return getattr(graph.compiler_fn, "_torchdynamo_orig_backend", graph.compiler_fn)


def _backend_of(graph: Any) -> Any:
    return getattr(wrapper := _wrapper_of(graph), "compiler_fn", wrapper)


def _may_break(root: Any) -> bool:
    return root.output.is_root_tracer() and not (root.one_graph or root.output.current_tx.error_on_graph_break)


def current_frame() -> Frame:
    root, graph = _root(), torch._guards.CompileContext.current_compile_id()
    calls = torch._dynamo.mutation_guard.GenerationTracker.generation
    return Frame(graph and graph.frame_id, root.f_locals.get("self"), graph, calls, _may_break(root))


def break_graph(why: str) -> None:
    torch._dynamo.exc.unimplemented(gb_type=why, context="", explanation=why, hints=[])


def steer_dynamo(kind: type, on_call: Callable[[Any, int], None], memory: Callable[[], str]) -> None:
    """Changes, for good, how Dynamo traces for the backends of this `kind`.

    `on_call` gets each module that is called, and the count of its earlier calls in the trace. `memory` names the
    record in which Dynamo looks up the sizes that an input has had.
    """
    from torch._dynamo.symbolic_convert import compare_op_handlers
    from torch._dynamo.variables import ConstantVariable, builder, nn_module

    def only_ours(usual: Any, own: Any) -> Any:
        return lambda *a, **k: own(usual, *a, **k) if isinstance(_backend_of(_root().output), kind) else usual(*a, **k)

    def call(usual: Any, key: str, source: Any, tracer: Any, module: Any) -> Any:
        on_call(module, earlier := tracer.num_calls.get(key, 0))
        tracer.num_calls[key] = earlier + 1
        return usual(key, source, tracer, module)

    def remember(usual: Any, tracer: Any, name: str, *entry: Any, **keywords: Any) -> Any:
        return usual(tracer, memory() + name, *entry, **keywords)

    def equals(usual: Any, tracer: Any, pair: Any, keywords: Any) -> Any:
        """torch 2.11 breaks the graph where a tensor is compared with a string, which may mark an empty cache."""
        tensors = [each for each in pair if each.is_tensor() and each.python_type() is torch.Tensor]
        texts = [each for each in pair if each.is_python_constant() and each.python_type() is str] if tensors else ()
        return ConstantVariable.create(False) if texts else usual(tracer, pair, keywords)

    nn_module.record_nn_module_stack = only_ours(nn_module.record_nn_module_stack, call)
    builder.process_automatic_dynamic = only_ours(builder.process_automatic_dynamic, remember)
    if torch.__version__ < "2.13":
        compare_op_handlers["=="] = only_ours(compare_op_handlers["=="], equals)


def is_cut_by_ddp() -> bool:
    return torch._guards.TracingContext.get().ddp_optimizer_ctx is not None


@contextlib.contextmanager
def unseen_by_ddp() -> Iterator[None]:
    """DDP cuts a graph into parts. If it sees one traced, it gives that a first call that returns fake tensors."""
    context, counts = torch._guards.TracingContext.get(), torch._dynamo.utils.counters["aot_autograd"]
    before, context.fakify_first_call = (context.fakify_first_call, counts["total"]), False
    try:
        yield
    finally:
        context.fakify_first_call, counts["total"] = before


def restarts_dynamo(error: Exception) -> bool:
    """Says whether a tracer has raised this to have Dynamo trace again, as with a float that must be fixed."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


class Capture(NamedTuple):
    """What Dynamo is doing as it traces a method."""

    owner: Any  # The method's `self`.
    backend: Any
    options: dict[str, Any] | None  # Inductor's, if that is the backend.
    may_leave: bool  # Whether the trace began with this method, and may end here.
    graph: Any

    def hand_to(self, backend: Any) -> None:
        """Gives this one graph to another backend."""
        self.graph.compiler_fn = backend


def current_capture() -> Capture | None:
    """It serves a function that is marked by `run_while_tracing`. An export has no backend."""
    root = _root()
    if root.export or is_exporting():
        return None
    graph: Any = root.output
    wrapper = _wrapper_of(graph)
    options = wrapper.config if isinstance(wrapper, torch._TorchCompileInductorWrapper) else None
    owner = graph.current_tx.symbolic_locals["self"].realize().value
    return Capture(owner, _backend_of(graph), options, graph.current_tx is root and _may_break(root), graph)


def run_while_tracing(function: Any) -> Any:
    """Does what `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    function._dynamo_marked_constant = True
    return function


def watching_hooks(compiled: Any) -> Any:
    """By default Dynamo misses a hook that is added later, and gives a function up after eight graphs."""
    settings = {"skip_nnmodule_hook_guards": False, "recompile_limit": torch._dynamo.config.accumulated_recompile_limit}
    # Another thread may be tracing, as with `nn.DataParallel`. Dynamo would take that for a trace of this call.
    settings["error_on_nested_fx_trace"] = False
    change = torch._dynamo.config._make_closure_patcher(**settings)  # type: ignore[attr-defined]

    def call(*arguments: Any) -> Any:
        revert = change()  # `config.patch` would take the host as long as five launches.
        try:
            return compiled(*arguments)
        finally:
            revert()

    return call
