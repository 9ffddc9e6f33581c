"""Routes a model's convolution and pooling layers through our operators, where they are faster."""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from solutions.geometry import POOLS
from solutions.graph import model as fused
from solutions.routing import examples, kinds, modules
from solutions.routing.decisions import Choice, staying
from solutions.routing.routes import PASSES, POOL_CALLS
from solutions.routing.settings import arguments_of

Model = TypeVar("Model", bound=nn.Module)


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    fused.check_model(model)
    return {name or "(the model)": each for name, each in model.named_modules() if isinstance(each, kinds.KINDS)}


def accelerate(model: Model, example_inputs: Any = None) -> Model:
    """Routes the convolutions, average pools and max pools of `model` in place, and returns it.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keywords for the model. With it, kernels are built
    now, and each pass of each layer goes the way that is timed as faster: call this under the autocast and the cuDNN
    settings that training will use. Without it, a layer is timed when it first has a large input.
    """
    layers = list(_layers(model).values())
    measured = [] if example_inputs is None else examples.measure(model, layers, example_inputs)
    for module in layers:
        if not modules.obstacle(module):
            modules.attach(module)
    for module, timed in measured:
        modules.attach(module).keep(timed)
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate` and `fuse`, and returns the model."""
    for module in _layers(model).values():
        modules.detach(module)
    fused.unfuse(model)
    return model


def _label(size: Any, dtype: Any, channels_last: bool) -> str:
    return f" on {'x'.join(map(str, size))} {str(dtype).removeprefix('torch.')}" + ", channels last" * channels_last


def _choices(module: nn.Module) -> Iterator[tuple[str, Choice | None]]:
    """Yields a label and a choice for each kind of input that the layer has had."""
    router, arguments = modules.router_of(module), modules.obstacle(module) or arguments_of(module)
    if isinstance(arguments, str) or router is None:
        yield "", staying(arguments if isinstance(arguments, str) else "accelerate has not been called on it")
        return
    known = {(timed.size, timed.dtype, timed.channels_last): timed.choice for timed in router.timed}
    known |= {(seen.size, seen.form.dtype, seen.channels_last): seen.choice for seen in router.seen.values()}
    yield from {_label(*kind): choice for kind, choice in known.items()}.items() or [("", None)]


def report(model: nn.Module) -> str:
    """Says which passes of which layers run our kernels, and why the others do not.

    For a fused model, it lists each chain, the kernels that it became, and what was left to PyTorch.
    """
    layers, lines, moved, unseen, chains = _layers(model), [], set(), 0, fused.describe(model)
    if chains and not any(map(modules.router_of, layers.values())):
        return "\n".join(chains)
    for name, module in layers.items():
        for label, choice in _choices(module):
            if choice is None:
                lines.append(f"{name}: it has not run yet, or only under torch.compile")
                unseen += 1
                continue
            verdicts: dict[str, list[str]] = {}
            passes = POOL_CALLS if kinds.kind_of(type(module))[0] in POOLS else PASSES
            for pass_, ours, reason in zip(passes, *choice, strict=False):
                moved |= {name} if ours else set()
                verdict = f"{'ours' if ours else 'PyTorch'} ({reason or 'untimed'})"
                verdicts.setdefault(verdict, []).append(pass_)
            parts = [
                text if len(verdicts) == 1 else f"{' and '.join(names)}: {text}" for text, names in verdicts.items()
            ]
            lines.append(f"{name}{label}: {'; '.join(parts)}")
    summary = f"{len(moved)} of {len(layers)} layers run our kernels in at least one pass."
    summary += f" Nothing is known yet of {unseen}, which may run them too." * bool(unseen)
    return "\n".join([summary, *lines, *chains])
