"""Compiles the two halves of a CUDA unit, as objects that link to the program which nvcc would make of the whole.

The host's half comes first. Its object shows which instances of the kernels are wanted, and which of the device's
words are macros under torch's headers. nvcc's half must then define those instances, and know those macros.
"""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.utils import cpp_extension

from harness.build.errors import BuildError
from harness.build.headers import Compile
from harness.build.sources import Sources, local_headers, write_files
from harness.build.splitting import Halves, split
from harness.build.toolchain import find_toolkit, host_compiler_version

MISMATCH = "the halves do not match"
_FOR_BOTH = r"-O[0-3]|-[DU]\w+(=[\w.+-]*)?|-std=\S+"  # nvcc would part a macro's value at a comma.
_FOR_DEVICE = (
    r"--?(use_fast_math|lineinfo|generate-line-info|expt-relaxed-constexpr|(expt-)?extended-lambda"
    r"|(gencode|generate-code|arch|gpu-architecture|maxrregcount|ftz|fmad|prec-div|prec-sqrt"
    r"|Xptxas|ptxas-options)[= ]\S+)"
)
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "PYTORCH_NVCC")
# Under nvcc, torch's headers bring these too. Each is included where the code has a word that matches.
_HALF_TYPES = {"cuda_fp16.h": "[Hh]alf", "cuda_bf16.h": "[Bb][Ff]loat"}
_DEVICE_HEADERS = _HALF_TYPES | {
    "cassert": "",
    "cfloat": "",
    "climits": "",
    "cstdint": "",
    "cstdio": "",
    "algorithm": r"\bstd\b",
    "limits": r"\bstd\b",
    "c10/util/Half.h": r"\bHalf\b",
    "c10/util/BFloat16.h": r"\bBFloat16\b",
}


def host_flags(sources: Sources) -> list[str]:
    """Returns the flags that nvcc would pass to the host's compiler, and one against extensions that nvcc lacks."""
    words = [*cpp_extension.COMMON_NVCC_FLAGS, *sources.cuda_cflags]
    return [word for word in words if re.fullmatch(_FOR_BOTH, word)] + ["-pedantic-errors"]


def of(unit: str, sources: Sources) -> Halves | None:
    """Splits a unit, unless a flag or a header of the user's could have an effect that a half would miss."""
    flags = " ".join(shlex.split(" ".join(sources.cuda_cflags)))
    known = re.fullmatch(rf"(({_FOR_BOTH}|{_FOR_DEVICE})( |$))*", flags) and not any(map(os.getenv, _NVCC_VARIABLES))
    has_tools = "clang" not in host_compiler_version() and shutil.which("nm")
    return split(unit) if known and has_tools and not local_headers([unit], sources.include_paths) else None


def _includes(headers: dict[str, str], code: str) -> str:
    return "".join(f"#include <{header}>\n" for header, word in headers.items() if re.search(word, code))


def _symbols(path: Path, *flags: str) -> list[str]:
    command = ["nm", "--defined-only", "--no-sort", "--portability", *flags, str(path)]
    done = subprocess.run(command, capture_output=True, errors="replace", check=False)
    if done.returncode:
        raise BuildError(done.stderr)
    return [re.sub(r" \w [0-9a-f]+ [0-9a-f]*$", "", line) for line in done.stdout.splitlines()]


def _instances(host: Path, kernels: Iterable[str]) -> dict[str, str]:
    """Returns the declaration of each kernel in the host's object, by its symbol."""
    named = re.compile(rf"(void )?(\w+::)*({'|'.join(kernels)})([<(].*\))?")
    pairs = zip(_symbols(host, "--extern-only"), _symbols(host, "--extern-only", "--demangle"), strict=True)
    return {symbol: declaration for symbol, declaration in pairs if named.fullmatch(declaration)}


def objects(halves: Halves, top: str, file: Path, sources: Sources, compile_: Compile) -> list[Path]:
    """Returns the objects in the order of linking, or raises BuildError. `top` brings torch's headers."""

    def compiled(name: str, above: str, includes: str, below: str, flags: list[str]) -> Path:
        text = f'{above}#line 1 "{file.name}"\n{includes}{below}'
        return compile_(Path(*write_files(file.parent, {f"{file.stem}_{name}": text})), flags)

    top += Path(__file__).with_name("host_half.h").read_text(encoding="utf-8") + _includes(_HALF_TYPES, halves.host)
    probes = "".join(
        f"#ifdef {word}\n__attribute__((used)) static char kg_macro_{word};\n#endif\n"
        for word in sorted(halves.device_words - {"__launch_bounds__", "defined"})
    )
    includes = re.sub("#line .*", "", halves.includes)
    host = compiled("host/half.cpp", f"{top}{includes}\n{probes}", halves.includes, halves.host, host_flags(sources))

    instances = _instances(host, halves.kernels)
    macros = [name.removeprefix("kg_macro_") for name in _symbols(host, "--demangle") if name.startswith("kg_macro_")]
    wanted = "".join(f"\ntemplate __global__ {each};" for each in instances.values() if each.startswith("void "))
    above = _includes(_DEVICE_HEADERS, halves.device + wanted) + re.sub("#line .*", "", halves.device_includes)
    above += "".join(f"\n#ifndef {name}\n#error {name} is a macro in the whole unit.\n#endif\n" for name in macros)
    # Since 12.8, nvcc may hide a template's instances from other objects.
    hides = tuple(map(int, find_toolkit(torch.version.cuda).version.split("."))) >= (12, 8)
    flags = ["-static-global-template-stub=false"] * hides
    device = compiled("device/half.cu", f"{above}\n", halves.device_includes, f"{halves.device}{wanted}\n", flags)
    if not instances or instances != _instances(device, halves.kernels):
        raise BuildError(MISMATCH)
    return [device, host]
