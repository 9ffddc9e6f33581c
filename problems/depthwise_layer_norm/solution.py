"""Our stencil runs the convolution, and PyTorch's compiler the norm."""

from typing import Any

import solutions
from problems.depthwise_layer_norm.reference import Model


class ModelNew(Model):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        solutions.fuse(self)
