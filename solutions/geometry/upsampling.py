"""One axis of a convolution of stride 1 that follows nearest upsampling, split into convolutions of the small input.

Taps that lie `factor` apart meet adjacent cells of that input, so they form a phase with a convolution of its own.
Output p is the sum, over each phase r, of that convolution's output `(p + r + shift) // factor`. Each weight then
meets each input once, where it met each of its copies.
"""

from typing import NamedTuple

from solutions.geometry.integers import ceil_div


class UpsampledAxis(NamedTuple):
    factor: int
    taps: int
    before: int  # The padding of the upsampled input.
    after: int

    @property
    def phases(self) -> int:
        return min(self.factor, self.taps)

    @property
    def shift(self) -> int:
        return -self.before % self.factor

    def padding(self, phase: int) -> tuple[int, int]:
        """Returns that of the phase's convolution. All phases then have as many outputs."""
        before, taps = ceil_div(self.before, self.factor), len(range(phase, self.taps, self.factor))
        further = (self.before + self.after - self.taps + self.phases - 1 + self.shift) // self.factor + 1
        return before, further + taps - 1 - before
