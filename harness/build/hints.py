"""Says how to fix the commonest causes of a failed build."""

import re
from collections.abc import Iterator, Mapping

_HINTS = {
    r"DeprecatedTypeProperties": "a dispatch macro takes `x.scalar_type()`, and no longer `x.type()`",
    r"error.*(getCurrentCUDAStream|getDefaultCUDAStream|C10_CUDA_\w*CHECK|AT_CUDA_CHECK)": (
        "add `#include <ATen/cuda/CUDAContext.h>`, which `load_inline` does not include"
    ),
    r"error.*\b(Optional)?CUDAGuard": "add `#include <c10/cuda/CUDAGuard.h>`, which `load_inline` does not include",
    r"(redefinition|multiple definition) of .*(PyInit_|pybind11_)": (
        "the module is defined twice: either write `PYBIND11_MODULE` once, or pass `functions`"
    ),
    r"does not define module export function": (
        "nothing is bound: pass `functions`, or write `PYBIND11_MODULE(TORCH_EXTENSION_NAME, m)`"
    ),
    r"error: (no suitable|no operator|more than one)(.*\n){0,3}?.*\b__(half|nv_bfloat16)": (
        "torch turns off the operators and conversions of `__half` and `__nv_bfloat16`: compute in float, "
        "with `__half2float` and the like"
    ),
    r"error: .(__global__|__device__). does not name a type": (
        "kernels and their launches belong in `cuda_sources`, since `cpp_sources` goes to the host's compiler"
    ),
}


def _undeclared(message: str, units: Mapping[str, str]) -> Iterator[str]:
    for name in dict.fromkeys(re.findall(r"error: .(\w+). was not declared.*in the bindings", message)):
        definition = re.search(
            rf"^[\w:<>,&* \t]+[\s&*]{name}\s*\([^(){{}};]*\)(?=\s*{{)", units.get("cuda.cu", ""), re.M
        )
        remedy = "declare it there, under the name that it is defined with"
        if definition and "__global__" in definition[0]:
            remedy = "it is a kernel, so bind a function that launches it"
        elif definition:
            remedy = f"add `{' '.join(definition[0].split())};` to it"
        yield f"`functions` names {name}, but `cpp_sources` does not declare it: {remedy}"


def _undefined(message: str) -> Iterator[str]:
    if found := re.search(r"undefined symbol: (?:_Z(\d+))?(\w+)", message):
        name = found[2][: int(found[1])] if found[1] else found[2]
        if re.match(r"cu(blas|dnn|fft|rand|solver|sparse)", name):
            yield f"{name} is in a CUDA library, which `extra_ldflags` must name with -l"
        else:
            yield f"{name} is declared but not defined: the two must agree in every type, `const` and `&` too"


def with_hints(message: str, units: Mapping[str, str]) -> str:
    """Puts the hints after the compiler's lines."""
    known = (hint for pattern, hint in _HINTS.items() if re.search(pattern, message))
    return message + "".join(f"\nhint: {hint}" for hint in (*_undeclared(message, units), *_undefined(message), *known))
