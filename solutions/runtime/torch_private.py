"""The private names of torch that the library uses, apart from those in dynamo_private.py and inductor_private.py.

A test looks each one up, and names any that torch has dropped.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from operator import floordiv, or_, truediv
from typing import Any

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


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def composite_decompositions() -> dict[Any, Any]:
    """Returns those that `torch.compile` always applies, and an export only if it is asked to."""
    from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia

    return {each: _get_decomp_for_cia(each) for each in _collect_all_valid_cia_ops()}
