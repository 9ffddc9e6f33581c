"""Gives a model a fused `forward`, takes it away again, and says what it has become."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from solutions.graph import compiling
from solutions.runtime import torch_private

Model = TypeVar("Model", bound=nn.Module)


def _call(forward: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    return forward(*arguments, **keywords)


class FusedForward:
    """Stands in the model's dict, in front of its class's `forward` or of the one that it `replaced` there."""

    def __init__(self, model: nn.Module) -> None:
        self.__setstate__({"model": model, "replaced": vars(model).get("forward")})

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "replaced": self.replaced}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.model, self.replaced = state["model"], state["replaced"]
        self.lines: compiling.Lines = []

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this."""
        return self.replaced or functools.partial(type(self.model).forward, self.model)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        # Dynamo keeps its graphs with a function's code, so each model gets a copy of that.
        own = types.FunctionType(_call.__code__.replace(), globals())
        lines = self.lines
        return torch_private.watching_hooks(
            torch.compile(
                own, backend=lambda graph, examples: compiling.compile_graph(graph, examples, lines), dynamic=False
            )
        )

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        # Another tool may have wrapped this `forward`, and still call it after `restore`.
        if torch.compiler.is_compiling() or torch_private.is_transformed() or _own(self.model) is not self:
            return self.__wrapped__(*arguments, **keywords)
        return (self._compiled if self._compiles(arguments, keywords) else _call)(self.__wrapped__, arguments, keywords)

    def _compiles(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        given = [*arguments, *keywords.values()]
        leaves = given if all(map(torch.is_tensor, given)) else torch_private.leaves(given)
        if any(isinstance(each, torch.fx.Proxy) for each in leaves):
            return False
        return bool(compiling.device_type(leaves) or compiling.device_type([next(self.model.parameters(), None)]))


def _own(model: nn.Module) -> FusedForward | None:
    return vars(model).get("_fused")


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is {type(model).__name__}")


def fuse(model: Model) -> Model:
    """Makes each convolution of `model` run together with what surrounds it, in place, and returns the model.

    Its first call with each size of input is traced and compiled. A call that needs gradients runs unfused, so use
    `torch.no_grad()` or `torch.inference_mode()`. On CPU tensors the model runs as it did.
    """
    check_model(model)
    if not _own(model):
        vars(model).update(dict.fromkeys(("forward", "_fused"), FusedForward(model)))
    return model


def _forwards(model: nn.Module) -> list[FusedForward]:
    return [own for each in model.modules() if (own := _own(each))]


def unfuse(model: nn.Module) -> None:
    for own in _forwards(model):
        members = vars(own.model)
        if members.pop("_fused", None) and members.get("forward") is own:
            del members["forward"]
            members.update({"forward": own.replaced} if own.replaced else {})


def describe(model: nn.Module) -> list[str]:
    """Returns a line for each convolution and pool of each graph, or nothing if the model was never fused."""
    names = {id(each): name.rpartition(".")[0] or "(the model)" for name, each in model.named_parameters()}
    found = {id(own.lines): own.lines for own in _forwards(model)}
    for parameter in model.parameters():
        found |= compiling.NOTES.get(parameter, {})
    lines = [f"{names.get(id(weight()), '(a graph)')} {text}" for each in found.values() for weight, text in each]
    return lines or ["It is fused, but has not run a convolution or a pool on a GPU yet."] * bool(found)
