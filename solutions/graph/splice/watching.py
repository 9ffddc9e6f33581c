"""Lets a dispatch mode see all that a compiled pass does, with what Inductor's code does without the dispatcher."""

import ast
import functools
import inspect
import re
import textwrap
import types
from collections.abc import Callable
from typing import Any

from solutions.graph.splice.hoisting import Boxed
from solutions.runtime import torch_private

# What Inductor's code may call. A watcher sees each of these, or else it has no effect that one would need.
KERNEL, ALLOCATOR, VIEWER = r"(triton|cpp_fused)_\w+", r"empty_strided_(cuda|cpu)", "reinterpret_tensor"
UNDERSTOOD = re.compile(
    rf"{KERNEL}(\.run)?|{ALLOCATOR}|{VIEWER}|(torch\.ops|aten|extern_kernels|math)\.[\w.]+|assert_\w+|copy_if_misaligned"
    r"|get_raw_stream|torch\.cuda\.(_DeviceGuard|set_device)|device|max|min|args\.clear"
    r"|.+\.(copy_|zero_|view|sum|amax|amin|to|size|stride)"
)


class Watcher(torch_private.TorchDispatchMode):
    sees_all = True  # It becomes false before any code runs that it could not follow.

    def kernel(self, run: Any) -> Callable[..., None]:
        """Returns what takes the place of a function that launches one of Inductor's kernels."""
        raise NotImplementedError

    def stand_in(self, name: str, value: Any) -> Any:
        """Returns what takes the place of a global of Inductor's code."""
        if not re.fullmatch(KERNEL, name):
            return value
        return types.SimpleNamespace(run=self.kernel(value.run)) if hasattr(value, "run") else self.kernel(value)


@functools.cache
def _is_understood(code: types.CodeType) -> bool:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except OSError:  # Inductor's cache has been cleared.
        return False
    return all(UNDERSTOOD.fullmatch(ast.unparse(node.func)) for node in ast.walk(tree) if isinstance(node, ast.Call))


def watched(generated: Any) -> Boxed:
    """Takes a function that Inductor has written."""

    def call(values: list[Any]) -> Any:
        if not isinstance(watcher := torch_private.current_mode(), Watcher):
            return generated(values)
        if not (inspect.ismethod(generated) and _is_understood(code := generated.__code__)):
            watcher.sees_all = False
            return generated(values)
        names = generated.__func__.__globals__
        names = names | {name: watcher.stand_in(name, names[name]) for name in code.co_names if name in names}
        return types.FunctionType(code, names)(generated.__self__, values)

    return call
