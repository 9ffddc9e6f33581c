"""Reads a solution's source for code that is meant for a GPU, whether or not it would ever be built."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.build.translate import code_only, kernel_names
from harness.problem.source import LIBRARY, used_files

GPU_PACKAGES = ("triton", "cupy", "numba.cuda", "pycuda", "cuda", "cutlass", "tilelang")
_CUDA = re.compile(r"\b__global__\b[^;]*\(|<<<.*>>>|#\s*include\s*<cu(blas|dnn|da_runtime)|\.cu\Z")


@dataclass(frozen=True)
class GpuCode:
    found: bool
    kernels: frozenset[str]  # The CUDA kernels in its own files. Those of the library are each for some layers only.


def _strings(tree: ast.AST) -> Iterator[str]:
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield node.value


def _imports_gpu_package(tree: ast.AST) -> bool:
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = (f"{getattr(node, 'module', '')}.{alias.name}.".lstrip(".") for node in nodes for alias in node.names)
    return any(name.startswith(f"{package}.") for name in names for package in GPU_PACKAGES)


def gpu_code(path: Path) -> GpuCode:
    found, kernels = False, set()
    for file, data in used_files(path).items():
        if file.is_relative_to(LIBRARY):
            found |= file.suffix == ".cu"
            continue
        texts = [data.decode(errors="replace")]
        if file.suffix == ".py" or file == path.resolve():
            try:
                tree = ast.parse(data)
            except (SyntaxError, ValueError, RecursionError, MemoryError):
                continue
            found, texts = found or _imports_gpu_package(tree), list(_strings(tree))
        for text in texts:
            if _CUDA.search(text) and _CUDA.search(code_only(text)):
                found = True
                kernels |= kernel_names(text)
    return GpuCode(found, frozenset(kernels))
