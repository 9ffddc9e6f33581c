"""Lists the languages in which a solution may write its kernels, and how each names them on a GPU."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Language:
    title: str
    module: str = ""  # A solution in this language imports it.
    package: str = ""  # For pip.
    # Matches a kernel's name. Its group is the name of the Python function, or starts with that and an underscore.
    kernel: str = ""

    def is_among(self, imports: Iterable[str]) -> bool:
        """Takes the dotted names of all that some code imports."""
        return bool(self.module) and any(f"{name}.".startswith(f"{self.module}.") for name in imports)

    def functions(self, kernel: str) -> Iterator[str]:
        """Yields the names that the function behind this kernel may have."""
        if self.kernel and (found := re.fullmatch(self.kernel, kernel)):
            yield from (found[1][: end.start()] for end in re.finditer(r"(?<=.)_|$", found[1]))


LANGUAGES = {
    "cuda": Language("CUDA"),
    "triton": Language("Triton", "triton", "triton"),
    "gluon": Language("Gluon", "triton.experimental.gluon", "triton"),
    "tilelang": Language("TileLang", "tilelang", "tilelang", r"(\w+)_kernel(?:_\d+)?"),
    "cute": Language("CuTe DSL", "cutlass", "nvidia-cutlass-dsl", r"\w*?kernel_(?:cutlass_)?(\w+).*"),
    "helion": Language("Helion", "helion", "helion", r"_helion_(\w+)"),
}
