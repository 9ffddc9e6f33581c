"""The library's modules in place of PyTorch's."""

from typing import Any

from torch import nn

from solutions import AvgPool2d, Conv2d


class ModelNew(nn.Sequential):
    def __init__(self, channels: int, keywords: dict[str, Any]) -> None:
        super().__init__(Conv2d(channels, **keywords) if "out_channels" in keywords else AvgPool2d(**keywords))
