"""Checks a solution by KernelBench's own rule, with the reference in the solution's process, as that project has it."""

from collections.abc import Mapping
from typing import Any

import torch

from harness.problem.models import seed_everything

SEED, TRIALS = 42, 5
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 1e-2}
FLOAT32_TOLERANCE = 1e-4


@torch.no_grad()
def passes(reference: Mapping[str, Any], solution: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Builds both models from one seed, and compares them on five draws. They stay in train mode, as they are made."""

    def drawn(name: str, seed: int) -> list[Any]:
        seed_everything(seed, device)
        return [each.to(device, dtype) if isinstance(each, torch.Tensor) else each for each in reference[name]()]

    def built(factory: Any) -> Any:
        seed_everything(SEED, device)
        return factory(*arguments).to(device, dtype)

    arguments, tolerance = drawn("get_init_inputs", SEED), TOLERANCES.get(dtype, FLOAT32_TOLERANCE)
    models = built(reference["Model"]), built(solution)
    seed_everything(SEED, device)
    for seed in [int(torch.randint(0, 2**32 - 1, (1,))) for _ in range(TRIALS)]:
        inputs = drawn("get_inputs", seed)
        seed_everything(seed, device)
        expected, found = (model(*inputs) for model in models)
        if expected.shape != found.shape or not torch.allclose(expected, found, atol=tolerance, rtol=tolerance):
            return False
    return True
