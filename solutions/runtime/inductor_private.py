"""The private names of torch by which the library has Inductor compile, package and replay a graph."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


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
