"""The encoder and the interpolations write straight into the concatenations."""

from typing import Any

import solutions
from problems.u_net.reference import Model


class ModelNew(Model):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        solutions.fuse(self)
