"""Finds the CUDA toolkit, the C++ compiler and ninja."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.build.errors import NoCompiler

NO_NVCC = (
    "no CUDA compiler (nvcc) was found: install NVIDIA's wheels with `pip install '.[nvcc]'` in a checkout "
    "(or `pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl]'` at the version that torch has), "
    "or set CUDA_HOME to a CUDA toolkit, which a CUDA 12 build of torch needs since those wheels have no nvcc"
)


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str

    @property
    def nvcc(self) -> Path:
        return self.home / "bin" / "nvcc"

    def runtime_library(self) -> Path | None:
        """Finds libcudart under any name, since NVIDIA's wheels lack the unversioned one that `-lcudart` needs."""
        patterns = ("lib*/libcudart.so*", "targets/*/lib/libcudart.so*")
        return next((path for pattern in patterns for path in sorted(self.home.glob(pattern))), None)


def _output(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout + done.stderr if done.returncode == 0 else ""


def _nvcc_candidates() -> Iterator[Path]:
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    yield Path("/usr/local/cuda/bin/nvcc")
    for folder in sys.path:
        yield from sorted(Path(folder).glob("nvidia/cu*/bin/nvcc"), reverse=True)
    yield from sorted(Path("/usr/local").glob("cuda-*/bin/nvcc"), reverse=True)


def _inspect(nvcc: Path) -> Toolkit | None:
    """Asks nvcc where it lives, since the file that was found may be a wrapper script."""
    here = re.search(r"^#\$ _HERE_=(.*)$", _output(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull), re.MULTILINE)
    version = re.search(r"V(\d+\.\d+\.\d+)", _output(nvcc, "--version"))
    return Toolkit(Path(here[1]).resolve().parent, version[1]) if here and version else None


@functools.cache
def find_toolkit(cuda_version: str | None = None) -> Toolkit:
    """Returns the toolkit that CUDA_HOME names, else the first found, preferring `cuda_version`'s major version."""
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if (home := os.environ.get(variable)) and (toolkit := _inspect(Path(home, "bin", "nvcc"))):
            return toolkit
    fallback = None
    for toolkit in filter(None, map(_inspect, _nvcc_candidates())):
        if cuda_version is None or toolkit.version.split(".")[0] == cuda_version.split(".")[0]:
            return toolkit
        fallback = fallback or toolkit
    if fallback is None:
        raise NoCompiler(NO_NVCC)
    return fallback


def host_compiler() -> str:
    """Returns the compiler that torch's builder will call."""
    return os.environ.get("CXX", "c++")


@functools.cache
def host_compiler_version() -> str:
    version = _output(*host_compiler().split(), "--version")
    if not version:
        raise NoCompiler(f"no C++ compiler was found ({host_compiler()!r} does not run): install g++, or set CXX")
    return version.splitlines()[0]


def compilers(cuda_version: str | None, with_cuda: bool) -> list[object]:
    """Names those that a build would run. Raises NoCompiler if one is missing."""
    return [host_compiler_version(), *([find_toolkit(cuda_version), os.getenv("CC")] if with_cuda else [])]


def put_ninja_on_path() -> None:
    """Adds the interpreter's folder, where pip puts ninja, to the PATH if ninja is not on it."""
    if shutil.which("ninja"):
        return
    beside = Path(sys.executable).parent
    if not (beside / "ninja").exists():
        raise NoCompiler("ninja was not found: install it with `pip install ninja`")
    os.environ["PATH"] = f"{os.environ.get('PATH', '')}{os.pathsep}{beside}"


def gencode(capability: tuple[int, int]) -> str:
    """Returns the nvcc flag for one architecture. Hopper gets `sm_90a`, which `wgmma` needs."""
    arch = f"{capability[0]}{capability[1]}" + ("a" if capability == (9, 0) else "")
    return f"-gencode=arch=compute_{arch},code=sm_{arch}"


def best_gencode(flags: Iterable[str], capability: tuple[int, int]) -> str:
    """Picks the flag whose code a GPU of this capability would run, or else returns that GPU's own."""
    own, usable = 10 * capability[0] + capability[1], []
    for flag in flags:
        if found := re.search(r"code=(sm|compute)_(\d+)([af]?)$", flag):
            is_binary, number, suffix = found[1] == "sm", int(found[2]), found[3]
            oldest = own if suffix == "a" else own // 10 * 10 if is_binary or suffix else 0
            # The GPU's own flag allows all that a plain one for it does.
            if oldest <= number <= own:
                usable.append(
                    (is_binary, number, suffix, gencode(capability) if (number, suffix) == (own, "") else flag)
                )
    return max(usable)[-1] if usable else gencode(capability)
