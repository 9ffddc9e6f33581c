"""Describes what an extension is built from."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from harness.build.errors import BuildError

INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)
BINDINGS = "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {  // Generated."
_FOLDER_FLAG = re.compile(
    r"(?:-I|-iquote|--include-path|--include-directory|(?P<system>-isystem|-idirafter|--system-include))=?(?P<folder>.*)"
)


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


def split_folders(flags: Iterable[str]) -> tuple[list[str], list[Path]]:
    """Returns a compiler's flags without those that name folders of headers, and those folders in order of search."""
    try:
        words = iter(shlex.split(" ".join(flags)))  # torch joins them too, and gives them to a shell.
    except ValueError as error:
        raise BuildError(f"the compiler's flags cannot be read: {error}") from None
    others, first, last = list[str](), list[Path](), list[Path]()
    for word in words:
        if found := _FOLDER_FLAG.fullmatch(word):
            (last if found["system"] else first).append(Path(found["folder"] or next(words, "")))
        else:
            # What such a flag passes on to another tool is left alone.
            passed = [next(words, "")] if re.fullmatch(r"-X\w+|--\w+-options", word) else []
            others += map(shlex.quote, [word, *passed])
    return others, first + last


@dataclass
class Sources:
    """Holds the translation units by file name, and everything else that shapes the binary.

    Folders that the flags name are moved to `include_paths`. A compiler does not report what it reads from a system
    folder, and the cache must know.
    """

    name: str
    units: dict[str, str]
    with_cuda: bool = False
    is_python_module: bool = False
    cflags: list[str] = field(default_factory=list)
    cuda_cflags: list[str] = field(default_factory=list)
    ldflags: list[str] = field(default_factory=list)
    include_paths: list[Path] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.cflags, host = split_folders(self.cflags)
        self.cuda_cflags, device = split_folders(self.cuda_cflags)
        self.include_paths = list(dict.fromkeys(path.resolve() for path in self.include_paths + host + device))

    def content(self) -> list[object]:
        """Returns what the cache key holds. Folders are left out, so that two checkouts share their builds."""
        flags = [self.cflags, self.cuda_cflags, self.ldflags]
        return [self.name, self.units, self.with_cuda, self.is_python_module, flags]

    def preprocessor_flags(self) -> list[str]:
        """Returns the words of both compilers' flags that define macros or include a file."""
        words, kept = iter(shlex.split(" ".join(self.cflags + self.cuda_cflags))), []
        for word in words:
            if word in ("-D", "-U", "-include"):
                kept += [word, next(words, "")]
            elif word.startswith(("-D", "-U")):
                kept.append(word)
        return kept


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
        units["main.cpp"] += f"{BINDINGS}\n"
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
