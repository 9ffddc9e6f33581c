"""Builds a plan through `load_inline`, and launches it. Every launch of the library passes through `Kernel`."""

import contextlib
import ctypes
import functools
import hashlib
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from harness.build import NoCompiler, dry_run, toolchain
from harness.build.cache import digest, file_digest
from harness.build.journal import JOURNAL
from solutions.geometry import Machine
from solutions.runtime import torch_private
from solutions.runtime.plan import ROOT, Plan
from solutions.runtime.structs import Operands, fields_of

FLAGS = ["-O3", "-diag-suppress=177"]  # Not every constant is used.
OPERANDS = len(Operands._fields) + 1  # The launcher's third struct starts with their addresses, the scratch's last.

Observer = Callable[..., None]  # It takes the kernel, and then the arguments of its `launch`.
_BUILT: set[int] = set()  # A hash of each source that is loaded. Starting a thread takes longer than finding that.
SHIPPED: dict[tuple[str, Machine], Any] = {}  # The launchers that exported models have brought, by `digest_of`.
_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextlib.contextmanager
def observed(observer: Observer | None) -> Iterator[None]:
    """Inside it, each launch goes to `observer` and no kernel is built or run, so outputs hold no values."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def is_observed() -> bool:
    return _observer.get() is not None


def kernels_of(call: Callable[[], object]) -> list["Kernel"]:
    """Lists the kernels that `call` would launch."""
    kernels: list[Kernel] = []
    with observed(lambda kernel, *operands: kernels.append(kernel)):
        call()
    return kernels


@functools.cache
def _headers() -> str:
    return digest(*map(file_digest, sorted(ROOT.rglob("*.cuh"))))


@functools.lru_cache(maxsize=4096)
def digest_of(source: str) -> str:
    """Names a kernel by all the text that it is built from."""
    return digest(source, _headers(), FLAGS)


def library_of(stem: str, source: str, machine: Machine) -> str:
    """Returns the path of a kernel's library, from the cache or else from a build."""
    from harness.build import load_inline  # torch's builder is slow to import, and asks for a GPU as it is.

    return load_inline(
        f"{stem}_{hashlib.sha256(source.encode()).hexdigest()[:8]}",
        cpp_sources="",
        cuda_sources=source,
        extra_cflags=["-O1"] * machine.emulated,  # On inputs that a CPU can take, a build costs more than a run.
        # The plan is for this very GPU, whatever TORCH_CUDA_ARCH_LIST says.
        extra_cuda_cflags=[*FLAGS, toolchain.gencode(machine.capability)],
        extra_include_paths=[str(ROOT)],
        no_implicit_headers=True,
        is_python_module=False,
        emulate=machine.emulated,
    )


def launcher_in(library: str | Path) -> Any:
    # PyDLL keeps the interpreter's lock: a launch is brief, and the emulator serves one thread at a time.
    launcher = ctypes.PyDLL(str(library)).launch
    launcher.restype = ctypes.c_char_p
    return launcher


@functools.cache
def _built(stem: str, source: str, machine: Machine) -> Any:
    """Returns the launcher, or else what says that there is no compiler, which need not be sought on each call."""
    if dry_run.current:
        return dry_run.current.launcher(source, FLAGS, ROOT)
    try:
        return launcher_in(library_of(stem, source, machine))
    except NoCompiler as error:
        return str(error)


def _launcher(stem: str, source: str, machine: Machine) -> Any:
    found = (SHIPPED and SHIPPED.get((digest_of(source), machine))) or _built(stem, source, machine)
    if isinstance(found, str):
        raise NoCompiler(found)
    return found


class Kernel:
    """A plan that is ready to launch. It is built on first use.

    `further` holds the words of the struct of epilogue/tile.cuh, with None in the place of each tensor's address.
    """

    def __init__(self, plan: Plan, further: Sequence[int | None] = ()) -> None:
        self.plan = plan
        self.words = [0] * OPERANDS + [word or 0 for word in further]
        self.places = [*range(OPERANDS), *(i for i, word in enumerate(further, OPERANDS) if word is None)]
        self._words = struct.Struct(f"{len(self.words)}q")
        self.launcher: Any = None
        self.structs = [[value for _, value in fields_of(each)] if each else [] for each in (plan.call, plan.settings)]
        self._call, self._settings = (struct.pack(f"{len(each)}q", *each) for each in self.structs)

    def build(self) -> Any:
        if not self.launcher:
            self.launcher = _launcher(Path(self.plan.file).stem, self.plan.source(), self.plan.machine)
            _BUILT.add(hash(self.plan.source()))
        return self.launcher

    def scratch(self, like: torch.Tensor) -> torch.Tensor | None:
        return like.new_empty(size, dtype=torch.uint8) if (size := self.plan.scratch_bytes) else None

    def launch(self, operands: Operands, *further: torch.Tensor) -> None:
        """Launches on the current stream of the tensors' device."""
        if (observer := _observer.get()) is not None:
            return observer(self, operands, *further)
        stream = None
        if (index := operands.source.get_device()) >= 0:
            if index != torch_private.current_device():
                with torch.cuda.device(index):
                    return self.launch(operands, *further)
            stream = ctypes.c_void_p(torch_private.current_stream(index))
        scratch = self.scratch(operands.source) if self.plan.scratch_bytes else None
        words = [0 if t is None else t.data_ptr() for t in (*operands, scratch)] + self.words[OPERANDS:]
        for place, tensor in zip(self.places[OPERANDS:], further, strict=True) if further else ():
            words[place] = tensor.data_ptr()
        if error := (self.launcher or self.build())(self._call, self._settings, self._words.pack(*words), stream):
            raise RuntimeError(f"{self.plan.name} failed to launch: {error.decode()}")


def hides_progress(wanted: object) -> bool:
    """The harness keeps what a solution prints in its record."""
    return not wanted or JOURNAL.supervised


class Builder:
    """Builds on every core. Each build starts as soon as its kernel is added, and `close` drops those that have not."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        self._pending: list[Kernel] = []
        self._jobs: dict[str, Future[Any]] = {}

    def add(self, kernels: Iterable[Kernel]) -> None:
        for kernel in (each for each in kernels if not each.launcher):
            self._pending.append(kernel)
            # Layers often share a source, and a second builder would only wait for the first.
            if (source := kernel.plan.source()) not in self._jobs and hash(source) not in _BUILT:
                self._jobs[source] = self._pool.submit(kernel.build)

    def wait(self, progress: bool) -> None:
        jobs = self._jobs.values()
        for job in tqdm(as_completed(jobs), "building kernels", len(jobs), disable=hides_progress(progress and jobs)):
            job.result()
        for kernel in self._pending:
            kernel.build()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def build_all(kernels: Iterable[Kernel], progress: bool) -> None:
    with contextlib.closing(Builder()) as builder:
        builder.add(kernels)
        builder.wait(progress)
