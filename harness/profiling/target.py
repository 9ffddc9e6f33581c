"""The program that Nsight Compute starts. It calls a solution twice, and has the second call profiled."""

import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from harness.build import loader
from harness.device.memory import open_device
from harness.judge.problem import Problem
from harness.options import Options
from harness.problem import models
from harness.problem.source import run_module
from harness.runner.requests import Gradients


@dataclass(frozen=True)
class Target:
    reference: Path
    solution: Path
    options: Options
    case: str
    recipe: models.Recipe
    tf32: bool
    written: list[int]  # The inputs that it writes to.
    gradients: Gradients | None  # If set, the backward pass is profiled.


def call(target: Target, device: torch.device) -> None:
    recipe, backward = target.recipe, target.gradients is not None
    problem = Problem(target.reference.stem, target.reference, target.options)
    loader.install()
    namespace = vars(run_module(target.reference, "kernelgauge_reference")) if target.options.kernelbench else {}
    model = models.build(run_module(target.solution, "kernelgauge_entry", namespace).ModelNew, recipe, device)
    torch.backends.cudnn.allow_tf32 = target.tf32
    for profiled in (False, True):
        drawn = problem.inputs(target.case)
        inputs = tree_map_only(
            torch.Tensor, lambda tensor: models.convert(tensor, device, recipe.dtype, recipe.channels_last), drawn
        )
        inputs, leaves = models.differentiable(
            inputs, target.gradients.inputs if target.gradients else [], target.written
        )
        if profiled and not backward:
            torch.cuda.profiler.start()
        with torch.set_grad_enabled(backward):
            outputs = models.flatten(model(*inputs))
        if backward:
            cotangents = [torch.randn_like(y) if y.requires_grad else None for y in outputs]
            if profiled:
                torch.cuda.profiler.start()
            models.gradients(outputs, cotangents, [*leaves, *model.parameters()])
    torch.cuda.synchronize()
    torch.cuda.profiler.stop()


if __name__ == "__main__":
    call(pickle.loads(Path(sys.argv[1]).read_bytes()), open_device())
