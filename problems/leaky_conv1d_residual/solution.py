"""Leaky ReLU runs as the input is staged, and the residual is added to the convolution's sums."""

from typing import Any

import solutions
from problems.leaky_conv1d_residual.reference import Model


class ModelNew(Model):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        solutions.fuse(self)
