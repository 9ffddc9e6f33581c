"""A norm's statistics come from the layer before it, and its second pass runs on the next one's input."""

from typing import Any

import solutions
from problems.image_vae_decoder.reference import Model


class ModelNew(Model):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        solutions.fuse(self)
