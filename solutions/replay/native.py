"""Builds the C++ that plays tapes."""

import functools
import importlib.util
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness.build import BuildError, ToolchainError

NAME = "kernelgauge_replay"
FILES = [str(Path(__file__).with_name(name)) for name in ("module.cpp", "layer.cpp")]
# Without the define, torch's headers bring in all of ATen and take three times as long.
FLAGS = ["-O1", "-DAT_PER_OPERATOR_HEADERS", "-fvisibility=hidden", "-w"]
_SHIPPED: list[Any] = []  # The module, if an exported model has brought it.


def signature(settings: tuple[Any, ...], *operands: Any) -> bytes | None:
    """Returns all that decides how a call goes, or None if it may not go by a tape. Loading replaces this function."""
    return None


def _load() -> Any:
    from harness.build import loader  # torch's builder is slow to import, and asks for a GPU as it is.

    global signature
    try:
        built = _SHIPPED[0] if _SHIPPED else loader.load(NAME, FILES, extra_cflags=FLAGS)
    except (BuildError, ToolchainError) as error:
        warnings.warn(f"calls cost the host more, because their C++ cannot be built: {error}", stacklevel=2)
        return None
    signature = built.signature
    return built


@functools.cache
def start() -> Future[Any]:
    """Starts the build in the background. It takes as long as ten kernels, but only two cores."""
    return ThreadPoolExecutor(1).submit(_load)


def adopt(library: Path) -> None:
    """Takes the C++ as it was built elsewhere, unless this process has its own."""
    if not start.cache_info().currsize:
        spec: Any = importlib.util.spec_from_file_location(NAME, library)
        spec.loader.exec_module(shipped := importlib.util.module_from_spec(spec))
        _SHIPPED.append(shipped)
        start()


def module() -> Any:
    """Returns None if the C++ cannot be built, as where Python's headers are missing."""
    return start().result()
