"""Runs a model on example inputs to learn what its layers get, and times both routes for each."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from solutions.kernel import Kernel
from solutions.replay import native
from solutions.routing import modules, played, race, rules
from solutions.routing.layer import is_channels_last
from solutions.routing.router import GENERAL, Choice, Timed

Call = tuple[race.Entry, tuple[bool, ...]]  # And which of the weights and the bias have gradients.


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Running statistics and random states are put back."""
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


def _observe(model: nn.Module, layers: Sequence[nn.Module], inputs: Any) -> dict[tuple[nn.Module, Call], Timed]:
    """Each with no choice in it yet."""
    found: dict[tuple[nn.Module, Call], Timed] = {}

    def note(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        if modules.obstacle(module):
            return
        x, *rest = arguments or [keywords["input"]]
        layer = modules.layer_for(module, x, rest[0] if rest else keywords.get("output_size"))
        parameters = modules.parameters_of(module)
        if isinstance(layer, str) or rules.unsupported(layer, x, *parameters) or not x.numel():
            return
        call = race.Entry.of(layer, x, *parameters), tuple(t is not None and t.requires_grad for t in parameters)
        found[module, call] = Timed(layer, tuple(x.shape), is_channels_last(x), call[0].dtype, Choice((), ()))

    with _leaving_no_trace(model), contextlib.ExitStack() as hooks:
        for module in layers:
            hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        if isinstance(inputs, Mapping):
            model(**inputs)
        else:
            model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
    return found


def _time(call: Call, kernels: list[list[Kernel] | None]) -> Choice:
    entry, wanted = call
    *runs, together = race.passes(entry.layer, entry.operands(), (True, *wanted), taped=True)
    verdicts: list[tuple[bool, str]] = []
    for index, run in enumerate(runs):
        if index == 2 and not any(wanted):
            verdicts.append((verdicts[1][0], "it has no gradient of its own to time"))
        else:
            verdicts.append((False, GENERAL) if kernels[index] is None else race.wins(run, entry.device))
    route = [ours for ours, _ in verdicts]

    def as_chosen() -> object:
        return (runs[1](route[1]), runs[2](route[2])) if any(route[1:]) else together(False)

    # One call for both gradients costs the host less than two, and may have a kernel of its own.
    if any(wanted) and not all(route[1:]) and kernels[3] is not None:
        verdict = race.wins(lambda ours: together(True) if ours else as_chosen(), entry.device)
        verdicts[1:] = [verdict] * 2 if verdict[0] else verdicts[1:]
    return Choice(*zip(*verdicts, strict=True))


@torch.no_grad()
def measure(model: nn.Module, layers: Sequence[nn.Module], inputs: Any) -> list[tuple[nn.Module, Timed]]:
    found = _observe(model, layers, inputs)
    plans: dict[Call, list[list[Kernel] | None]] = {}

    def kernels() -> Iterator[Kernel]:
        for module, call in tqdm(found, "planning layers", disable=not found):
            entry, wanted = call
            if call not in plans:
                plans[call] = list(map(race.kernels_of, race.passes(entry.layer, entry.operands(), (True, *wanted))))
                yield from (kernel for planned in plans[call] for kernel in planned or ())
            yield from played.casts(entry.dtype, *modules.parameters_of(module))

    if any(timed.layer.kind != "pool" for timed in found.values()):
        native.start()
    race.build(kernels(), progress=True)
    # cuDNN tunes on a first call. That can share the time of the C++ build, but not the cores of all the others.
    for entry, wanted in tqdm(plans, "warming PyTorch up", disable=not found):
        for run in race.passes(entry.layer, entry.operands(), (True, *wanted)):
            run(False)
    choices = {call: _time(call, passes) for call, passes in tqdm(plans.items(), "timing layers", disable=not found)}
    return [(module, timed._replace(choice=choices[call])) for (module, call), timed in found.items()]
