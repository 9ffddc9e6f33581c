"""Reads a solution's source for code that is meant for a GPU, whether or not it would ever be built."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.build.translate import code_only, kernel_names
from harness.problem import lexer
from harness.problem.languages import LANGUAGES, Language
from harness.problem.ownership import is_borrowed, is_bundled
from harness.problem.source import LIBRARY, used_files

GPU_PACKAGES = ("cupy", "numba.cuda", "pycuda", "cuda", *(each.module for each in LANGUAGES.values() if each.module))
# A search for the end of a kernel's head or of a launch stops at the next one, so that no text is scanned twice.
_HEAD, _LAUNCH = lexer.repeated(r"(?!\b__global__\b)[^;(]"), lexer.repeated(r"(?!<<<|>>>).")
_CUDA = re.compile(rf"\b__global__\b{_HEAD}\(|<<<{_LAUNCH}>>>|#\s*include\s*<cu(blas|dnn|da_runtime)|\.cu\Z")
_PROJECT = re.compile(rf"(kernelgauge|{LIBRARY.name}|problems\.\w+\.solution\w*)\.")
_JIT = re.compile(r"(triton\.)?jit\b")
_BUILDS = re.compile(rb"load_inline|cpp_extension|ctypes")


@dataclass(frozen=True)
class GpuCode:
    found: bool
    kernels: frozenset[str]  # Those of CUDA and Triton in its own files. The library's are each for some layers only.
    borrows_all: bool = False  # Whether it imports the project's kernels, and shows no sign of any of its own.
    interpreted: bool = False  # Whether it imports Triton.


def _strings(tree: ast.AST) -> Iterator[str]:
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield node.value


def _imports(tree: ast.AST) -> list[str]:
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    return [f"{getattr(node, 'module', '')}.{alias.name}.".lstrip(".") for node in nodes for alias in node.names]


def _launched(tree: ast.AST) -> set[str]:
    """Names the functions of `jit` that are launched with a grid, and so are kernels."""
    nodes = list(ast.walk(tree))
    grids = [node.func.value for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript)]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    jitted = {each.name for each in functions if any(_JIT.match(ast.unparse(mark)) for mark in each.decorator_list)}
    return jitted & {each.id for each in grids if isinstance(each, ast.Name)}


def languages_of(path: Path) -> list[Language]:
    """Lists the languages that a solution's own files import."""
    texts = [
        data for file, data in used_files(path, library=None).items() if file.suffix == ".py" or file == path.resolve()
    ]
    found = [pair for data in texts for pair in lexer.imports(data.decode(errors="replace"))]
    imports = [f"{module}.{name}" if module is not None else name for module, name in found]
    return [language for language in LANGUAGES.values() if language.is_among(imports)]


def gpu_code(path: Path) -> GpuCode:
    found, kernels, borrows, may_own = False, set(), False, is_bundled(path)
    for file, data in used_files(path).items():
        if file.is_relative_to(LIBRARY):
            found |= file.suffix == ".cu"
            continue
        texts, imports = [data.decode(errors="replace")], []
        if file.suffix == ".py" or file == path.resolve():
            try:
                tree = ast.parse(data)
                kernels |= _launched(tree)
            except (SyntaxError, ValueError, RecursionError, MemoryError):
                continue
            texts, imports = list(_strings(tree)), _imports(tree)
        texts = [text for text in texts if _CUDA.search(text) and _CUDA.search(code_only(text))]
        here = bool(texts) or any(name.startswith(f"{package}.") for name in imports for package in GPU_PACKAGES)
        found, borrows = found or here, borrows or any(map(_PROJECT.match, imports))
        may_own |= (here or bool(_BUILDS.search(data))) and not is_borrowed(file, path)
        kernels |= {name for text in texts for name in kernel_names(text)}
    return GpuCode(found, frozenset(kernels), borrows and not may_own, LANGUAGES["triton"] in languages_of(path))
