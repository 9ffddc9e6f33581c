"""Runs torch's extension builder in a scratch folder, for a GPU or for the emulator."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from harness.build import common, dependencies, emulation, halves, headers, toolchain
from harness.build.common import Target
from harness.build.errors import BuildError
from harness.build.narrowing import narrowed
from harness.build.sources import Sources, read_source, write_files
from harness.build.splitting import Halves

_ERROR_IN_SOURCE = re.compile(
    rf"\d\)?: error: (?!.*(precompiled|PCH))|multiple definition|undefined symbol|{halves.MISMATCH}"
)
_TORCH_LIBRARIES = "c10", "torch", "torch_cpu", "torch_python"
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


def _object(name: str, file: Path, **options: Any) -> Path:
    """Compiles a file in its own folder, with the flags that only torch's builder knows."""
    log = ""
    try:
        # The linker then only prints, so nothing is made that could be loaded.
        _run_ninja(Sources(name, {}), [str(file)], file.parent, **options | {"extra_ldflags": ["--version"]})
    except BuildError as error:
        log = str(error)
    if made := next(file.parent.glob(f"{file.stem}.*o"), None):
        return made
    raise BuildError(log)


def precompiled_header(text: str, flags: Sequence[str], target: Target) -> Path | None:
    """Returns a header that holds `text` and has a precompiled form. It depends on nothing else of a build."""
    if common.supplier:
        return common.supplier.header(text, flags, target)
    depends_on: object = emulation.fingerprint() if target == "emulator" else False
    if target == "cuda":
        depends_on = cpp_extension.CUDA_HOME = str(toolchain.find_toolkit(torch.version.cuda).home)

    def compile_(file: Path, own_flags: list[str]) -> Path:
        return _object(
            f"header_{file.parent.parent.name}",
            file,
            extra_cflags=own_flags,
            extra_cuda_cflags=[toolchain.gencode((8, 0))],  # nvcc does not run, but torch would ask the GPU for this.
            extra_include_paths=[str(emulation.RUNTIME)],
            with_cuda=target == "cuda",
        )

    return headers.precompiled(text, flags, depends_on, compile_)


class _Build:
    """Builds with fewer headers, precompiled where that is possible. Only the plain build can fail for good."""

    def __init__(self, sources: Sources, scratch: Path, target: Target, **options: Any) -> None:
        self._sources, self._scratch, self._options = sources, scratch, options
        self._target: Target = target
        self._precompiled: list[Path] = []
        self._log = ""  # Of the quick build, if it failed.

    def _compile_half(self, file: Path, flags: list[str]) -> Path:
        flags = [*flags, "-UTORCH_EXTENSION_NAME", f"-DTORCH_EXTENSION_NAME={self._sources.name}"]
        own = {"extra_cflags": flags, "extra_cuda_cflags": [*self._options["extra_cuda_cflags"], *flags]}
        return _object(f"half_of_{self._sources.name}", file, **self._options | own)

    def _top(self, includes: str, flags: list[str]) -> str:
        """Returns the lines that bring these headers to the host's compiler."""
        if includes and (header := precompiled_header(includes, flags, self._target)):
            self._precompiled.append(header)
            return headers.inclusion(header, self._sources.name)
        return includes

    def _narrowed(self, file: str, unit: str) -> str:
        includes, text = narrowed(unit)
        top = includes if file.endswith(".cu") else self._top(includes, self._options["extra_cflags"])
        return unit if (top, text) == (includes, unit) else f"{top}#line 1\n{text}"

    def _cut(self, units: dict[str, str]) -> tuple[str, str, Halves] | None:
        """Finds a CUDA unit that starts with torch's headers and can be split. Returns those headers too."""
        for file, unit in units.items():
            includes, text = narrowed(unit)
            if includes and file.endswith(".cu") and (cut := halves.of(text, self._sources)):
                return file, includes, cut
        return None

    def _objects(self, file: str, includes: str, cut: Halves) -> list[str]:
        """Returns the linker's words for the halves of a unit."""
        top = self._top(includes, halves.host_flags(self._sources))
        made = halves.objects(cut, top, Path(file), self._sources, self._compile_half)
        return [shlex.quote(str(path.relative_to(self._scratch))) for path in made]

    def _without_torch(self, units: dict[str, str]) -> list[str]:
        """Returns the linker's words for a small emulated build, a fifth of whose time would go to torch's symbols.

        Empty files hide torch's libraries. If the build needs those after all, it does not load.
        """
        if self._target != "emulator" or any(map(emulation.names_torch, units.values())):
            return []
        write_files(self._scratch / "empty", {f"lib{name}.so": "/**/" for name in _TORCH_LIBRARIES})
        return ["-Lempty", *["-fuse-ld=gold"] * bool(shutil.which("ld.gold"))]

    def _quickly(self, files: list[str], plain: dict[str, str]) -> bool:
        sources, scratch, options = self._sources, self._scratch, self._options
        cut = self._cut(plain) if len(files) > 1 else None  # torch's builder needs one source.
        others = [file for file in files if not cut or file != cut[0]]
        with ThreadPoolExecutor() as pool:
            pending = cut and pool.submit(self._objects, *cut)
            quick = dict(zip(plain, pool.map(self._narrowed, plain, plain.values()), strict=True))
            if quick == plain and not pending:
                return False
            write_files(scratch, quick)
            if pending:  # Another unit is compiled meanwhile, and ninja keeps its object.
                with contextlib.suppress(BuildError):
                    _object(sources.name, Path(others[0]), **options)
        try:
            objects = pending.result() if pending else []
            ldflags = {"extra_ldflags": [*objects, *self._without_torch(plain), *options.get("extra_ldflags", ())]}
            _run_ninja(sources, others, scratch, **options | ldflags)
        except BuildError as error:
            self._log = str(error)
            write_files(scratch, {file: text for file, text in plain.items() if text != quick[file]})
            return False
        return True

    def run(self, files: list[str]) -> None:
        plain = {file: read_source(Path(file)) for file in files if not file.endswith(".c")}
        if not self._quickly(files, plain):
            _run_ninja(self._sources, files, self._scratch, **self._options)
        for header in self._precompiled if self._log and not _ERROR_IN_SOURCE.search(self._log) else []:
            headers.discard(header)  # Nothing else explains a failure, so it may be damaged.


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
    _Build(
        sources,
        scratch,
        "cuda" if sources.with_cuda else "host",
        extra_cflags=sources.cflags,
        extra_cuda_cflags=cuda_cflags,
        extra_ldflags=ldflags,
        extra_include_paths=[str(path) for path in sources.include_paths],
        with_cuda=sources.with_cuda,
    ).run(write_files(scratch, sources.units))
    return dependencies.of_build(scratch) | dependencies.linked(sources)


def for_emulator(sources: Sources, scratch: Path) -> set[Path]:
    """Builds the translated sources with the host compiler, and returns the original files behind what it read."""
    own = {path for path in dependencies.before_build(sources, scratch) if path.is_file()}
    files, flags, folders = emulation.prepare(sources, own, scratch)
    options = {"extra_cflags": [*map(shlex.quote, flags)], "extra_include_paths": folders, "with_cuda": False}
    _Build(sources, scratch, "emulator", **options).run(files)
    return own | {path for path in dependencies.of_build(scratch) if path.parent != emulation.RUNTIME}
