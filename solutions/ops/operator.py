"""What the operators of all layers share: from arguments to a described layer, and from there to a cached launch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from harness.build import NoCompiler
from solutions.geometry import (
    POOLS,
    Arguments,
    Layer,
    Layout,
    Machine,
    Pooling,
    Role,
    Window,
    are_uneven,
    dense,
    windows_of,
)
from solutions.ops import library, replaying, stand_ins
from solutions.ops.checks import check_alike, check_tensor
from solutions.runtime import torch_private
from solutions.runtime.cache import CALLS, bound, keep

SCHEMA_TYPES = {"groups": "int", "ceil_mode": "bool", "count_include_pad": "bool", "divisor": "int?", "eps": "float"}
Tensors = Sequence[Any]  # Each is a tensor or None, and the input comes first.
Values = Callable[[Arguments], tuple[Any, ...]]  # It picks the fields that a schema has, in its order.
Check = Callable[..., Arguments]  # It takes the input, and then the settings as the user gave them.
Launch = Callable[..., None]  # It takes the output, and then those tensors.


def layer_of(
    a: Arguments, x: Layout, y: Layout, weight: Layout | None, dtype: torch.dtype, machine: Machine, exact: bool = False
) -> Layer:
    """Describes the forward pass. Pooling has no `weight`, and `exact` rules TF32 out."""
    found = windows_of(a, x.size[2:], weight.size[2:] if weight else ())
    windows, sides = (*[Window()] * (3 - len(found)), *found), (x.as_volume(), y.as_volume())
    weight = weight.as_volume() if weight else dense((x.size[1], 1, *(w.size for w in windows)), False)
    weight = dense(weight.size, channels_last=weight.is_dense(True) and not weight.is_dense(False))
    role: Role = "scatter" if a.kind == "transposed" else "gather"
    layer = Layer(role, windows, *sides, weight, x.size[1], dtype, machine, tensor_cores=False)
    if a.kind == "max_pool":
        return replace(layer, pooling=Pooling("maximum"))
    if a.kind in POOLS:
        return replace(
            layer, pooling=Pooling("uneven" if are_uneven(a, found) else "average", a.count_include_pad, a.divisor)
        )
    if a.kind == "depthwise":
        return layer
    # A layer with one input channel a group stays in true float32, whichever way it runs.
    exact = dtype == torch.float32 and (exact or not torch_private.tf32_allowed() or 1 < a.groups == x.size[1])
    multiplies = machine.has_mma and dtype != torch.float64
    return replace(layer, groups=a.groups, tensor_cores=multiplies and not exact, splits=multiplies and exact)


class Operator:
    """Defines the operators `name` and `name_out`. They take `tensors`, and then the `values` of Arguments."""

    tensors = "Tensor input"
    autocast = False

    def __init__(self, name: str, kind: str, values: Values) -> None:
        self.kind, self.values, self.count = kind, values, self.tensors.count("Tensor")
        self.fields = fields = values(Arguments._make(Arguments._fields))  # Given the names, it picks their names.
        self.schema_fields = ", ".join(f"{SCHEMA_TYPES.get(field, 'int[]')} {field}" for field in fields)
        taken, derivative = f"{self.tensors}, {self.schema_fields}", library.Derivative(self.save, self.derivative)
        self.forward = library.define(name, f"({taken}) -> Tensor", self.run, self._fake, derivative, self.autocast)
        self._into = library.define(f"{name}_out", f"(Tensor(a!) out, {taken}) -> ()", self._run_into, self._check_out)

    def describe(self, arguments: Arguments, tensors: Tensors) -> Layout:
        """Checks a call, whose tensors may be fake, and returns its output's layout."""
        raise NotImplementedError

    def bind(self, arguments: Arguments, tensors: Tensors, y: Layout) -> Launch:
        """Plans a call whose batch is not empty. The launch serves any tensors of these layouts."""
        raise NotImplementedError

    def save(self, ctx: Any, values: Sequence[Any], result: Any) -> None:
        """Keeps what `derivative` needs of a call."""

    def derivative(self, ctx: Any, dy: torch.Tensor) -> Sequence[torch.Tensor | None]:
        raise NotImplementedError(f"{self.forward.name().partition('::')[2]} has no backward pass")

    def passes(self, arguments: Arguments, x: torch.Tensor) -> replaying.Passes | None:
        """Returns what a tape records of calls like this one, or None if they cannot be replayed."""
        return None

    def arguments(self, values: Sequence[Any]) -> Arguments:
        return Arguments(self.kind, **dict(zip(self.fields, values, strict=True)))

    def call(self, check: Check, settings: tuple[Any, ...], out: torch.Tensor | None, *tensors: Any) -> Any:
        """Runs a user's call. One that is replayed is checked only once, since a check takes as long as a launch."""
        signature = out is None and replaying.signature_of(settings, tensors)
        if signature and (node := CALLS.get((check, signature))):
            return node(*tensors)
        arguments = check(tensors[0], *settings)
        result = self.call_checked(arguments, out, *tensors)
        if signature and tensors[0].dim() == len(arguments.stride) + 2:
            keep((check, signature), self._node(arguments, tensors))
        return result

    def call_checked(self, arguments: Arguments, out: torch.Tensor | None, x: torch.Tensor, *parameters: Any) -> Any:
        """Runs a call under autograd. `x` and `out` may lack the batch axis."""
        batched = x.dim() == len(arguments.stride) + 2
        if out is None:
            try:
                tensors = x if batched else x[None], *parameters
                node = self._node(arguments, tensors)
                found = node(*tensors) if node else self.dispatch(arguments, tensors)
            except Exception:
                self.check_tensors(x, *parameters)  # Only now, so that a good call does not pay for it.
                raise
            if batched:
                return found
            return found[0] if isinstance(found, torch.Tensor) else tuple([each[0] for each in found])
        self.check_tensors(x, *parameters)
        check_tensor("out", out)
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (out, x, *parameters)):
            raise ValueError("out cannot be used while an argument requires grad: leave it out, or use torch.no_grad()")
        self._into(*((out, x) if batched else (out[None], x[None])), *parameters, *self.values(arguments))
        return out

    def _node(self, arguments: Arguments, tensors: Tensors) -> Callable[..., Any] | None:
        """Without a compiler, a kernel might be found missing only in the backward pass, so PyTorch takes both."""
        if torch.compiler.is_compiling() or not stand_ins.lacks_compiler(tensors[0]):
            return replaying.node_for(self.passes, arguments, tensors)
        if not (arguments.indices or (torch.is_grad_enabled() and torch_private.any_requires_grad(*tensors))):
            return None
        stand_ins.warn("there is no compiler for the kernels of gradients and indices")
        return functools.partial(self.by_pytorch, arguments)

    def by_pytorch(self, arguments: Arguments, *tensors: Any) -> Any:
        """Stands in for a kernel that cannot be built."""
        return stand_ins.layer(arguments, *tensors)

    def dispatch(self, arguments: Arguments, tensors: Tensors) -> Any:
        if not library.is_plain_call(tensors):
            return self.forward(*tensors, *self.values(arguments))
        if self.autocast and (lower := library.autocast_dtype(tensors[0])):
            tensors = library.autocast_to(lower, tensors)
        return self.run(*tensors, *self.values(arguments))

    def check_tensors(self, *tensors: Any) -> None:
        for (kind, name), tensor in zip(map(str.split, self.tensors.split(",")), tensors, strict=True):
            if tensor is not None or kind == "Tensor":
                check_tensor(name, tensor)

    def _bind(self, tensors: Tensors, values: Sequence[Any]) -> tuple[Layout, Launch]:
        y = self.describe(arguments := self.arguments(values), tensors)
        return y, self.bind(arguments, tensors, y) if y.size[0] else lambda *tensors: None

    def run(self, *values: Any) -> torch.Tensor:
        """Does the operator's work on plain tensors, unseen by autograd and by the dispatcher."""
        tensors = values[: self.count]
        layout, launch = bound(self._bind, tensors, values[self.count :])
        self._fill(y := values[0].new_empty_strided(layout.size, layout.stride), launch, values)
        return y

    def _fill(self, y: torch.Tensor, launch: Launch, values: Sequence[Any]) -> None:
        try:
            launch(y, *values[: self.count])
        except NoCompiler as missing:
            stand_ins.allow(missing)
            y.copy_(self.by_pytorch(self.arguments(values[self.count :]), *values[: self.count]))

    def _fake(self, *values: Any) -> torch.Tensor:
        return self.describe(self.arguments(values[self.count :]), values[: self.count]).empty(values[0])

    def _check_out(self, out: torch.Tensor, *values: Any) -> None:
        _check_fit(out, self._fake(*values).shape, values[0])

    def _run_into(self, out: torch.Tensor, *values: Any) -> None:
        tensors = values[: self.count]
        layout, launch = bound(self._bind, tensors, values[self.count :])
        _check_fit(out, layout.size, values[0])
        memory = out.untyped_storage().data_ptr()
        if Layout.of(out) == layout and all(t is None or t.untyped_storage().data_ptr() != memory for t in tensors):
            self._fill(out, launch, values)
        else:
            out.copy_(self.run(*values))
        torch.autograd.graph.increment_version(out)


def _check_fit(out: torch.Tensor, size: Sequence[int], x: torch.Tensor) -> None:
    check_alike(x, out=out)
    if tuple(out.shape) != tuple(size):
        raise ValueError(f"out must have shape {tuple(size)}, batch included, but has {tuple(out.shape)}")
