"""Prepares CUDA source for the host compiler and the runtime in `runtime/`, and explains its failures."""

import functools
import re
import subprocess
import sysconfig
from pathlib import Path

from torch.utils import cpp_extension

from harness.build import toolchain
from harness.build.cache import digest
from harness.build.errors import BuildError, NotEmulated, ToolchainError, compiler_lines
from harness.build.sources import Sources, write_files
from harness.build.translate import code_only, translate

RUNTIME = Path(__file__).parent / "runtime"
_STAND_INS = {
    "kg_runtime.h": "cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h device_functions.h "
    "math_constants.h vector_types.h",
    "kg_half.h": "cuda_fp16.h cuda_bf16.h",
    "kg_torch.h": "ATen/cuda/CUDAContext.h ATen/cuda/Exceptions.h ATen/cuda/Atomic.cuh c10/cuda/CUDAException.h "
    "c10/cuda/CUDAGuard.h c10/cuda/CUDAStream.h",
}
# Device code reinterprets pointers and lets integers wrap.
_FLAGS = ["-O2", "-w", "-fno-strict-aliasing", "-fwrapv", "-include", "kg_runtime.h"]


@functools.cache
def fingerprint() -> str:
    """Returns a digest that changes whenever the emulator does."""
    files = [*sorted(RUNTIME.glob("*.h")), Path(__file__), Path(__file__).with_name("translate.py")]
    return digest([path.read_text(encoding="utf-8") for path in files])


def uses_volatile(sources: Sources) -> bool:
    """Says whether the code shares `volatile` memory, and so may count on a warp running in lockstep."""
    texts = [*sources.units.values(), *sources.headers.values()]
    return any(re.search(r"\bvolatile\b", code_only(translate(text))) for text in texts)


def prepare(sources: Sources, scratch: Path) -> tuple[list[str], list[str], list[str]]:
    """Writes the translated sources. Returns their paths, the compiler's flags and the include paths."""
    stand_ins = {name: f'#include "{ours}"\n' for ours, names in _STAND_INS.items() for name in names.split()}
    write_files(scratch / "include", stand_ins)
    write_files(scratch / "mirror", {str(path)[1:]: translate(text) for path, text in sources.headers.items()})
    # A CUDA build of PyTorch brings the half types with its own headers.
    prefix = {True: '#include "kg_half.h"\n', False: ""}
    units = {
        name.replace(".", "_") + ".cpp": prefix["torch/" in text or "ATen/" in text] + translate(text)
        for name, text in sources.units.items()
    }
    # An empty unit would still parse the runtime, which takes a quarter of a small kernel's build.
    units = {name: text for name, text in units.items() if not re.fullmatch(r"#line .*\s*", text)} or units
    defines = [flag for flag in sources.cflags + sources.cuda_cflags if flag.startswith(("-D", "-U"))]
    mirrors = [scratch / "mirror" / str(path)[1:] for path in sources.include_paths]
    folders = [scratch / "include", RUNTIME, *mirrors]
    # GCC can give two live arrays one place on the stack (its bug 90348), and a right kernel would then fail.
    guard = [] if "clang" in toolchain.host_compiler_version() else ["-fstack-reuse=none"]
    return write_files(scratch, units), _FLAGS + guard + defines, [str(folder) for folder in folders]


def explain_failure(sources: Sources, scratch: Path, lines: str) -> Exception:
    """Returns the error for a failed emulated build. Only nvcc can say that the source is at fault."""
    try:
        toolkit = toolchain.find_toolkit()
    except ToolchainError:
        return NotEmulated(
            f"this CUDA does not build for the CPU, and there is no nvcc to say if it is valid:\n{lines}"
        )
    folders = [*sources.include_paths, *cpp_extension.include_paths(), sysconfig.get_path("include")]
    flags = [f"-I{folder}" for folder in folders] + [f"-DTORCH_EXTENSION_NAME={sources.name}"]
    flags += [flag for flag in sources.cflags + sources.cuda_cflags if flag.startswith(("-D", "-U"))]
    for file in sorted(write_files(scratch / "original", sources.units), key=lambda name: not name.endswith(".cu")):
        if file.endswith(".cu"):
            command = [str(toolkit.nvcc), "-ptx", "-arch=compute_90a", "--expt-relaxed-constexpr", "--extended-lambda"]
        else:
            command = [*toolchain.host_compiler().split(), "-fsyntax-only", f"-I{toolkit.home / 'include'}"]
        done = subprocess.run(
            [*command, "-std=c++20", "-w", *flags, file],
            cwd=scratch,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            check=False,
        )
        # A missing header may be a library that only machines with a GPU have.
        if done.returncode and not re.search("No such file|cannot open source|unsupported GNU|nvcc fatal", done.stdout):
            return BuildError(compiler_lines(done.stdout))
    return NotEmulated(f"this CUDA uses something that cannot be emulated on the CPU:\n{lines}")
