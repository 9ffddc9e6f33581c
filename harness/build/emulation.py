"""Prepares CUDA source for the host compiler and the runtime in `runtime/`."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

from harness.build import toolchain
from harness.build.cache import digest
from harness.build.sources import INCLUDE, Sources, read_source, write_files
from harness.build.translate import code_only, translate

RUNTIME = Path(__file__).parent / "runtime"
_STAND_INS = {
    "kg_runtime.h": "cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h device_functions.h "
    "math_constants.h vector_types.h",
    "kg_half.h": "cuda_fp16.h cuda_bf16.h",
    "kg_torch.h": "ATen/cuda/Exceptions.h ATen/cuda/Atomic.cuh c10/cuda/CUDAException.h c10/cuda/CUDAGuard.h "
    "c10/cuda/CUDAStream.h",
    "kg_torch_cublas.h": "ATen/cuda/CUDAContext.h ATen/cuda/CUDAContextLight.h",
    "kg_cublas.h": "cublas_v2.h",
    "kg_cub.h": "cub/cub.cuh cub/block/block_load.cuh cub/block/block_reduce.cuh cub/block/block_scan.cuh "
    "cub/block/block_store.cuh cub/warp/warp_reduce.cuh cub/warp/warp_scan.cuh cuda/functional cuda/std/functional",
}
# Device code reinterprets pointers and lets integers wrap. Fortifying would forbid a fault's jump from a fiber.
_FLAGS = ["-O2", "-w", "-fno-strict-aliasing", "-fwrapv", "-U_FORTIFY_SOURCE"]
_SLOW_TO_PARSE = ("algorithm", "iostream", "map", "mutex", "vector")
_ABSOLUTE_INCLUDE = re.compile(r'(#\s*include\s*)["<]/([^">\n]+)[">]')


@functools.cache
def fingerprint() -> str:
    """Returns a digest that changes whenever the emulator does."""
    files = [*sorted(RUNTIME.glob("*.h")), Path(__file__), Path(__file__).with_name("translate.py")]
    return digest([path.read_text(encoding="utf-8") for path in files])


def uses_volatile(sources: Sources, inputs: Iterable[Path]) -> bool:
    """Says whether the code shares `volatile` memory, and so may count on a warp running in lockstep."""
    texts = [*sources.units.values(), *(read_source(path) for path in inputs if path.is_file())]
    return any(re.search(r"\bvolatile\b", code_only(translate(text))) for text in texts if "volatile" in text)


def names_torch(unit: str) -> bool:
    return "torch/" in unit or "ATen/" in unit


def _prefix(unit: str, headers: Iterable[str]) -> str:
    """Returns the includes that a unit starts with, which are then precompiled."""
    if names_torch(unit):  # A CUDA build of PyTorch brings the half types with its own headers.
        return '#include "kg_runtime.h"\n#include "kg_half.h"\n'
    included = {name for text in (unit, *headers) for name in INCLUDE.findall(text)}
    return "".join(f"#include <{name}>\n" for name in _SLOW_TO_PARSE if name in included) + '#include "kg_runtime.h"\n'


def prepare(sources: Sources, headers: Iterable[Path], scratch: Path) -> tuple[list[str], list[str], list[str]]:
    """Writes the translated sources. Returns their paths, the compiler's flags and the include paths."""
    mirror = scratch / "mirror"
    texts = {str(path)[1:]: read_source(path) for path in headers}

    def translated(text: str) -> str:
        return _ABSOLUTE_INCLUDE.sub(
            lambda at: f'{at[1]}"{mirror}/{at[2]}"' if at[2] in texts else at[0], translate(text)
        )

    stand_ins = {name: f'#include "{ours}"\n' for ours, names in _STAND_INS.items() for name in names.split()}
    write_files(scratch / "include", stand_ins)
    write_files(mirror, {name: translated(text) for name, text in texts.items()})
    units = {name.replace(".", "_") + ".cpp": translated(text) for name, text in sources.units.items()}
    # An empty unit would still parse the runtime, which takes a quarter of a small kernel's build.
    units = {name: text for name, text in units.items() if not re.fullmatch(r"#line .*\s*", text)} or units
    units = {name: _prefix(text, texts.values()) + text for name, text in units.items()}
    mirrors = [mirror / str(path)[1:] for path in sources.include_paths]
    for folder in mirrors:
        folder.mkdir(parents=True, exist_ok=True)  # An include may start from it with "..".
    # The originals come last, for a header that only the system's macros bring in.
    folders = [scratch / "include", RUNTIME, *mirrors, *sources.include_paths]
    # GCC can give two live arrays one place on the stack (its bug 90348), and a right kernel would then fail.
    guard = [] if "clang" in toolchain.host_compiler_version() else ["-fstack-reuse=none"]
    flags = sources.preprocessor_flags()
    first = ["-include", "kg_runtime.h"] * ("-include" in flags)  # A header that the flags include needs it too.
    level = ["-O1"] * ("-O1" in sources.cflags)  # A source may ask for the quicker build.
    return write_files(scratch, units), _FLAGS + level + guard + first + flags, [*map(str, folders)]
