"""`load_inline` with a reliable toolchain, a cache keyed by content, and CPU emulation where there is no GPU."""

from harness.build.errors import BuildError, NotEmulated, ToolchainError
from harness.build.loader import load_inline

__all__ = ["BuildError", "NotEmulated", "ToolchainError", "load_inline"]
