"""One axis of a gather or a scatter, in the terms of lines.cuh."""

import math
from dataclasses import dataclass
from functools import cached_property

from solutions.geometry import Phases, Window, ceil_div
from solutions.runtime import Constants, constants_of


@dataclass(frozen=True)
class Axis:
    """Target `cell * phases + phase[k]` reads source `cell * step + offset[k]` through tap k."""

    window: Window
    scatters: bool

    @property
    def phases(self) -> int:
        return self.window.stride if self.scatters else 1

    @property
    def step(self) -> int:
        return self.window.stride // self.phases

    @property
    def cells(self) -> int:
        return ceil_div(self.window.extent, self.phases) if self.scatters else self.window.out_extent

    @cached_property
    def phase(self) -> tuple[int, ...]:
        return Phases(self.window).phases if self.scatters else (0,) * self.window.size

    @cached_property
    def offset(self) -> tuple[int, ...]:
        w = self.window
        return Phases(w).offsets if self.scatters else tuple(k * w.dilation - w.before for k in range(w.size))

    @property
    def span(self) -> int:
        return max(self.offset) - min(self.offset)

    @cached_property
    def count(self) -> tuple[int, ...]:
        """Counts the taps of each phase."""
        return tuple(map(self.phase.count, range(self.phases)))

    @cached_property
    def slots(self) -> list[int]:
        """Lists the phases that have taps."""
        return sorted(set(self.phase))

    @cached_property
    def reaching(self) -> float:
        """Returns the mean number of a target's taps that reach inside."""
        w = self.window
        ranges = (w.reaching(at, at) for at in range(0, w.span + 1, w.dilation))
        return sum(max(end - begin, 0) for begin, end in ranges) / (w.extent if self.scatters else w.out_extent)

    def constants(self) -> Constants:
        period = self.phases // math.gcd(self.phases, self.window.dilation)
        first = tuple(self.phase.index(phase) if count else 0 for phase, count in enumerate(self.count))
        return {
            **constants_of(self, "phases step"),
            "kSize": self.window.size,
            "kTaps": max(self.count),
            "kTapStep": period,
            "kOffsetStep": period * self.window.dilation // self.phases * (-1 if self.scatters else 1),
            "kLow": min(self.offset),
            "kSlots": len(self.slots),
            "slot": tuple(self.slots.index(phase) if count else -1 for phase, count in enumerate(self.count)),
            "count": self.count,
            "first_tap": first,
            "first_offset": tuple(self.offset[k] for k in first),
            "phase": self.phase,
            "offset": self.offset,
        }
