"""This problem filters the rows of each channel with three taps."""

from typing import Any

import torch
from torch import nn

# Scored cases should take a GPU well over 10 microseconds. The first is the default.
CASES: dict[str, dict[str, Any]] = {
    "wide": dict(input=(32, 64, 112, 112)),
    "deep": dict(input=(128, 512, 14, 14)),
}

# Small and awkward. Every solution is checked on these too, and they stand in where there is no GPU.
CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(2, 3, 5, 7)),
    "one_column": dict(input=(1, 4, 9, 1)),
}

# The leaderboard's runs.
DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first",)
BACKWARD = False


class Model(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, (1, 3), padding=(0, 1), groups=channels, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(x)


def get_inputs(case: str = "wide") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "wide") -> list[Any]:
    return [(CASES | CHECK_CASES)[case]["input"][1]]
