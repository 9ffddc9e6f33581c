"""Runs torch's extension builder in a scratch folder, for a GPU or for the emulator."""

import contextlib
import shlex
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from harness.build import dependencies, emulation, headers, toolchain
from harness.build.errors import BuildError
from harness.build.sources import Sources, read_source, write_files

_torch_load = cpp_extension.load  # `loader.install` replaces it.


def _run_ninja(sources: Sources, files: list[str], scratch: Path, **options: Any) -> None:
    """Builds the library, or raises BuildError with the whole log."""
    toolchain.put_ninja_on_path()
    # torch would skip or rename a second build of one name.
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.pop(sources.name, None)
    try:
        _torch_load(sources.name, files, build_directory=str(scratch), is_python_module=False, **options)
    except (RuntimeError, OSError) as error:
        raise BuildError(str(error.__cause__ or error) if isinstance(error, OSError) else str(error)) from None


def _compile(sources: Sources, files: list[str], scratch: Path, depends_on: object, **options: Any) -> None:
    """Builds with precompiled headers where there are any. Only the plain build can fail for good."""

    def compile_header(file: Path, folder: Path, flags: list[str]) -> None:
        own = {"extra_cflags": flags, "extra_include_paths": [str(emulation.RUNTIME)]}
        _run_ninja(Sources("header", {}), [str(file)], folder, **options | own)

    texts = {file: read_source(Path(file)) for file in files if not file.endswith((".cu", ".c"))}
    wanted = {file: headers.wanted_by(text) for file, text in texts.items()}
    found = {
        file: headers.precompiled(wanted[file], options["extra_cflags"], depends_on, compile_header) for file in texts
    }
    if used := {file: header for file, header in found.items() if header}:
        write_files(scratch, {file: f'#include "{header}"\n#line 1\n{texts[file]}' for file, header in used.items()})
        with contextlib.suppress(BuildError):
            return _run_ninja(sources, files, scratch, **options)
        write_files(scratch, {file: texts[file] for file in used})
    _run_ninja(sources, files, scratch, **options)
    for header in used.values():
        headers.discard(header)  # It is damaged, or does not suit these flags.


def for_gpu(sources: Sources, scratch: Path) -> set[Path]:
    """Builds with nvcc and the host compiler, and returns the files that they read."""
    cuda_cflags, ldflags = list(sources.cuda_cflags), list(sources.ldflags)
    if sources.with_cuda:
        toolkit = toolchain.find_toolkit(torch.version.cuda)
        cpp_extension.CUDA_HOME = str(toolkit.home)
        if not any("arch" in flag for flag in cuda_cflags):
            cuda_cflags.append(toolchain.gencode(torch.cuda.get_device_capability()))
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
