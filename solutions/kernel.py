"""Instantiates a .cu file for one configuration through `load_inline`, and calls its launcher."""

import contextlib
import ctypes
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import torch

from harness.build import dry_run, load_inline
from solutions.machine import Machine

ROOT = Path(__file__).parent
C_TYPES = {torch.float32: "float", torch.float64: "double", torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
INT32_LIMIT = 2**31 - 2**24  # Leaves room for the tiles that overhang a tensor.

# A number becomes a constant, a tuple a function of its index, and a mapping a struct of those.
Constants = Mapping[str, "int | tuple[int, ...] | Constants"]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def widest_vector(itemsize: int, *multiples: int) -> int:
    """The most elements in an access of up to 16 bytes that divide every one of `multiples`."""
    return next(n for n in (8, 4, 2, 1) if n * itemsize <= 16 and all(value % n == 0 for value in multiples))


def _declare(constants: Constants, storage: str = "") -> list[str]:
    lines = []
    for name, value in constants.items():
        if isinstance(value, tuple):
            # A chain of conditions needs no table in memory when the index is not a constant.
            chain = "".join(f"i == {i} ? {item} : " for i, item in enumerate(value) if item != value[-1])
            lines.append(f"__host__ __device__ static constexpr int {name}(int i) {{ return {chain}{value[-1]}; }}")
        elif isinstance(value, int):
            lines.append(f"{storage}constexpr int {name} = {int(value)};")
        else:
            lines += [f"struct {name} {{", *_declare(value, "static "), "};"]
    return lines


@dataclass(frozen=True)
class Layout:
    """Sizes and strides along n, c, d, h and w."""

    size: tuple[int, ...]
    stride: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    """One way to run a layer: `file` built with `constants`, and the fields of its launcher's second argument."""

    file: str
    dtype: torch.dtype
    constants: Constants
    settings: Mapping[str, int]
    scratch_bytes: int = 0
    layouts: tuple[Layout, Layout] | None = None  # Of the input and output, where the kernel sees them rearranged.

    def source(self) -> str:
        head = ['#include "primitives/numeric.cuh"', f"using T = {C_TYPES[self.dtype]};"]
        body = (ROOT / self.file).read_text(encoding="utf-8")
        return "\n".join([*head, "namespace {", *_declare(self.constants), "}", f'#line 1 "{self.file}"', body])


@functools.cache
def _launcher(stem: str, source: str, machine: Machine) -> Callable[..., bytes | None]:
    flags = ["-O3", "-diag-suppress=177"]  # Not every constant is used.
    if dry_run.current:
        return dry_run.current.launcher(source, flags, ROOT)
    path = load_inline(
        f"{stem}_{hashlib.sha256(source.encode()).hexdigest()[:8]}",
        cpp_sources="",
        cuda_sources=source,
        extra_cuda_cflags=flags,
        extra_include_paths=[str(ROOT)],
        no_implicit_headers=True,
        is_python_module=False,
        emulate=machine.emulated,
    )
    # PyDLL keeps the interpreter's lock: a launch is brief, and the emulator serves one thread at a time.
    launcher = ctypes.PyDLL(path).launch
    launcher.restype = ctypes.c_char_p
    return launcher


_planned: ContextVar["list[Kernel] | None"] = ContextVar("planned", default=None)


@contextlib.contextmanager
def planning() -> Iterator[list["Kernel"]]:
    """Inside it, kernels are listed in place of being built and launched, so outputs hold no values."""
    kernels: list[Kernel] = []
    token = _planned.set(kernels)
    try:
        yield kernels
    finally:
        _planned.reset(token)


class Kernel:
    """A plan, built and bound to the shapes of its input and output."""

    def __init__(self, plan: Plan, source: Layout, target: Layout, machine: Machine) -> None:
        self.plan = plan
        self._machine = machine
        self._launch: Callable[..., bytes | None] | None = None
        source, target = plan.layouts or (source, target)
        call = [*source.size, *source.stride, *target.size, *target.stride, machine.multiprocessors]
        self._structs = [(ctypes.c_int64 * len(fields))(*fields) for fields in (call, plan.settings.values())]
        if _planned.get() is None:
            self.build()

    @property
    def is_built(self) -> bool:
        return self._launch is not None

    def build(self) -> Callable[..., bytes | None]:
        self._launch = _launcher(Path(self.plan.file).stem, self.plan.source(), self._machine)
        return self._launch

    def __call__(self, source: torch.Tensor, *others: torch.Tensor | None) -> None:
        """Launches on the current stream. The tensors' device must be the current one."""
        if (planned := _planned.get()) is not None:
            planned.append(self)
            return
        size, index = self.plan.scratch_bytes, source.get_device()
        scratch = source.new_empty(size, dtype=torch.uint8) if size else None
        pointers = [None if t is None else ctypes.c_void_p(t.data_ptr()) for t in (source, *others, scratch)]
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(index)) if index >= 0 else None
        if error := (self._launch or self.build())(*self._structs, *pointers, stream):
            raise RuntimeError(f"{self.plan.file} failed to launch: {error.decode()}")
