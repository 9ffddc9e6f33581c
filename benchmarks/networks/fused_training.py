"""A training step under bfloat16 autocast, under `torch.compile` and under `solutions.fuse`."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

import solutions
from benchmarks.networks.comparing import (
    Taken,
    captured,
    circumstances,
    error_of,
    fused_copy,
    in_turns,
    taken,
    time_cells,
)
from benchmarks.networks.models import BLOCKS, NETWORKS

DEFAULT = ("resnet50", "efficientnet_b0", "convnext_tiny", "unet_resnet34", "dynunet", "diffusion_unet", "hifigan")
TITLES = (
    "Network|Layout|Compiled ms, graph|Fused ms, graph|Speed-up, graph|Compiled ms, optimizer|Fused ms, optimizer"
    "|Speed-up, optimizer|Compiled GB|Fused GB|Compiled set-up s|Fused set-up s"
)


def _result(model: Any, x: torch.Tensor, dy: torch.Tensor | None, autocast: bool = True) -> torch.Tensor:
    """A block is given its output's gradient, and also makes its input's. A network has a loss."""
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        y = model(x)
    return y.float().square().mean() if dy is None else y


def _gradients(model: Any, x: torch.Tensor, dy: torch.Tensor | None, autocast: bool = True) -> Sequence[torch.Tensor]:
    wanted = [*model.parameters(), *[x] * x.requires_grad]
    return torch.autograd.grad(_result(model, x, dy, autocast), wanted, dy, materialize_grads=True)


def _update(model: Any, x: torch.Tensor, dy: torch.Tensor | None, optimizer: torch.optim.Optimizer) -> None:
    _result(model, x, dy).backward(dy)
    optimizer.step()
    optimizer.zero_grad()
    x.grad = None


def inputs_of(name: str, model: Any, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A block's output gets a gradient that lies as the output does."""
    if name not in BLOCKS:
        return x, None
    with torch.no_grad():
        return x.bfloat16().requires_grad_(), torch.randn_like(_result(model, x.bfloat16(), x))


def _joined(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([each.flatten() for each in gradients])


def _exact_gradients(model: Any, x: torch.Tensor, dy: torch.Tensor | None) -> torch.Tensor | None:
    """Works them out in true float32. Returns None if the model draws random numbers, as each compiler does its own."""
    x, state = x.detach().float().requires_grad_(x.requires_grad), torch.cuda.get_rng_state()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = _gradients(copy.deepcopy(model), x, dy if dy is None else dy.float(), autocast=False)
    return _joined(found) if torch.equal(state, torch.cuda.get_rng_state()) else None


def measure(name: str, channels_last: bool, steps: int, report: bool) -> dict[str, Any]:
    """Returns a record, in which each list has the compiler's figure and then ours."""
    model, x = NETWORKS[name].prepared(channels_last)
    x, dy = inputs_of(name, model, x)
    torch.compiler.reset()
    ours = fused_copy(model)
    models: list[Any] = [torch.compile(model), ours]
    calls = [partial(_gradients, each, x, dy) for each in models]
    # Ours comes first, so that it pays for whatever of the compiler's start the two share.
    set_up = [taken(call).ms / 1e3 for call in calls[::-1]][::-1]
    peaks = [taken(call).peak_gb for call in calls]
    exact = _exact_gradients(model, x, dy)
    errors = None if exact is None else [error_of(_joined(call()), exact) for call in calls]
    updates = [partial(_update, each, x, dy, torch.optim.AdamW(each.parameters(), 1e-5, fused=True)) for each in models]
    plain, graphed = in_turns(updates, steps), in_turns([captured(call) for call in calls], steps)
    if report:
        print(solutions.report(ours))
    return {
        "network": name,
        "layout": "channels_last" if channels_last else "channels_first",
        "graph_ms": [each.ms for each in graphed],
        "optimizer_ms": [each.ms for each in plain],
        "peak_gb": peaks,
        "error": errors,
        "set_up_s": set_up,
        **circumstances(ours, steps),
    }


def cells(record: dict[str, Any]) -> list[str]:
    times = (time_cells(*(Taken(ms, 0) for ms in record[key])) for key in ("graph_ms", "optimizer_ms"))
    rest = *(f"{each:.2f}" for each in record["peak_gb"]), *(f"{each:.0f}" for each in record["set_up_s"])
    return [record["network"], record["layout"], *(cell for each in times for cell in each), *rest]
