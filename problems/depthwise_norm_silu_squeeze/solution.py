"""The norm and SiLU run on the stencil's sums, which it also adds up for the mean."""

from typing import Any

import solutions
from problems.depthwise_norm_silu_squeeze.reference import Model


class ModelNew(Model):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        solutions.fuse(self)
