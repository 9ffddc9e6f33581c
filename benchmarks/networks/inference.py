"""Inference in bfloat16 and channels last, under `torch.compile` and under `solutions.fuse`."""

import os
from functools import partial
from typing import Any

import torch
from torch._inductor import config as inductor_config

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
from benchmarks.networks.models import NETWORKS
from solutions.geometry.machine import MMA_SYNC

DEFAULT = (
    *("resnet50", "resnet50_one_image", "efficientnet_b0", "convnext_tiny", "densenet121", "unet_resnet34", "dynunet"),
    *("image_vae_decoder", "video_vae_decoder", "diffusion_unet", "upscaler", "hifigan"),
)
AUTOTUNED: dict[str, Any] = {"max_autotune": True, "coordinate_descent_tuning": True}
TITLES = (
    "Network|Compiled ms|Fused ms|Speed-up|Compiled ms, graph|Fused ms, graph|Speed-up, graph"
    "|Compiled GB|Fused GB|Compiled error|Fused error|Compiled set-up s|Fused set-up s"
)


@torch.no_grad()
def measure(name: str, steps: int, report: bool, autotunes: bool) -> dict[str, Any]:
    """Returns a record, in which each list has the compiler's figure and then ours."""
    model, x = NETWORKS[name].prepared(channels_last=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        # Without updated statistics, a batch norm in eval mode lets the activations fade to nothing.
        torch.optim.swa_utils.update_bn([x], model)
        exact = model.eval()(x)
    model, x = model.bfloat16(), x.bfloat16()
    eager_error = error_of(model(x), exact)
    torch.compiler.reset()
    ours = fused_copy(model)
    theirs = torch.compile(model, options=AUTOTUNED if autotunes else None)
    calls = [partial(each, x) for each in (theirs, ours)]
    # Ours comes first, so that it pays for whatever of the compiler's start the two share.
    set_up = [taken(calls[1]).ms / 1e3]
    with inductor_config.patch(freezing=autotunes):  # Dynamo reads this too.
        set_up.insert(0, taken(calls[0]).ms / 1e3)
    errors = [error_of(call(), exact) for call in calls]
    plain, graphed = in_turns(calls, steps), in_turns([captured(call) for call in calls], steps)
    if report:
        print(solutions.report(ours))
    return {
        "network": name,
        "baseline": "max-autotune with freezing" if autotunes else "default",
        "ms": [each.ms for each in plain],
        "graph_ms": [each.ms for each in graphed],
        "peak_gb": [each.peak_gb for each in plain],
        "error": errors,
        "eager_error": eager_error,
        "set_up_s": set_up,
        "mma_sync": MMA_SYNC in os.environ,
        **circumstances(ours, steps),
    }


def cells(record: dict[str, Any]) -> list[str]:
    times = (cell for key in ("ms", "graph_ms") for cell in time_cells(*(Taken(ms, 0) for ms in record[key])))
    forms = {"peak_gb": ".2f", "error": ".2e", "set_up_s": ".0f"}
    return [record["network"], *times, *(format(each, form) for key, form in forms.items() for each in record[key])]
