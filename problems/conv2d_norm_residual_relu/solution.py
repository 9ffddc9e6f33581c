"""The norm, the residual and ReLU run on the convolution's sums."""

from typing import Any

import solutions
from problems.conv2d_norm_residual_relu.reference import Model


class ModelNew(Model):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        solutions.fuse(self)
