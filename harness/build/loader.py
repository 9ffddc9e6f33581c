"""Replaces `load_inline` and `load` of `torch.utils.cpp_extension`, with the same arguments."""

import contextlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from harness.build import blame, compilers, dependencies, diagnostics, emulation, hints, libraries, pruning, toolchain
from harness.build.cache import FAILED_BUILDS, digest, scratch_beside
from harness.build.errors import BuildError, NoCompiler, NotEmulated, ToolchainError
from harness.build.journal import JOURNAL, Extension
from harness.build.sources import Sources, inline_units, read_source

_TORCH_LOAD_INLINE = cpp_extension.load_inline  # `install` replaces it.
_extensions: dict[Path, Any] = {}
_modules: dict[str, Path] = {}


def _by_name(function: Callable[..., Any], positional: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Names the positional arguments as torch's own function does."""
    return dict(**inspect.signature(function).bind_partial(*positional).arguments, **keywords)


def load_inline(
    name: str,
    cpp_sources: str | list[str] | None,
    cuda_sources: str | list[str] | None = None,
    sycl_sources: None = None,
    functions: str | list[str] | dict[str, str] | None = None,
    *further: Any,
    with_pytorch_error_handling: bool = True,
    no_implicit_headers: bool = False,
    emulate: bool | None = None,
    **options: Any,
) -> Any:
    """Builds and loads an extension as torch's function of this name does, through the cache.

    CUDA is built for the current GPU. With `emulate`, which is the default where there is no GPU, it is built for
    the CPU instead. `build_directory`, `verbose`, `keep_intermediates` and `use_pch` are accepted and have no effect.
    """
    named = {"with_pytorch_error_handling": with_pytorch_error_handling, "no_implicit_headers": no_implicit_headers}
    options = named | _by_name(
        _TORCH_LOAD_INLINE, (name, cpp_sources, cuda_sources, sycl_sources, functions, *further), options
    )
    if sycl_sources or options.get("with_sycl"):
        return _TORCH_LOAD_INLINE(**options)
    units = inline_units(
        cpp_sources,
        cuda_sources,
        functions,
        implicit_headers=not options["no_implicit_headers"],
        wrap_errors=options["with_pytorch_error_handling"],
    )
    return _load(_sources(name, units, [], options), emulate)


def load(name: str, sources: str | list[str], *further: Any, **options: Any) -> Any:
    """Builds and loads an extension as `load_inline` does, from sources that are files."""
    options = _by_name(compilers.TORCH_LOAD, (name, sources, *further), options)
    if options.get("is_standalone") or options.get("with_sycl"):  # The cache holds only libraries of C++ and CUDA.
        return compilers.TORCH_LOAD(**options)
    paths = [Path(path) for path in ([sources] if isinstance(sources, str | Path) else sources)]
    JOURNAL.note_inputs(paths)
    units = {f"{index}_{path.name}": read_source(path) for index, path in enumerate(paths)}
    return _load(_sources(name, units, [path.parent for path in paths], options), None)


def install() -> None:
    """Puts these functions behind torch's, so that a solution needs no change."""
    JOURNAL.supervised = True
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
        while sources.is_python_module and (taken := _modules.get(sources.name)):
            if (found := _cached(sources, emulated)) and found.path == taken:
                break
            sources.name += "_"  # One process cannot import two modules of one name.
        path, inputs = built(sources, emulated)
        if path not in _extensions:
            _extensions[path] = _import(sources, path)
            _modules.update({sources.name: path} if sources.is_python_module else {})
            JOURNAL.loaded.append(Extension(path, emulated, emulated and emulation.uses_volatile(sources, inputs)))
        return _extensions[path]
    except (BuildError, NotEmulated, ToolchainError) as error:
        if not isinstance(error, ToolchainError):
            message = diagnostics.located(str(error), sources.units, JOURNAL.own_files())
            error.args = (hints.with_hints(message, sources.units) if isinstance(error, BuildError) else message,)
        JOURNAL.failures.append(error)
        raise


def built(sources: Sources, emulated: bool) -> libraries.Library:
    """Returns the library from the cache, or builds it, and tells the journal which files it depends on."""
    key, builder = _cache_key(sources, emulated), _builder(sources, emulated)
    try:
        with _failing_once(digest(key, builder)):
            library = libraries.find(sources, key, builder) or _build(sources, key, emulated)
    except (BuildError, NotEmulated):
        with scratch_beside(libraries.index_of(key) / "scan") as scratch:
            JOURNAL.note_inputs(dependencies.before_build(sources, scratch))
        raise
    JOURNAL.note_inputs(library.inputs)
    return library


@contextlib.contextmanager
def _failing_once(key: str) -> Iterator[None]:
    """Keeps a failed build's error in a folder that the caller may name. The cache itself keeps no failure."""
    folder = os.environ.get(FAILED_BUILDS)
    notes = {kind: Path(folder, f"{key}.{kind.__name__}") for kind in (BuildError, NotEmulated)} if folder else {}
    for kind, note in notes.items():
        if note.exists():
            raise kind(note.read_text(encoding="utf-8"))
    try:
        yield
    except tuple(notes) as error:
        with contextlib.suppress(OSError):
            draft = notes[type(error)].with_suffix(".partial")
            draft.write_text(str(error), encoding="utf-8", errors="replace")
            draft.replace(notes[type(error)])
        raise


def _cache_key(sources: Sources, emulated: bool) -> str:
    target: object = None
    if emulated:
        target = emulation.fingerprint()
    elif sources.with_cuda:
        gpu = torch.cuda.is_available() and torch.cuda.get_device_capability()  # `-arch=native` depends on it.
        target = [compilers.targets(sources), gpu]
    versions = [torch.__version__, sys.version_info[:2]]
    return digest(sources.content(), target, versions, [os.getenv(name) for name in ("CPATH", "CPLUS_INCLUDE_PATH")])


def _builder(sources: Sources, emulated: bool) -> str | None:
    with contextlib.suppress(NoCompiler):
        return digest(toolchain.compilers(torch.version.cuda, sources.with_cuda and not emulated))
    return None


def _cached(sources: Sources, emulated: bool) -> libraries.Library | None:
    return libraries.find(sources, _cache_key(sources, emulated), _builder(sources, emulated))


def _build(sources: Sources, key: str, emulated: bool) -> libraries.Library:
    builder = digest(toolchain.compilers(torch.version.cuda, sources.with_cuda and not emulated))
    JOURNAL.notify("building")
    try:
        pruning.prune()
        with scratch_beside(libraries.index_of(key) / sources.name) as scratch:
            if library := libraries.find(sources, key, builder):
                return library
            began_ns = scratch.stat().st_ctime_ns
            try:
                inputs = (compilers.for_emulator if emulated else compilers.for_gpu)(sources, scratch)
            except BuildError as error:
                raise blame.explain(str(error), sources, scratch, emulated) from None
            return libraries.publish(sources, key, builder, scratch, inputs, began_ns)
    finally:
        JOURNAL.notify("built")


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
