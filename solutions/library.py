"""Registers operators with `torch.library`, and keeps what it took to launch each call for the next one like it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from solutions import tensors
from solutions.kernel import Layout

LIBRARY = torch.library.Library("kernelgauge", "FRAGMENT")
MOST_BOUND = 4096

# Takes the operands and the output, and launches.
Launch = Callable[..., None]
BOUND: dict[tuple[Any, ...], tuple[Layout, Launch]] = {}


# Under autograd, a plain tensor's call would only come back to `run`. Any other key has something to do on the way.
_PLAIN_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
for _key in ("CUDA", "ADInplaceOrView", "BackendSelect"):
    _PLAIN_KEYS = _PLAIN_KEYS.add(getattr(torch._C.DispatchKey, _key))
_OTHER_KEYS: int = torch._C._after_autograd_keyset.raw_repr() & ~_PLAIN_KEYS.raw_repr()  # type: ignore[attr-defined]
_RUNS: dict[Any, Callable[..., Any]] = {}


def define(name: str, signature: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # An output's layout follows the input's, so a compiler may not hand over the input in another.
    LIBRARY.define(name + signature, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kernelgauge::{name}", fake, lib=LIBRARY)
    operator = getattr(torch.ops.kernelgauge, name).default
    _RUNS[operator] = run
    return operator


def differentiate(operator: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    """As `torch.library.register_autograd`, which costs the host more than the rest of a call.

    `save` takes the context and the arguments. `backward` takes the context and a cotangent for each output, and gives
    the gradients of the first few arguments.
    """
    run = _RUNS[operator]

    def below(keys: Any, arguments: Sequence[Any]) -> Any:
        if not keys.raw_repr() & _OTHER_KEYS:
            return run(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def forward(ctx: Any, *arguments: Any) -> Any:
        save(ctx, *arguments[:-1])
        result = below(arguments[-1], arguments[:-1])
        return tuple(result) if type(result) is list else result

    def derivative(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        found = backward(ctx, *cotangents)
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

    members = {"forward": staticmethod(forward), "backward": staticmethod(derivative)}
    function: Any = type(operator.name().replace("::", "_"), (torch.autograd.Function,), members)

    def kernel(keys: Any, *arguments: Any) -> Any:
        # In forward mode the function raises an error, where the plain call would drop the tangent.
        tracked = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)  # type: ignore[attr-defined]
        if tracked or forward_ad._current_level >= 0:
            return function.apply(*arguments, keys)
        return below(keys, arguments)

    LIBRARY.impl(operator, kernel, "Autograd", with_keyset=True)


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
