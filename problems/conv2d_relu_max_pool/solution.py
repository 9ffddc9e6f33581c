"""ReLU runs on the convolution's sums, and so does the pool where that is quicker than a kernel of its own."""

from typing import Any

import solutions
from problems.conv2d_relu_max_pool.reference import Model


class ModelNew(Model):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        solutions.fuse(self)
