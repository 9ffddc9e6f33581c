"""Registers operators with `torch.library`, and keeps what it took to launch each call for the next one like it."""

from collections.abc import Callable
from typing import Any

import torch

from solutions import tensors
from solutions.kernel import Layout

LIBRARY = torch.library.Library("kernelgauge", "FRAGMENT")
MOST_BOUND = 4096

# Takes the operands and the output, and launches.
Launch = Callable[..., None]
BOUND: dict[tuple[Any, ...], tuple[Layout, Launch]] = {}


def define(name: str, signature: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # An output's layout follows the input's, so a compiler may not hand over the input in another.
    LIBRARY.define(name + signature, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kernelgauge::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.kernelgauge, name).default


def differentiate(operator: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    torch.library.register_autograd(operator, backward, setup_context=save, lib=LIBRARY)


def autocast(operator: Any) -> None:
    """Runs it in the lower precision, as autocast does a convolution."""

    def register(device: str, key: str) -> None:
        excluded = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

        def run(*arguments: Any) -> Any:
            dtype = torch.get_autocast_dtype(device)
            with torch._C._ExcludeDispatchKeyGuard(excluded):
                return operator(*[each.to(dtype) if tensors.is_autocast(each) else each for each in arguments])

        LIBRARY.impl(operator, run, key)

    register("cuda", "AutocastCUDA")
    register("cpu", "AutocastCPU")


class Forward:
    """A forward pass as the operators `name` and `name_out`. Its arguments are tensors, and then numbers.

    `describe` checks the arguments and gives the output's layout, for fake tensors too. `bind` takes the output and
    the arguments, builds the kernels, and gives a Launch for any tensors of those shapes, strides and alignments.
    """

    def __init__(self, name: str, arguments: str, describe: Callable[..., Layout], bind: Callable[..., Launch]) -> None:
        self._describe, self._bind, self._operands = describe, bind, arguments.count("Tensor")
        self.operator = define(name, f"({arguments}) -> Tensor", self._run, self._allocate)
        self._into = define(f"{name}_out", f"(Tensor(a!) out, {arguments}) -> ()", self._run_into, self._check_out)

    def __call__(self, out: torch.Tensor | None, batched: bool, x: torch.Tensor, *rest: Any) -> torch.Tensor:
        """Takes the operator's arguments, but that `x` and `out` may lack the batch axis."""
        if out is None:
            return self.operator(x, *rest) if batched else self.operator(x[None], *rest)[0]
        if torch.is_grad_enabled() and any(isinstance(t, torch.Tensor) and t.requires_grad for t in (out, x, *rest)):
            raise ValueError("out cannot be used while an argument requires grad: leave it out, or use torch.no_grad()")
        self._into(*((out, x) if batched else (out[None], x[None])), *rest)
        return out

    def _allocate(self, *arguments: Any) -> torch.Tensor:
        return tensors.empty(self._describe(*arguments), arguments[0])

    def _bound(self, arguments: tuple[Any, ...]) -> tuple[Layout, Launch]:
        operands, numbers = arguments[: self._operands], arguments[self._operands :]
        key = (
            self,
            tensors.tf32_allowed(),
            *[None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in operands],
            *[tuple(each) if type(each) is list else each for each in numbers],
        )
        if (found := BOUND.get(key)) is None:
            layout = self._describe(*arguments)
            with tensors.on_device(operands[0]):
                launch = self._bind(tensors.empty(layout, operands[0]), *arguments) if layout.size[0] else _nothing
            if len(BOUND) >= MOST_BOUND:
                BOUND.clear()
            found = BOUND[key] = layout, launch
        return found

    def _run(self, *arguments: Any) -> torch.Tensor:
        layout, launch = self._bound(arguments)
        y = tensors.empty(layout, arguments[0])
        with tensors.on_device(y):
            launch(*arguments[: self._operands], y)
        return y

    def _check_out(self, out: torch.Tensor, *arguments: Any) -> None:
        _check_fit(out, self._describe(*arguments), arguments[0])

    def _run_into(self, out: torch.Tensor, *arguments: Any) -> None:
        layout, launch = self._bound(arguments)
        _check_fit(out, layout, arguments[0])
        operands = arguments[: self._operands]
        memory = out.untyped_storage().data_ptr()
        apart = all(t is None or t.untyped_storage().data_ptr() != memory for t in operands)
        if apart and out.stride() == layout.stride and tensors.alignment_of(out) == 16:
            with tensors.on_device(out):
                launch(*operands, out)
        else:
            out.copy_(self._run(*arguments))
        torch.autograd.graph.increment_version(out)


def _nothing(*operands: torch.Tensor | None) -> None:
    pass


def _check_fit(out: torch.Tensor, layout: Layout, x: torch.Tensor) -> None:
    tensors.check_alike(x, out=out)
    if tuple(out.shape) != layout.size:
        raise ValueError(f"out must have shape {layout.size}, batch included, but has {tuple(out.shape)}")
