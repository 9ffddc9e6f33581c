"""Gives a model fused methods, takes them away again, and says what it has become."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from solutions.graph import compiling, copies, report
from solutions.graph.entries import entries_of
from solutions.runtime import dynamo_private, inductor_private, torch_private

Model = TypeVar("Model", bound=nn.Module)
_OPTIONS: dict[str, dict[str, Any]] = {}  # What calls of `torch.compile` on fused models have asked of Inductor.


class Program:
    """What has been compiled for a model. Its shallow copies share it, since replicas are made anew for each call."""

    def __init__(self, mode: str | None) -> None:
        self.mode, self.options = mode, inductor_private.inductor_options(mode, None)
        self.compiler = compiling.Compiler(report.Report(), self.options)
        self.of_method = functools.cache(lambda name: compiling.compile_apart(self.compiler, dynamic=None))


class FusedForward:
    """Stands in the model's dict, in front of its class's method of this `name` or of the one that it `replaced`.

    The one for `forward` is also kept as `_fused`, and its program serves the model's other entries too.
    """

    def __init__(self, model: nn.Module, name: str, replaced: Callable[..., Any] | None, program: Program) -> None:
        self.model, self.name, self.replaced, self.program = model, name, replaced, program

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "replaced": self.replaced, "name": self.name, "mode": self.program.mode}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release b64c564 stored no name and no mode."""
        self.model, self.name, self.replaced = state["model"], state.get("name", "forward"), state["replaced"]
        self.program = Program(state.get("mode"))
        copies.watch(type(self.model), _adopt)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this."""
        return self.replaced or functools.partial(getattr(type(self.model), self.name), self.model)

    @property
    def __code__(self) -> types.CodeType:
        """`torch.export` names the model after this."""
        inner = self.__wrapped__
        return getattr(inner, "func", inner).__code__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # Formatting makes a constant that the compiled code holds itself.
            if self.name == "forward" and (options := f"{_leaves_trace()}"):
                return _run_untraced(self, options, arguments, keywords)
            return self.__wrapped__(*arguments, **keywords)
        called = copies.called_module()
        if called is not self.model and called is not None and vars(called).get("forward") is _own(called) is self:
            _adopt(called)
            return called.forward(*arguments, **keywords)
        return self._run(arguments, keywords)

    def _run(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        # Another tool may have wrapped this `forward`, and still call it after `restore`.
        if (
            torch.compiler.is_compiling()
            or not (own := _own(self.model))
            or (own.name == self.name and own is not self)
        ):
            return self.__wrapped__(*arguments, **keywords)
        if torch_private.is_transformed():
            own.program.compiler.report.remark("left to eager PyTorch (it is traced or transformed, as under vmap)")
            return self.__wrapped__(*arguments, **keywords)
        if not self._compiles(arguments, keywords):
            return self.__wrapped__(*arguments, **keywords)
        return own.program.of_method(self.name)(self.__wrapped__, arguments, keywords)

    def _compiles(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        leaves = [*arguments, *keywords.values()]
        if self.name != "forward":  # Such a method may as well load weights, or only set the model up.
            return any(map(torch.is_tensor, leaves)) and bool(compiling.device_type(leaves))
        if not all(map(torch.is_tensor, leaves)):
            leaves = torch_private.leaves(leaves)
            if any(isinstance(each, torch.fx.Proxy) for each in leaves):
                return False
        return bool(compiling.device_type(leaves) or compiling.device_type([next(self.model.parameters(), None)]))


@torch_private.disable_dynamo
def _run_untraced(own: FusedForward, options: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Dynamo may send any fused model here once it has traced one, so the options come with each call."""
    own.program.compiler.options = own.program.options | _OPTIONS[options]
    return own._run(arguments, keywords)


@dynamo_private.run_while_tracing
def _leaves_trace() -> str:
    """Returns a key of `_OPTIONS` if a fused model that Dynamo has met should run by itself, or else "".

    The model then joins Dynamo's graph. If that was meant for Inductor, we take it, and Inductor gets what is left.
    """
    capture = dynamo_private.current_capture()
    if not capture or capture.backend is compiling.backend or isinstance(capture.backend, compiling.Compiler):
        return ""
    own: FusedForward = capture.owner
    state = [*own.model.parameters(), *own.model.buffers()]
    if _own(own.model) is not own or (state and not compiling.device_type(state)):
        return ""
    compiler, options = own.program.compiler, capture.options or {}
    if capture.may_leave:
        _OPTIONS[repr(options)] = options
        return repr(options)
    if capture.options is None:
        compiler.report.remark("left to the backend that torch.compile was given")
    elif state:
        capture.hand_to(compiling.Compiler(compiler.report, own.program.options | options))
    return ""


def _own(model: nn.Module) -> FusedForward | None:
    return vars(model).get("_fused")


def _adopt(twin: nn.Module) -> None:
    """Gives a shallow copy of a fused model methods that run the copy."""
    if (first := _own(twin)) and first.model is not twin:
        held = {key: each for key, each in vars(twin).items() if isinstance(each, FusedForward)}
        theirs = (each for each in held.values() if each.model is first.model)
        own = {each: FusedForward(twin, each.name, each.replaced, first.program) for each in theirs}
        vars(twin).update({key: own.get(each, each) for key, each in held.items()})


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is {type(model).__name__}")


def fuse(model: Model, mode: str | None = None) -> Model:
    """Makes each convolution of `model` run together with what surrounds it, in place, and returns the model.

    Its first call is traced and compiled, and so is the first with another size, which then stays open. A call that
    needs gradients has its backward pass fused too. On CPU tensors the model runs as it did. `mode` is that of
    `torch.compile`: "reduce-overhead" replays CUDA graphs.
    """
    check_model(model)
    _adopt(model)
    program, members = Program(mode), vars(model)
    if own := _own(model):
        own.program = program if mode not in (None, own.program.mode) else own.program
        return model
    copies.watch(type(model), _adopt)
    for name in ("forward", *entries_of(model)):
        members[name] = FusedForward(model, name, members.get(name), program)
    members["_fused"] = members["forward"]
    return model


def _forwards(model: nn.Module) -> list[FusedForward]:
    return [own for each in model.modules() if (own := _own(each))]


def unfuse(model: nn.Module) -> None:
    for members in map(vars, model.modules()):
        if first := members.pop("_fused", None):
            for name, own in list(members.items()):
                if isinstance(own, FusedForward) and (own.name, own.model) == (name, first.model):
                    del members[name]
                    members.update({name: own.replaced} if own.replaced else {})


def describe(model: nn.Module) -> list[str]:
    """Returns the lines of the report, or nothing if the model was never fused."""
    return report.lines_of(model, (own.program.compiler.report for own in _forwards(model)))
