"""The convolution sums the norm's moments, and a second pass applies them."""

from typing import Any

import solutions
from problems.conv3d_instance_norm_leaky.reference import Model


class ModelNew(Model):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        solutions.fuse(self)
