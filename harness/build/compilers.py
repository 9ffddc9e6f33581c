"""Runs torch's extension builder in a scratch folder, for a GPU or for the emulator."""

import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from harness.build import dependencies, emulation, headers, toolchain
from harness.build.errors import BuildError
from harness.build.narrowing import narrowed
from harness.build.sources import Sources, read_source, write_files

_ERROR_IN_SOURCE = re.compile(r"\d\)?: error: (?!.*(precompiled|PCH))")
TORCH_LOAD = cpp_extension.load  # `loader.install` replaces it.


def _run_ninja(sources: Sources, files: list[str], scratch: Path, **options: Any) -> None:
    """Builds the library, or raises BuildError with the whole log."""
    toolchain.put_ninja_on_path()
    # torch would skip or rename a second build of one name.
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.pop(sources.name, None)
    try:
        TORCH_LOAD(sources.name, files, build_directory=str(scratch), is_python_module=False, **options)
    except (RuntimeError, OSError) as error:
        raise BuildError(str(error.__cause__ or error) if isinstance(error, OSError) else str(error)) from None


def _compile(sources: Sources, files: list[str], scratch: Path, depends_on: object, **options: Any) -> None:
    """Builds with fewer headers, precompiled where that is possible. Only the plain build can fail for good."""
    precompiled: list[Path] = []

    def compile_header(file: Path, folder: Path, flags: list[str]) -> None:
        own = {"extra_cflags": flags, "extra_include_paths": [str(emulation.RUNTIME)]}
        _run_ninja(Sources(f"header_{folder.parent.name}", {}), [str(file)], folder, **options | own)

    def quicker(file: str) -> str:
        includes, text = narrowed(plain[file])
        for_host = includes and not file.endswith(".cu")
        if for_host and (header := headers.precompiled(includes, options["extra_cflags"], depends_on, compile_header)):
            precompiled.append(header)
            return f"{headers.inclusion(header, sources.name)}#line 1\n{text}"
        return text if text == plain[file] else f"{includes}#line 1\n{text}"

    plain, log = {file: read_source(Path(file)) for file in files if not file.endswith(".c")}, ""
    with ThreadPoolExecutor() as pool:
        quick = dict(zip(plain, pool.map(quicker, plain), strict=True))
    if quick != plain:
        write_files(scratch, quick)
        try:
            return _run_ninja(sources, files, scratch, **options)
        except BuildError as error:
            log = str(error)
        write_files(scratch, {file: text for file, text in plain.items() if text != quick[file]})
    _run_ninja(sources, files, scratch, **options)
    for header in [] if _ERROR_IN_SOURCE.search(log) else precompiled:
        headers.discard(header)  # Nothing else explains the first failure, so it may be damaged.


def targets(sources: Sources) -> list[str]:
    """Returns nvcc's flags for the architecture, unless the source's own flags name one.

    Of TORCH_CUDA_ARCH_LIST, only the entry that the current GPU would run is built. If it has none, or is not set,
    the build is for that GPU itself. With no GPU, the whole list is built.
    """
    if any("arch" in flag for flag in sources.cuda_cflags):
        return []
    listed = []
    if os.environ.get("TORCH_CUDA_ARCH_LIST", "native") not in ("", "native"):
        try:
            listed = cpp_extension._get_cuda_arch_flags()
        except ValueError as error:
            raise BuildError(f"TORCH_CUDA_ARCH_LIST cannot be used: {error}") from None
    if listed and not torch.cuda.is_available():
        return listed
    return [toolchain.best_gencode(listed, torch.cuda.get_device_capability())]


def for_gpu(sources: Sources, scratch: Path) -> set[Path]:
    """Builds with nvcc and the host compiler, and returns the files that they read."""
    cuda_cflags, ldflags = list(sources.cuda_cflags), list(sources.ldflags)
    if sources.with_cuda:
        toolkit = toolchain.find_toolkit(torch.version.cuda)
        cpp_extension.CUDA_HOME = str(toolkit.home)
        cuda_cflags += targets(sources)
        if runtime := toolkit.runtime_library():
            (scratch / "libcudart.so").symlink_to(runtime)
            ldflags.append("-L.")
    _compile(
        sources,
        write_files(scratch, sources.units),
        scratch,
        sources.with_cuda and cpp_extension.CUDA_HOME,
        extra_cflags=sources.cflags,
        extra_cuda_cflags=cuda_cflags,
        extra_ldflags=ldflags,
        extra_include_paths=[str(path) for path in sources.include_paths],
        with_cuda=sources.with_cuda,
    )
    return dependencies.of_build(scratch) | dependencies.linked(sources)


def for_emulator(sources: Sources, scratch: Path) -> set[Path]:
    """Builds the translated sources with the host compiler, and returns the original files behind what it read."""
    own = {path for path in dependencies.before_build(sources, scratch) if path.is_file()}
    files, flags, folders = emulation.prepare(sources, own, scratch)
    options = {"extra_cflags": [*map(shlex.quote, flags)], "extra_include_paths": folders, "with_cuda": False}
    _compile(sources, files, scratch, emulation.fingerprint(), **options)
    return own | {path for path in dependencies.of_build(scratch) if path.parent != emulation.RUNTIME}
