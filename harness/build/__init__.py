"""Offers `load_inline` with a reliable toolchain, a cache keyed by content, and emulation where there is no GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from harness.build.errors import BuildError, NoCompiler, NotEmulated, ToolchainError

if TYPE_CHECKING:
    from harness.build.loader import load_inline

__all__ = ["BuildError", "NoCompiler", "NotEmulated", "ToolchainError", "load_inline"]


def __getattr__(name: str) -> Any:
    """Imports the loader on first use, because it imports torch and the cache and the toolchain do not."""
    if name != "load_inline":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("harness.build.loader").load_inline
