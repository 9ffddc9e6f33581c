"""Every private name of torch that the library uses. A test looks each one up, and names any that torch has dropped."""

import contextlib
import functools
import math
import types
from collections.abc import Callable, Iterator
from operator import floordiv, or_, truediv
from typing import Any, NamedTuple

import torch
from torch.fx import Proxy
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

ConvNd = torch.nn.modules.conv._ConvNd
output_padding: Any = torch.nn.modules.conv._ConvTransposeNd._output_padding
CONV_FORWARD = torch.nn.Conv2d._conv_forward.__name__
BORDER = "_reversed_padding_repeated_twice"  # What a convolution pads by, in a mode other than zeros.
REPLICATE = torch.nn.Module._replicate_for_data_parallel.__name__
disable_dynamo = torch._disable_dynamo
leaves = pytree.tree_leaves
flatten, unflatten, spec_from_text = pytree.tree_flatten, pytree.tree_unflatten, pytree.treespec_loads
without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
current_mode = torch.utils._python_dispatch._get_current_dispatch_mode
without_autocast = torch._C._DisableAutocast
without_subclasses = torch._C.DisableTorchFunctionSubclass
FakeTensor = torch._subclasses.FakeTensor
ReadsValue = torch._subclasses.fake_tensor.DataDependentOutputException
add_to_each, copy_to_each = torch._foreach_add_, torch._foreach_copy_
is_view = torch.Tensor._is_view
sleep = torch.cuda._sleep

AFTER_AUTOGRAD = torch._C._after_autograd_keyset
below_autograd = torch._C._AutoDispatchBelowAutograd
excluding = torch._C._ExcludeDispatchKeyGuard
any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]
bits_of_keys = torch._C.DispatchKeySet.raw_repr  # type: ignore[attr-defined]
keys_of = torch._C._dispatch_keys
keys_of_thread = torch._C._dispatch_tls_local_include_set
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]
is_profiling = torch._C._autograd._profiler_enabled
dispatch_modes = torch._C._len_torch_dispatch_stack
in_functorch = torch._C._are_functorch_transforms_active
# A build of torch without CUDA lacks these two.
current_device: Any = torch.backends.cuda.is_built() and torch._C._cuda_getDevice
current_stream: Any = torch.backends.cuda.is_built() and torch._C._cuda_getCurrentRawStream
# In older releases, the public `is_exporting` is true in any compiled code.
_EXPORT_FLAG = "_is_exporting_flag" if torch.__version__ < "2.13" else ""
if torch.__version__ < "2.13":
    # It gives the same quotient, but guards on the remainder, so a pool was traced again for each parity of a size.
    torch._meta_registrations.div_rtn = floordiv


def key_set(*names: str) -> Any:
    return functools.reduce(or_, (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, n)) for n in names))


def tf32_allowed() -> bool:
    """`allow_tf32` cannot be read once the newer per-operator setting has been used, but this always can."""
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


def is_parametrized(module: Any) -> bool:
    """The public function raises and catches an error for any other module, which is slow."""
    return "parametrizations" in module._modules


def is_batched(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or in_functorch()


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_exporting() -> bool:
    return getattr(torch.compiler, _EXPORT_FLAG) if _EXPORT_FLAG else torch.compiler.is_exporting()


def example_of(size: int | torch.SymInt) -> int:
    """Returns what a size was in the traced call, and leaves it open. One that depends on values counts as one."""
    return size if isinstance(size, int) else 1 if size.node.hint is None else int(size.node.hint)


def expression_of(size: Any) -> Any:
    """Returns an open size in sympy's terms."""
    return size.node.expr


def symbols_of(size: Any) -> set[Any]:
    """Returns the symbols that have stood for an open size. The tracer may have found one equal to another."""
    return set() if isinstance(size, int) else {each for each in (size.node._expr, size.node.expr) if each.is_Symbol}


def example_for(size: Any, expression: Any) -> int:
    """Returns what an expression in the symbols of this size's graph was in the traced call."""
    return int(expression.xreplace(size.node.shape_env.backed_var_to_val))


def is_known(condition: Any) -> bool:
    """Says whether a condition holds for all values of its open sizes, and adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def assumptions_of(size: Any) -> list[Any]:
    """Returns the conditions on open sizes under which this size's graph was traced."""
    return size.node.shape_env.get_nontrivial_guards()


def as_python(expression: Any) -> str:
    """Writes an expression as Dynamo writes a guard. Besides its symbols, it may name `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


@functools.cache
def _arithmetic() -> Any:
    """PyTorch's own takes no proxy in a rounding or a true division."""
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    def rounded(function: Callable[[Any], int], x: Any, dtype: torch.dtype) -> Any:
        return x.tracer.create_proxy("call_function", function, (x,), {}) if isinstance(x, Proxy) else function(x)

    found: Any = PythonReferenceAnalysis()
    found.int_truediv = truediv
    for function in (math.trunc, math.floor, math.ceil, round):
        setattr(found, f"{function.__name__}_to_int", functools.partial(rounded, function))
    return found


def worked_out(expression: Any, symbols: dict[Any, Any]) -> Any:
    """Evaluates an expression by Python's operators, on numbers, open sizes or proxies."""
    from torch.utils._sympy.interp import sympy_interp

    return sympy_interp(_arithmetic(), symbols, expression)


@contextlib.contextmanager
def as_traced(fake_mode: Any) -> Iterator[None]:
    """Operators then run on fake tensors as they did for the tracer. Some of their C++ would fix an open size."""
    from torch._dispatch.python import enable_python_dispatcher

    with fake_mode, enable_python_dispatcher():
        yield


def new_fake_mode() -> Any:
    """Its tensors leave no trace in the symbols of another graph."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return torch._subclasses.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


def is_transformed() -> bool:
    """Says whether a tracer or a transform is at work, which should see PyTorch's own operators."""
    return in_functorch() or in_forward_mode() or torch.jit.is_tracing()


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


def is_erased(node: Any) -> bool:
    return node._erased


def count_results(operator: Any) -> int:
    return len(operator._schema.returns)


def writes_to_arguments(operator: Any) -> bool:
    return operator._schema.is_mutable


def defaults_of(operator: Any) -> dict[str, Any]:
    """Returns each of an operator's arguments with its default, which is None where it has none."""
    return {each.name: each.default_value for each in operator._schema.arguments}


def decompositions(operators: list[Any]) -> dict[Any, Any]:
    return torch._decomp.get_decompositions(operators)


def tracing_lock() -> Any:
    """Returns the lock that Dynamo holds as it traces. torch's tracers keep their state in globals."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


class Frame(NamedTuple):
    """The function that Dynamo is compiling, without those that it has inlined."""

    backend: Any
    place: tuple[Any, int]  # Names its code and its `self`.
    graph: Any  # Names this compilation of it, which may take several traces.
    call: int  # Counts the calls of all compiled functions.
    may_break: bool


def _backend_of(graph: Any) -> Any:
    return getattr(graph.compiler_fn, "_torchdynamo_orig_backend", graph.compiler_fn)


def current_frame() -> Frame:
    from torch._dynamo.mutation_guard import GenerationTracker
    from torch._dynamo.symbolic_convert import InstructionTranslator

    root, graph = InstructionTranslator.current_tx(), torch._guards.CompileContext.current_compile_id()
    backend, place = _backend_of(root.output), (graph and graph.frame_id, id(root.f_locals.get("self")))
    may_break = root.output.is_root_tracer() and not (root.one_graph or root.output.current_tx.error_on_graph_break)
    return Frame(getattr(backend, "compiler_fn", backend), place, graph, GenerationTracker.generation, may_break)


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
        return lambda *a, **k: own(usual, *a, **k) if isinstance(current_frame().backend, kind) else usual(*a, **k)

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


def traced_to_aten(module: Any, examples: Any, take: Any, partition: Any, table: dict[Any, Any]) -> Any:
    """Takes one of Dynamo's graphs. Hands `take` graphs of ATen operators whose only writes come last.

    It is told whether each is the backward pass, and returns a function of a list of inputs, which it may clear.
    """
    from torch._functorch.aot_autograd import aot_module_simplified

    def compiler(backward: bool) -> Any:
        def compile_(traced: Any, _: Any) -> Any:
            # With these, torch would refuse to keep the graph. We then copy what we would write over.
            (torch._guards.TracingContext.get().fw_metadata.bw_donated_idxs or []).clear()  # type: ignore[union-attr]
            (function := take(traced, backward))._boxed_call = True
            return function

        return compile_

    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        forward, backward = compiler(False), compiler(True)
        return aot_module_simplified(module, examples, forward, backward, partition, table, True, forward)


def without_repeats(graph: Any) -> Any:
    """Returns a copy in which equal calls are one node, as the partitioner will see it."""
    from torch._functorch.compile_utils import fx_graph_cse

    return fx_graph_cse(graph)


def partitioned(joint: Any, inputs: Any, **facts: Any) -> tuple[Any, Any]:
    """Returns the forward and the backward graph between which the fewest bytes are saved."""
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return min_cut_rematerialization_partition(joint, inputs, **facts)


def max_pools_that_save_bytes() -> dict[Any, Any]:
    """Returns Inductor's decompositions, by which a max pool saves one byte for each window and not eight."""
    import torch._inductor.lowering  # They use it, and do not import it.
    from torch._inductor.decomposition import decompositions

    pools = torch.ops.aten.max_pool2d_with_indices.default, torch.ops.aten.max_pool3d_with_indices.default
    return {each: decompositions[each] for each in pools}


def stride_order_operator() -> Any:
    """Returns the operator that has Inductor lay a tensor out in the order of some strides."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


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


def inductor_options(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """Checks these arguments of `torch.compile` as it does, and returns the settings that they stand for."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config if mode or options else {}


def _inductor_settings(inlined_reads: int) -> dict[str, Any]:
    """Inductor stores a value with several users if it reads more tensors than some number, which this can raise.

    It pads no strides here. In torch 2.11 it can take a view of a padded buffer, and then lay that out in another way.
    """
    from torch._inductor import config

    reads = max(inlined_reads, config.realize_reads_threshold)
    return {"realize_reads_threshold": reads, "comprehensive_padding": False}


def _naming_operators_briefly() -> Any:
    """torch 2.11 prints all that leads to an operator which it first meets. That doubles with each residual block."""
    from unittest.mock import patch

    from torch._inductor.exc import OperatorIssue

    return patch.object(OperatorIssue, "operator_str", staticmethod(lambda target, *_: f"  target: {target}"))


def compile_with_inductor(module: Any, examples: list[Any], inlined_reads: int = 0, **options: Any) -> Any:
    from torch._inductor import compile

    with _naming_operators_briefly():
        return compile(module, examples, _inductor_settings(inlined_reads) | options)


def inductor_error() -> type[Exception]:
    from torch._inductor.exc import InductorError

    return InductorError


def wrapping_generated_code(wrap: Callable[[Any], Any]) -> Any:
    """Inside it, each function that Inductor generates or finds in its cache goes through `wrap`."""
    from unittest.mock import patch

    from torch._inductor.output_code import CompiledFxGraph

    def post_compile(graph: Any, *arguments: Any, **keywords: Any) -> Any:
        graph.current_callable = wrap(graph.current_callable)
        return usual(graph, *arguments, **keywords)

    usual = CompiledFxGraph.post_compile
    return patch.object(CompiledFxGraph, "post_compile", post_compile)


class TritonLaunch(NamedTuple):
    name: str
    function: int  # The driver's handle.
    grid: list[int]
    warps: int
    shared_bytes: int
    types: str  # A letter for each parameter.
    values: list[Any]


def triton_launch(run: Any, arguments: Any) -> TritonLaunch | None:
    """Takes the `run` of a kernel that Inductor has tuned. Returns None unless Inductor launches it without Triton."""
    launcher, *others = getattr(getattr(run, "__self__", None), "launchers", [None])
    if others or not getattr(launcher, "_is_static", False):
        return None
    kernel, given = launcher.__globals__["runner"].__self__, list[Any]()
    names = launcher.__globals__ | {"runner": lambda *values: given.extend(values)}
    types.FunctionType(launcher.__code__, names)(*arguments, stream=0)
    scratches = kernel.has_global_scratch + kernel.has_profile_scratch  # Triton adds a pointer for each, though unused.
    letters, values = kernel.arg_tys + "O" * scratches, given[4:] + [None] * scratches
    if not kernel.function or len(letters) != len(values):
        return None
    return TritonLaunch(kernel.name, kernel.function, given[:3], kernel.num_warps, kernel.shared, letters, values)


def package_with_inductor(program: Any, path: str, inlined_reads: int, **options: Any) -> None:
    """Has AOTInductor write a package, in which one library holds the weights and all of Inductor's kernels."""
    from torch._inductor import aoti_compile_and_package

    whole = {"aot_inductor.embed_kernel_binary": True, "aot_inductor.package_constants_in_so": True}
    settings = _inductor_settings(inlined_reads) | whole | options
    with _naming_operators_briefly():
        aoti_compile_and_package(program, package_path=path, inductor_configs=settings)


def packaged_runner(library: str, device: torch.device) -> Any:
    """Loads AOTInductor's library. It serves one thread at a time, and then records no events that a capture forbids.

    The public loader needs a disk to write to, and asks a compiler what the CPU can do.
    """
    if device.type == "cpu":
        return torch._C._aoti.AOTIModelContainerRunnerCpu(library, 1)
    return getattr(torch._C._aoti, "AOTIModelContainerRunnerCuda")(library, 1, str(device), "", True)  # noqa: B009


def composite_decompositions() -> dict[Any, Any]:
    """Returns those that `torch.compile` always applies, and an export only if it is asked to."""
    from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia

    return {each: _get_decomp_for_cia(each) for each in _collect_all_valid_cia_ops()}


def taking_a_list(module: Any) -> Any:
    """Has Inductor compile a function that empties a list of its inputs, so that each is freed after its last use."""
    return torch._dynamo.utils.GmWrapper(module, lambda inputs: inputs)


def floats_left_open() -> Any:
    """Is for tracing a graph a second time, which would fix each float that the first had turned into a tensor."""
    from unittest.mock import patch

    from torch._functorch._aot_autograd.graph_compile import _apply_tensorify_python_scalars as step

    return patch(f"{step.__module__}.{step.__name__}", lambda module: None)


def uncapturable_node(module: Any) -> Any:
    """Returns a node that a CUDA graph cannot hold, such as one that waits for the GPU, or else None."""
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    return get_first_incompatible_cudagraph_node(module)


def cuda_graphs(graph: Any, fixed: list[int], written: list[int], device: int) -> Any:
    """Returns a decorator for a function of a list of this graph's inputs. The `fixed` ones are not copied."""
    from torch._inductor.cudagraph_trees import cudagraphify_impl
    from torch._inductor.cudagraph_utils import get_placeholder_info

    examples = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
    examples = [0 if isinstance(each, torch.SymInt) else each for each in examples]
    facts = {"placeholders": tuple(get_placeholder_info(graph)), "mutated_input_idxs": tuple(written)}
    facts |= {"stack_traces": [None] * len(graph.output_node().args[0]), "device_index": device}  # type: ignore[dict-item]

    def decorate(function: Any) -> Any:
        def consume(inputs: list[Any]) -> Any:
            given = inputs.copy()
            inputs.clear()
            return list(function(given))

        return cudagraphify_impl(consume, examples, fixed, is_backward=False, is_inference=True, **facts)

    return decorate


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
    from torch._dynamo.symbolic_convert import InstructionTranslator

    root = InstructionTranslator.current_tx()
    if root.export or is_exporting():
        return None
    graph: Any = root.output
    wrapper = _backend_of(graph)
    options = wrapper.config if isinstance(wrapper, torch._TorchCompileInductorWrapper) else None
    may_leave = graph.current_tx is root and not (root.one_graph or root.error_on_graph_break)
    owner = graph.current_tx.symbolic_locals["self"].realize().value
    return Capture(owner, getattr(wrapper, "compiler_fn", wrapper), options, may_leave, graph)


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
