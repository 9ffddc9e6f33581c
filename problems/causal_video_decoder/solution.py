"""The causal padding is that of the windows, and the norms run on the convolutions' sums."""

from typing import Any

import solutions
from problems.causal_video_decoder.reference import Model


class ModelNew(Model):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        solutions.fuse(self)
