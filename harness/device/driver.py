"""Makes the few calls of the CUDA driver that must not depend on PyTorch, which a solution can change."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

ILLEGAL_ACCESS = (700, 714, 716, 717, 718)  # An address that is illegal, off the stack, misaligned or of a wrong space.
OUT_OF_MEMORY = 2


class DriverError(RuntimeError):
    def __init__(self, call: str, code: int, text: str) -> None:
        super().__init__(f"{call} failed: {text} (CUDA error {code})")
        self.code = code


class IpcHandle(ctypes.Structure):
    _fields_ = (("raw", ctypes.c_ubyte * 64),)


@functools.cache
def library() -> ctypes.PyDLL:
    # PyDLL keeps the interpreter's lock, so no thread of a solution runs between two of these calls.
    return ctypes.PyDLL("libcuda.so.1")


def function(name: str) -> Callable[..., None]:
    """Returns a driver function that raises on an error. Integers are passed as 64 bits."""
    call, describe, wide = library()[name], library()["cuGetErrorString"], ctypes.c_uint64

    def checked(*arguments: Any) -> None:
        if code := call(*[wide(value) if type(value) is int else value for value in arguments]):
            if code == OUT_OF_MEMORY:
                raise MemoryError(f"{name} ran out of GPU memory")
            text = ctypes.c_char_p()
            describe(code, ctypes.byref(text))
            raise DriverError(name, code, (text.value or b"unknown error").decode())

    return checked


def create(name: str, *arguments: Any) -> int:
    """Calls a function whose first argument receives a handle or an address."""
    result = ctypes.c_uint64()
    function(name)(ctypes.byref(result), *arguments)
    return result.value


def has(name: str) -> bool:
    return hasattr(library(), name)
