"""The softmax runs on the convolution's sums."""

from typing import Any

import solutions
from problems.conv_transpose3d_softmax.reference import Model


class ModelNew(Model):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        solutions.fuse(self)
