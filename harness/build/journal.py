"""Notes what this process has built and loaded, for whoever supervises it."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

# "emulating" comes before an emulated extension is built or loaded, and "building" and "built" come around a build.
BuildEvent = Literal["emulating", "building", "built"]


@dataclass(frozen=True)
class Extension:
    path: Path
    emulated: bool
    uses_volatile: bool

    def counter(self, name: str) -> int:
        """Reads one of the counters that the emulation runtime exports: `launches` or `partial_warps`."""
        return ctypes.c_long.in_dll(ctypes.CDLL(str(self.path)), f"kg_emulated_{name}").value if self.emulated else 0


@dataclass
class Journal:
    loaded: list[Extension] = field(default_factory=list)
    failures: list[Exception] = field(default_factory=list)
    notify: Callable[[BuildEvent], None] = lambda event: None


JOURNAL = Journal()
