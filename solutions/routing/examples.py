"""Runs a model on example inputs to learn what its layers get, and times both routes for each."""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from solutions.geometry import Arguments, is_channels_last
from solutions.replay import native
from solutions.routing import decisions, kinds, modules, played, support, trials
from solutions.routing.decisions import Choice
from solutions.routing.interception import Interception
from solutions.routing.router import Timed
from solutions.runtime.kernel import Kernel, build_all, hides_progress

Call = tuple[trials.LayerCall, tuple[bool, ...]]  # And which of the weights and the bias have gradients.


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Puts running statistics and random states back afterwards."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cuda}
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        for module, name, buffer, values in buffers:
            buffer.data.copy_(values)
            setattr(module, name, buffer)
        torch.clear_autocast_cache()  # Weights cast without a gradient would be reused by the caller's next step.


class _Observer:
    """Notes each call of each layer, with an empty choice."""

    def __init__(self) -> None:
        self.found: dict[tuple[nn.Module, Call], tuple[Timed, tuple[Any, Any]]] = {}  # With the weights and the bias.
        self.reasons = Counter[str]()

    def _note(self, module: nn.Module, arguments: Arguments | str, x: torch.Tensor, *parameters: Any) -> None:
        if isinstance(arguments, str):
            return self.reasons.update([arguments])
        if reason := support.unsupported(arguments, x, *parameters) or "its input is empty" * (not x.numel()):
            return self.reasons.update([reason])
        entry = trials.LayerCall.of(arguments, x, *parameters)
        # Weights that a layer has made have no gradient here, since nothing has.
        made = any(each.requires_grad for each in module.parameters())
        wanted = tuple(t is not None and (t.requires_grad if isinstance(t, nn.Parameter) else made) for t in parameters)
        timed = Timed(arguments, tuple(x.shape), is_channels_last(x), entry.dtype, Choice((), ()))
        self.found[module, (entry, wanted)] = timed, (parameters[0], parameters[1])

    def _after_stock(self, module: nn.Module, given: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        if obstacle := modules.obstacle(module):
            return self.reasons.update([obstacle])
        x, *rest = given or [keywords["input" if "input" in keywords else "x"]]
        arguments = modules.arguments_for(module, x, rest[0] if rest else keywords.get("output_size"))
        self._note(module, arguments, x, *kinds.parameters_of(module))

    @contextlib.contextmanager
    def watching(self, module: Any) -> Iterator[None]:
        """A layer that is routed already runs PyTorch's kernels meanwhile."""
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as calls:
            if router := vars(module).pop("_router", None):
                stack.callback(setattr, module, "_router", router)
            if modules.obstacle(module) or not kinds.runs_own_code(module, kinds.unrouted(module)):
                stack.enter_context(module.register_forward_hook(self._after_stock, with_kwargs=True))
            else:
                mode = Interception(functools.partial(self._note, module))
                stack.enter_context(module.register_forward_pre_hook(lambda *_: calls.enter_context(mode) and None))
                stack.enter_context(module.register_forward_hook(lambda *_: calls.close(), always_call=True))
            yield


def _observe(model: nn.Module, layers: Sequence[nn.Module], inputs: Any) -> _Observer:
    observer = _Observer()
    with _leaving_no_trace(model), contextlib.ExitStack() as hooks:
        for module in layers:
            hooks.enter_context(observer.watching(module))
        if isinstance(inputs, Mapping):
            model(**inputs)
        else:
            model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
    if not observer.found:
        reasons = observer.reasons
        cause = f"the usual reason for a layer is that {reasons.most_common(1)[0][0]}" if reasons else "none was called"
        warnings.warn(f"the example inputs timed no layer, so each is timed when it first runs; {cause}", stacklevel=5)
    return observer


@torch.no_grad()
def measure(model: nn.Module, layers: Sequence[nn.Module], inputs: Any) -> list[tuple[nn.Module, Timed]]:
    found = _observe(model, layers, inputs).found
    if found:
        native.start()
    calls = tqdm(dict.fromkeys(call for _, call in found), "planning layers", disable=hides_progress(found))
    contests = {call: trials.contests(call[0], (True, *call[1]), exact=True) for call in calls}
    choices = decisions.decide([(call[0], contests[call]) for _, call in found], progress=True)

    def kernels() -> Iterator[Kernel]:
        """Times that an earlier process has kept need no build, and so have left these unloaded."""
        for ((_, (entry, wanted)), (_, parameters)), choice in zip(found.items(), choices, strict=True):
            planned = trials.routed_kernels(entry.arguments, choice.route, entry.operands(), (True, *wanted))
            yield from (kernel for own in planned for kernel in own or ())
            yield from played.casts(entry.dtype, *parameters)

    build_all(kernels(), progress=True)
    return [
        (key[0], timed._replace(choice=choice))
        for (key, (timed, _)), choice in zip(found.items(), choices, strict=True)
    ]
