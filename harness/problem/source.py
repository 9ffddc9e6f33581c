"""Runs a Python source file as a module, and hashes one together with the files that it uses."""

import ast
import functools
import hashlib
import os
import re
import sys
import tomllib
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.build.cache import digest
from harness.build.tokens import token_digest
from harness.problem import helpers, lexer
from harness.problem.locate import ROOT
from harness.process.scratch import PREFIX

LIBRARY = ROOT / "solutions"
MAX_SOURCE_BYTES = 2 << 20
_NATIVE_FILE = re.compile(r"[\w./ -]{1,200}\.(cu|cuh|h|cpp|hpp|toml)")


def run_module(path: Path, name: str, given: Mapping[str, Any] | None = None) -> types.ModuleType:
    """Runs `path` with the `given` names, and no bytecode cache. Its helpers come first for it, and last for others."""
    module = types.ModuleType(name)
    vars(module).update({key: value for key, value in (given or {}).items() if not key.startswith("__")})
    module.__file__ = str(path)
    sys.modules[name] = module
    if shadowed := helpers.shadowed(path, used_files(path, library=None)):
        helpers.prefer(shadowed, path.parent)
    # A problem's own reference.py must come before that of another problem.
    others = [index for index, folder in enumerate(sys.path) if os.path.exists(os.path.join(folder, "reference.py"))]
    sys.path.insert(
        others[0] if others and path.with_name("reference.py").exists() else len(sys.path), str(path.parent)
    )
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), module.__dict__)
    return module


def write_source(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", errors="backslashreplace")


def _named_files(path: Path, text: bytes) -> Iterator[tuple[str, ...]]:
    """Yields, for each file that `path` names, the names that the file may have, in order."""
    source = text.decode(errors="replace")
    if path.suffix in (".cu", ".cuh", ".h", ".cpp", ".hpp"):
        yield from ((name,) for name in re.findall(r'#\s*include\s*"([^"\n]{1,200})"', source))
        return
    for module, name in lexer.imports(source):
        if module != "":
            modules = [f"{module}.{name}", module] if module else [name]
            yield tuple(each.replace(".", "/") + ending for each in modules for ending in (".py", "/__init__.py"))
    yield from ((value,) for value in lexer.strings(source) if _NATIVE_FILE.fullmatch(value))


def _names_in(path: Path, text: bytes) -> list[tuple[str, ...]]:
    return list(dict.fromkeys(_named_files(path, text)))


_names_in_library = functools.lru_cache(maxsize=512)(_names_in)  # Many solutions share those files.


def _may_use(entry: Path, file: Path, library: Path | None) -> bool:
    """What is named is read outside any sandbox, and is hashed, shipped to a cluster and shown in prompts.

    So code that came as text can name only what came with it, and no code can name settings outside its folder.
    """
    if file.is_relative_to(entry.parent) or (library and file.is_relative_to(library.resolve())):
        return True
    scratch = next((folder for folder in entry.parents if folder.name.startswith(PREFIX)), None)
    return file.suffix != ".toml" and (not scratch or file.is_relative_to(scratch))


def used_files(path: Path, library: Path | None = LIBRARY) -> dict[Path, bytes]:
    """Reads `path` and the Python and CUDA files that it names, directly or not, beside it or in the `library`."""
    entry = path.resolve()
    # The library's files name each other thousands of times. Unlike Path.is_file, this takes a name that is too long.
    is_file = functools.cache(os.path.isfile)
    texts: dict[Path, bytes] = {}
    pending = [entry]

    @functools.cache
    def usable(place: str) -> Path | None:
        return found if _may_use(entry, found := Path(place).resolve(), library) else None

    while pending:
        file = pending.pop()
        if file in texts:
            continue
        try:
            with file.open("rb") as stream:
                texts[file] = stream.read(MAX_SOURCE_BYTES + 1).replace(b"\r\n", b"\n")
        except PermissionError:
            if not texts:
                raise
            continue  # A file that is only named, and that this process may not read, is of no use to it.
        in_library = library and file.is_relative_to(library)
        folders = dict.fromkeys(map(str, (file.parent, path.parent)))
        for names in (_names_in_library if in_library else _names_in)(file, texts[file]):
            places = []
            for name in names:
                places += [os.path.join(folder, name) for folder in folders]
                if library and (name.startswith("solutions/") or in_library):
                    places.append(os.path.join(library, name.removeprefix("solutions/")))
            # The package itself provides a module that has no file, as an alias.
            if library and names[-1].startswith("solutions/") and names[-1].endswith(".py"):
                places.append(os.path.join(library, "__init__.py"))
            if (place := next(filter(is_file, places), None)) and (found := usable(place)):
                pending.append(found)
    return texts


def source_hash(path: Path, library: Path = LIBRARY) -> str:
    return hashlib.sha256(b"\0".join(sorted(used_files(path, library).values()))).hexdigest()[:16]


def _meaning(path: Path, text: bytes) -> str:
    if path.suffix not in (".py", ".toml"):
        return token_digest(text.decode(errors="replace"), file_names=True)
    try:
        if path.suffix == ".toml":
            return repr(tomllib.loads(text.decode()))
        tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return text.hex()
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(tree)


def hash_without_comments(paths: Iterable[Path], library: Path) -> str:
    """Hashes several files as `source_hash` does, but ignores comments, docstrings and formatting."""
    files = {file: text for path in paths for file, text in used_files(path, library).items()}
    return digest(sorted((file.name, _meaning(file, text)) for file, text in files.items()))[:16]
