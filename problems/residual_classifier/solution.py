"""Each norm, residual and activation runs on a convolution's sums."""

from typing import Any

import solutions
from problems.residual_classifier.reference import Model


class ModelNew(Model):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        solutions.fuse(self)
