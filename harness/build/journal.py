"""Notes what this process has built and loaded, for whoever supervises it."""

import ctypes
import functools
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Literal

# "emulating" comes before an emulated extension is built or loaded, and "building" and "built" come around a build.
BuildEvent = Literal["emulating", "building", "built"]


class Order(IntEnum):
    """The order in which an emulated block's threads run, as in runtime/kg_threads.h."""

    USUAL = 0
    ASCENDING = 1
    WARPS_DESCENDING = 2
    LANES_DESCENDING = 3


def caller() -> tuple[Path, int] | None:
    """Returns the place that asked for the build which this thread is making."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not f"{frame.f_globals.get('__name__')}.".startswith((f"{__package__}.", "torch.")):
            return Path(frame.f_code.co_filename), line or 1
    return None


@dataclass(frozen=True)
class Extension:
    path: Path
    emulated: bool
    uses_volatile: bool
    asked_at: tuple[Path, int] | None = field(default_factory=caller)

    @functools.cached_property
    def _library(self) -> ctypes.CDLL:
        return ctypes.CDLL(str(self.path))

    def counter(self, name: Literal["launches", "nanoseconds", "library_work", "partial_warps"]) -> int:
        """Reads one of the counters that the emulation runtime exports."""
        return ctypes.c_long.in_dll(self._library, f"kg_emulated_{name}").value if self.emulated else 0

    def run_in(self, order: Order) -> None:
        if self.emulated:
            ctypes.c_long.in_dll(self._library, "kg_emulated_order").value = order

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
    winners: dict[str, str] = field(default_factory=dict)  # The plan that a library's clock chose in each contest.
    folded: bool = False  # Whether a library has said that it skips products by an exact rewrite.
    supervised: bool = False  # Whether the harness runs this process, and so wants kernels emulated if there is no GPU.

    def first_text(self, name: Literal["fault", "refusal"]) -> str:
        return next(filter(None, (extension.text(name) for extension in self.loaded)), "")


JOURNAL = Journal()
