"""Gives the public names of `harness` and `solutions`. Each package is imported when one of its names is first used."""

from typing import TYPE_CHECKING, Any

from kernelgauge.packages import resolve as _resolve

if TYPE_CHECKING:
    from harness import *  # noqa: F403
    from solutions import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [*_resolve("harness:__all__"), *_resolve("solutions:__all__")]
    for package in () if name.startswith("_") else ("harness", "solutions"):
        if name in _resolve(f"{package}:__all__"):
            return _resolve(f"{package}:{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __getattr__("__all__")
