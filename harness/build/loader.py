"""Replaces `load_inline` and `load` of `torch.utils.cpp_extension`, with the same arguments."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from harness.build import emulation, toolchain
from harness.build.cache import FAILED_BUILDS, cache_root, digest, scratch_beside
from harness.build.errors import BuildError, NotEmulated, ToolchainError, compiler_lines
from harness.build.journal import JOURNAL, Extension
from harness.build.sources import Sources, inline_units, read_source, write_files

_torch_load, _torch_load_inline = cpp_extension.load, cpp_extension.load_inline
_extensions: dict[str, Any] = {}
_module_names: dict[str, str] = {}


def load_inline(
    name: str,
    cpp_sources: str | list[str] | None,
    cuda_sources: str | list[str] | None = None,
    sycl_sources: None = None,
    functions: str | list[str] | dict[str, str] | None = None,
    *,
    with_pytorch_error_handling: bool = True,
    no_implicit_headers: bool = False,
    emulate: bool | None = None,
    **options: Any,
) -> Any:
    """Builds and loads an extension as torch's function of this name does, through the cache.

    CUDA is built for the current GPU. With `emulate`, which is the default where there is no GPU, it is built for
    the CPU instead. `build_directory` and `verbose` are accepted and have no effect.
    """
    units = inline_units(
        cpp_sources,
        cuda_sources,
        functions,
        implicit_headers=not no_implicit_headers,
        wrap_errors=with_pytorch_error_handling,
    )
    return _load(_sources(name, units, [], options), emulate)


def load(name: str, sources: str | list[str], **options: Any) -> Any:
    """Builds and loads an extension as `load_inline` does, from sources that are files."""
    paths = [Path(path) for path in ([sources] if isinstance(sources, str | Path) else sources)]
    units = {f"{index}_{path.name}": read_source(path) for index, path in enumerate(paths)}
    return _load(_sources(name, units, [path.parent for path in paths], options), None)


def install() -> None:
    """Puts these functions behind torch's, so that a solution needs no change."""
    cpp_extension.load_inline = load_inline  # type: ignore[assignment]
    cpp_extension.load = load  # type: ignore[assignment]


def _sources(name: str, units: dict[str, str], folders: list[Path], options: dict[str, Any]) -> Sources:
    def listed(key: str) -> list[str]:
        return [str(item) for item in options.get(key) or []]

    return Sources(
        name=name,
        units=units,
        with_cuda=bool(options.get("with_cuda")) or any(file.endswith(".cu") for file in units),
        is_python_module=options.get("is_python_module", True),
        cflags=listed("extra_cflags"),
        cuda_cflags=listed("extra_cuda_cflags"),
        ldflags=listed("extra_ldflags"),
        include_paths=folders + [Path(path) for path in listed("extra_include_paths")],
    )


def _load(sources: Sources, emulate: bool | None) -> Any:
    emulated = sources.with_cuda and (not torch.cuda.is_available() if emulate is None else emulate)
    try:
        if emulated:
            JOURNAL.notify("emulating")
        key = _cache_key(sources, emulated)
        if sources.is_python_module and _module_names.setdefault(sources.name, key) != key:
            sources.name += f"_{key}"  # One process cannot import two modules of one name.
            key = _cache_key(sources, emulated)
        if key not in _extensions:
            path = cache_root() / "builds" / key / f"{sources.name}.so"
            if not path.exists():
                with _failing_once(key):
                    _build(sources, path, emulated)
            _extensions[key] = _import(sources, path)
            JOURNAL.loaded.append(Extension(path, emulated, emulated and emulation.uses_volatile(sources)))
        return _extensions[key]
    except (BuildError, NotEmulated, ToolchainError) as error:
        JOURNAL.failures.append(error)
        raise


@contextlib.contextmanager
def _failing_once(key: str) -> Iterator[None]:
    """The cache keeps no failure, which may be the machine's. A caller may name a folder that keeps them a while."""
    folder = os.environ.get(FAILED_BUILDS)
    notes = {kind: Path(folder, f"{key}.{kind.__name__}") for kind in (BuildError, NotEmulated)} if folder else {}
    for kind, note in notes.items():
        if note.exists():
            raise kind(note.read_text(encoding="utf-8"))
    try:
        yield
    except tuple(notes) as error:
        notes[type(error)].write_text(str(error), encoding="utf-8", errors="replace")
        raise


def _cache_key(sources: Sources, emulated: bool) -> str:
    target: object = None
    if emulated:
        target = emulation.fingerprint()
    elif sources.with_cuda:
        target = [toolchain.find_toolkit(torch.version.cuda), torch.cuda.get_device_capability(), os.getenv("CC")]
    versions = [torch.__version__, sys.version_info[:2], toolchain.host_compiler_version()]
    return digest(sources.content(), target, versions)


def _build(sources: Sources, path: Path, emulated: bool) -> None:
    toolchain.put_ninja_on_path()
    JOURNAL.notify("building")
    try:
        with scratch_beside(path) as scratch:
            if path.exists():
                return
            # torch would skip or rename a second build of one name.
            cpp_extension.JIT_EXTENSION_VERSIONER.entries.pop(sources.name, None)
            try:
                (_compile_emulated if emulated else _compile_native)(sources, scratch)
            except (RuntimeError, OSError) as error:
                if isinstance(error, ToolchainError):
                    raise
                lines = compiler_lines(str(error.__cause__ or error) if isinstance(error, OSError) else str(error))
                raise (emulation.explain_failure(sources, scratch, lines) if emulated else BuildError(lines)) from None
            (scratch / path.name).replace(path)
    finally:
        JOURNAL.notify("built")


def _compile_native(sources: Sources, scratch: Path) -> None:
    cuda_cflags, ldflags = list(sources.cuda_cflags), list(sources.ldflags)
    if sources.with_cuda:
        toolkit = toolchain.find_toolkit(torch.version.cuda)
        cpp_extension.CUDA_HOME = str(toolkit.home)
        if not any("arch" in flag for flag in cuda_cflags):
            cuda_cflags.append(toolchain.gencode(torch.cuda.get_device_capability()))
        if runtime := toolkit.runtime_library():
            (scratch / "libcudart.so").symlink_to(runtime)
            ldflags.append("-L.")
    common: dict[str, Any] = {
        "extra_cflags": sources.cflags,
        "extra_cuda_cflags": cuda_cflags,
        "extra_ldflags": ldflags,
        "extra_include_paths": [str(path) for path in sources.include_paths],
        "build_directory": str(scratch),
        "with_cuda": sources.with_cuda,
        "is_python_module": False,
    }
    if "main.cpp" in sources.units:
        cpp, cuda = sources.units["main.cpp"], sources.units.get("cuda.cu")
        _torch_load_inline(sources.name, cpp, cuda, no_implicit_headers=True, **common)
    else:
        _torch_load(sources.name, write_files(scratch, sources.units), **common)


def _compile_emulated(sources: Sources, scratch: Path) -> None:
    files, cflags, include_paths = emulation.prepare(sources, scratch)
    _torch_load(
        sources.name,
        files,
        extra_cflags=cflags,
        extra_include_paths=include_paths,
        build_directory=str(scratch),
        with_cuda=False,
        is_python_module=False,
    )


def _import(sources: Sources, path: Path) -> Any:
    try:
        if not sources.is_python_module:
            torch.ops.load_library(str(path))
            return str(path)
        spec = importlib.util.spec_from_file_location(sources.name, path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except (ImportError, OSError) as error:
        raise BuildError(f"the extension was built but does not load: {error.__cause__ or error}") from None
