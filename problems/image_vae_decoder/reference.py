"""The decoder of a latent diffusion model's autoencoder: group norms, SiLU, one attention and nearest upsampling."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of Model. The first case is the default.
CASES: dict[str, dict[str, Any]] = {
    "latents_512": dict(input=(4, 4, 64, 64), widths=(512, 512, 256, 128), depth=3, groups=32),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(2, 4, 3, 5), widths=(8, 8), depth=0, groups=2),
}

LEVEL = 3
# In bfloat16, PyTorch's own output is near or over the greatest tolerance on most draws, so no answer could be judged.
DTYPES = ("float16",)
LAYOUTS = ("channels_last",)


def activated(channels: int, out_channels: int, groups: int) -> nn.Sequential:
    return nn.Sequential(nn.GroupNorm(groups, channels, 1e-6), nn.SiLU(), nn.Conv2d(channels, out_channels, 3, 1, 1))


class Residual(nn.Module):
    def __init__(self, channels: int, width: int, groups: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(activated(channels, width, groups), activated(width, width, groups))
        self.skip = nn.Identity() if channels == width else nn.Conv2d(channels, width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x) + self.skip(x)


class Attention(nn.Module):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm, self.out = nn.GroupNorm(groups, width, 1e-6), nn.Linear(width, width)
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mixed = nn.functional.scaled_dot_product_attention(*self.qkv(self.norm(x).flatten(2).mT)[:, None].chunk(3, -1))
        return x + self.out(mixed[:, 0]).mT.unflatten(2, x.shape[2:])


class Model(nn.Module):
    def __init__(self, channels: int, widths: tuple[int, ...], depth: int, groups: int) -> None:
        super().__init__()
        self.layers, channels = nn.Sequential(nn.Conv2d(channels, widths[0], 3, 1, 1)), widths[0]
        self.layers.extend([Residual(channels, channels, groups), Attention(channels, groups)])
        self.layers.append(Residual(channels, channels, groups))
        for stage, width in enumerate(widths):
            if stage:
                self.layers.extend([nn.Upsample(scale_factor=2), nn.Conv2d(channels, channels, 3, 1, 1)])
            for _ in range(depth):
                self.layers.append(Residual(channels, width, groups))
                channels = width
        self.layers.append(activated(channels, 3, groups))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)


def get_inputs(case: str = "latents_512") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "latents_512") -> list[Any]:
    network = (CASES | CHECK_CASES)[case]
    return [network["input"][1], network["widths"], network["depth"], network["groups"]]
