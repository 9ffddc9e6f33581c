"""Makes a tape's step of a launch of one of Inductor's kernels, which costs the host far more through Python."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch

from solutions.replay import native
from solutions.runtime import inductor_private

WARP = 32
POINTER = "O"
# For each of Inductor's letters for a type, that of `struct`.
FORMATS = dict(zip("bhilBHIKfd", "bhiqBHIQfd", strict=True))


@functools.cache
def _library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _driver() -> list[int]:
    """Returns the fields of `Driver` in driver.h, for the context in which this thread has just launched."""
    library = _library()
    library.cuCtxGetCurrent(ctypes.pointer(context := ctypes.c_void_p()))
    functions = library.cuCtxSetCurrent, library.cuLaunchKernel, library.cuGetErrorString
    return [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in (context, *functions)]


def _word(letter: str, value: Any) -> int:
    return int.from_bytes(struct.pack(FORMATS[letter], value), "little", signed=letter in "lKd")


def step(run: Any, arguments: Sequence[Any]) -> tuple[Any, list[torch.Tensor]] | None:
    """Takes what has just run a kernel. Returns the step and its tensors, or None if the launch needs Python."""
    launch = inductor_private.triton_launch(run, arguments)
    if not launch or not set(launch.types) <= {*FORMATS, POINTER}:
        return None
    places = [place for place, value in enumerate(launch.values) if isinstance(value, torch.Tensor)]
    pairs = zip(launch.types, launch.values, strict=True)
    words = [0 if letter == POINTER else _word(letter, value) for letter, value in pairs]
    loaded = [launch.function, *launch.grid, launch.warps * WARP, launch.shared_bytes, len(words)]
    built = native.module()
    made = built.launch(built.LAUNCH_LOADED, loaded, _driver(), words, places, launch.name)
    return made, [launch.values[place] for place in places]
