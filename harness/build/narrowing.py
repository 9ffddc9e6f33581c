"""Finds the headers that a unit starts with, and leaves out the parts of `torch/extension.h` that it does not use.

That header brings torch's C++ front end and its Python bindings, on which a compiler spends as long as on all the rest.
They only declare further names. So a unit that compiles without them is the same program, and one that does not is
built again as it was written.
"""

import re
from typing import NamedTuple

from harness.build.translate import code_only, without_comments

_EXTENSION = re.compile(r"^[ \t]*#[ \t]*include[ \t]*<torch/extension\.h>", re.MULTILINE)
_TENSORS = "#include <torch/types.h>\n"
# These hold every conversion between C++ and Python that the whole header has.
_BINDINGS = f"{_TENSORS}#include <torch/csrc/Exceptions.h>\n#include <torch/csrc/utils/pybind.h>\n"

_LEADING = re.compile(r'(?:\s|#line .*|#\s*include\s*(?:<[^>]*>|"kg_\w+\.h"))*')
_EMULATORS = re.compile(r'(?:(?:#include <\w+>\n)*#include "kg_\w+\.h"\n)*')
_USES_PYTHON = re.compile(r"\b(PYBIND11_|py\s*::|pybind11|Py[A-Z_])")
_USES_FRONT_END = re.compile(
    r"\btorch\s*::\s*(nn|autograd|cuda|fft|special|jit|optim|python|NoGradGuard|manual_seed)\b|torch/(torch|all)\.h"
)


class Narrowed(NamedTuple):
    includes: str  # These go above the text, and are worth precompiling. They may be empty.
    text: str


def narrowed(unit: str) -> Narrowed:
    """A header that comes after a macro or a declaration stays as it is, since that may change its meaning."""
    leading = _LEADING.match(without_comments(unit))[0]  # type: ignore[index]
    emulators, code = _EMULATORS.match(unit)[0], code_only(unit)  # type: ignore[index]
    if not _EXTENSION.search(leading):
        return Narrowed(emulators + _TENSORS * ("<torch/types.h>" in leading), unit)
    if _USES_FRONT_END.search(code):
        return Narrowed(f"{emulators}#include <torch/extension.h>\n", unit)
    # The bindings also bring <math.h>, which decides what `abs` of a float means. CUDA's runtime does so too.
    needs_bindings = _USES_PYTHON.search(code) or "<cuda_runtime.h>" not in leading
    return Narrowed(emulators + (_BINDINGS if needs_bindings else _TENSORS), _EXTENSION.sub("", unit))
