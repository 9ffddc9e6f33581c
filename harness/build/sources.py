"""Describes what an extension is built from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


def read_source(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="surrogateescape")


def local_headers(texts: Iterable[str], folders: Iterable[Path]) -> dict[Path, str]:
    """Returns the text of every header in `folders` that `texts` include, directly or not."""
    roots = list(folders)
    found: dict[Path, str] = {}
    pending = [(text, roots) for text in texts]
    while pending:
        text, search = pending.pop()
        for name in INCLUDE.findall(text):
            candidates = [Path(name)] if name.startswith("/") else [folder / name for folder in search]
            path = next((candidate.resolve() for candidate in candidates if candidate.is_file()), None)
            if path and path not in found:
                found[path] = read_source(path)
                pending.append((found[path], [path.parent, *roots]))
    return found


@dataclass
class Sources:
    """Holds the translation units by file name, and everything else that shapes the binary."""

    name: str
    units: dict[str, str]
    with_cuda: bool
    is_python_module: bool
    cflags: list[str]
    cuda_cflags: list[str]
    ldflags: list[str]
    include_paths: list[Path]
    headers: dict[Path, str] = field(init=False)

    def __post_init__(self) -> None:
        flagged = [Path(flag[2:].strip()) for flag in self.cflags + self.cuda_cflags if flag.startswith("-I")]
        self.include_paths = [path.resolve() for path in self.include_paths + flagged]
        self.headers = local_headers(self.units.values(), self.include_paths)

    def content(self) -> list[object]:
        """Returns what the cache key holds. Folders are left out, so that two checkouts share their builds."""
        headers = sorted((path.name, text) for path, text in self.headers.items())
        flags = [self.cflags, self.cuda_cflags, self.ldflags]
        return [self.name, self.units, self.with_cuda, self.is_python_module, flags, headers]


def inline_units(
    cpp: str | list[str] | None,
    cuda: str | list[str] | None,
    functions: str | list[str] | dict[str, str] | None,
    *,
    implicit_headers: bool,
    wrap_errors: bool,
) -> dict[str, str]:
    """Returns the translation units that the arguments of `load_inline` stand for."""

    def unit(file: str, headers: list[str], source: str | list[str] | None) -> str:
        includes = [f"#include <{header}>" for header in headers if implicit_headers]
        return "\n".join([*includes, f'#line 1 "{file}"', *([source] if isinstance(source, str) else source or []), ""])

    units = {"main.cpp": unit("main.cpp", ["torch/extension.h"], cpp)}
    if functions is not None:
        names = [functions] if isinstance(functions, str) else functions
        units["main.cpp"] += "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {\n"
        for name in names:
            target = f"torch::wrap_pybind_function({name})" if wrap_errors else name
            doc = names[name] if isinstance(names, dict) else name
            units["main.cpp"] += f'  m.def("{name}", {target}, "{doc}");\n'
        units["main.cpp"] += "}\n"
    if cuda:
        units["cuda.cu"] = unit("cuda.cu", ["torch/types.h", "cuda.h", "cuda_runtime.h"], cuda)
    return units


def write_files(folder: Path, files: dict[str, str]) -> list[str]:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8", errors="surrogateescape")
    return [str(folder / name) for name in files]
