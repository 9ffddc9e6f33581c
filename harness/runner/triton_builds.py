"""Watches the compiler of Triton and Gluon, and finds the solution's line in its errors."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from harness.build.errors import MAX_COMPILER_LINES
from harness.build.journal import JOURNAL
from harness.build.sources import read_source
from harness.runner.compilations import as_build, noting_failures

binaries: set[Path] = set()  # Of the kernels that it has compiled, or has found in its cache.
renamed: dict[str, str] = {}  # The function behind each kernel that `repr` has given another name.


def _noted(compile_: Callable[..., Any]) -> Callable[..., Any]:
    def noted(*arguments: Any, **keywords: Any) -> Any:
        kernel = compile_(*arguments, **keywords)
        binaries.update(Path(path) for path in kernel.metadata_group.values() if path.endswith(".cubin"))
        if kernel.name != kernel.src.name:
            renamed[kernel.name] = kernel.src.name
        return kernel

    return noted


@functools.cache
def watch() -> None:
    """Call it before a solution is imported. Where Triton is missing, the solution meets that error itself."""
    with contextlib.suppress(ImportError):
        import triton
        from triton.runtime import build

        triton.compile = triton.compiler.compile = as_build(_noted(noting_failures(triton.compiler.compile)))
        build._build = as_build(build._build)  # It compiles the launchers, which are in C.


def _place(error: Any, files: Iterable[Path]) -> str | None:
    """Triton counts lines from a function's `def`. This finds that function in the solution's files."""
    function = [line.strip() for line in (getattr(error, "src", None) or "").splitlines()]
    if not (function and (number := getattr(getattr(error, "node", None), "lineno", None))):
        return None
    for file in files:
        lines = read_source(file).split("\n")
        bare = [line.strip() for line in lines]
        if starts := [at for at in range(len(bare)) if bare[at : at + number] == function[:number]]:
            at = starts[0] + number
            return f"{file.name}:{at}: error: {error.error_message or 'in this call'}\n{at:5} | {lines[at - 1]}"
    return None


def describe(chain: list[BaseException]) -> str:
    """Takes a failure and its causes, and names the solution's line in each."""
    files = [file for file in JOURNAL.own_files() if file.suffix == ".py"]
    parts = [_place(error, files) or f"{type(error).__name__}: {error}" for error in reversed(chain)]
    lines = "\n".join(parts).splitlines()
    return "\n".join(line[:400] for line in lines[:MAX_COMPILER_LINES])
