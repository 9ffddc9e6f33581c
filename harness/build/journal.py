"""Notes what this process has built and loaded, for whoever supervises it."""

import ctypes
import functools
from collections.abc import Callable, Iterable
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

    @functools.cached_property
    def _library(self) -> ctypes.CDLL:
        return ctypes.CDLL(str(self.path))

    def counter(self, name: Literal["launches", "partial_warps"]) -> int:
        """Reads one of the counters that the emulation runtime exports."""
        return ctypes.c_long.in_dll(self._library, f"kg_emulated_{name}").value if self.emulated else 0

    def text(self, name: Literal["kernels", "fault", "refusal"]) -> str:
        """Reads one of the texts that the emulation runtime exports, which runtime/kg_launch.h describes."""
        if not self.emulated:
            return ""
        first = ctypes.c_char.in_dll(self._library, f"kg_emulated_{name}")
        return ctypes.string_at(ctypes.addressof(first)).decode(errors="replace")


@dataclass
class Journal:
    loaded: list[Extension] = field(default_factory=list)
    failures: list[Exception] = field(default_factory=list)
    notify: Callable[[BuildEvent], None] = lambda event: None
    # Gets the files that a build depends on, whether it was made now, was found in the cache or failed.
    note_inputs: Callable[[Iterable[Path]], None] = lambda paths: None
    own_files: Callable[[], Iterable[Path]] = tuple  # Lists the files in which a failed build's text may stand.
    supervised: bool = False  # Whether the harness runs this process, and so wants kernels emulated if there is no GPU.

    def first_text(self, name: Literal["fault", "refusal"]) -> str:
        return next(filter(None, (extension.text(name) for extension in self.loaded)), "")


JOURNAL = Journal()
