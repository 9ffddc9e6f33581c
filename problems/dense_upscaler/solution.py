"""The layers of a block write into one buffer, whose first channels the next one reads."""

from typing import Any

import solutions
from problems.dense_upscaler.reference import Model


class ModelNew(Model):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        solutions.fuse(self)
