"""Watches the compilers of TileLang, CuTe DSL and Helion, once a solution imports them.

They read their settings as they are imported, and a solution may set those first, so none is imported here.
"""

import importlib.machinery
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from harness.runner import compilations, triton_builds


@dataclass(frozen=True)
class _Compiler:
    kind: str  # A class.
    builds: tuple[str, ...]  # Its methods that a warm call does not reach.
    rejects: tuple[str, ...]  # Its methods in which an error is the source's.


_COMPILERS = {
    "tilelang.jit.kernel": _Compiler("JITKernel", ("__init__",), ("__init__",)),
    "tilelang.autotuner.tuner": _Compiler("AutoTuner", ("run",), ()),
    # A function of cute.jit is traced on every call, and compiled only if that trace is new.
    "cutlass.base_dsl.dsl": _Compiler("BaseDSL", ("compile_and_cache",), ("generate_original_ir", "compile_and_cache")),
    "helion.runtime.kernel": _Compiler(
        "BoundKernel", ("__init__", "compile_config", "autotune"), ("__init__", "compile_config")
    ),
}


def _wrap(module: ModuleType, on_gpu: bool) -> None:
    compiler = _COMPILERS[module.__name__]
    kind = getattr(module, compiler.kind)
    for name in compiler.rejects if on_gpu else ():  # These compilers ask the GPU what to build for.
        setattr(kind, name, compilations.noting_failures(getattr(kind, name)))
    for name in compiler.builds:
        setattr(kind, name, compilations.as_build(getattr(kind, name)))
    if module.__name__.startswith("helion"):  # It writes Triton.
        triton_builds.watch()


@dataclass
class _Finder:
    on_gpu: bool

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _COMPILERS else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def watched(module: ModuleType) -> None:
                execute(module)
                _wrap(module, self.on_gpu)

            spec.loader.exec_module = watched  # type: ignore[method-assign]
        return spec


def watch(on_gpu: bool) -> None:
    sys.meta_path.insert(0, _Finder(on_gpu))
