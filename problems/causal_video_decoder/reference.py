"""The decoder of a video autoencoder. No frame sees a later one, and its norms are RMS norms across channels."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of Model. The first case is the default.
CASES: dict[str, dict[str, Any]] = {
    "latents_480p": dict(input=(1, 16, 4, 30, 52), widths=(384, 384, 192, 96), depth=3),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(1, 4, 3, 3, 5), widths=(8, 8), depth=1),
}

LEVEL = 3
# In bfloat16, PyTorch's own output is often near the greatest tolerance, so some runs could not be judged.
DTYPES = ("float16",)
LAYOUTS = ("channels_last",)


class Causal(nn.Conv3d):
    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__(channels, out_channels, 3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(nn.functional.pad(x, (1, 1, 1, 1, 2, 0)))


class Activated(nn.Module):
    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.gain, self.conv = nn.Parameter(torch.ones(channels, 1, 1, 1)), Causal(channels, out_channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(nn.functional.silu(nn.functional.normalize(x, dim=1) * x.shape[1] ** 0.5 * self.gain))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(Activated(width, width), Activated(width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.branch(x)


class Model(nn.Module):
    def __init__(self, channels: int, widths: tuple[int, ...], depth: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(Causal(channels, widths[0]))
        for stage, width in enumerate(widths):
            if stage:
                self.layers.append(nn.Upsample(scale_factor=(1, 2, 2), mode="nearest-exact"))
                self.layers.append(nn.Conv3d(widths[stage - 1], width, (1, 3, 3), padding=(0, 1, 1)))
            self.layers.extend(Residual(width) for _ in range(depth))
        self.layers.append(Activated(widths[-1], 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)


def get_inputs(case: str = "latents_480p") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "latents_480p") -> list[Any]:
    network = (CASES | CHECK_CASES)[case]
    return [network["input"][1], network["widths"], network["depth"]]
