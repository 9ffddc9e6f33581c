"""Lets a file import a helper beside it whose name is also that of a standard or an installed module."""

import builtins
import importlib.machinery
import sys
import types
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from harness.build.cache import digest


def shadowed(path: Path, files: Mapping[Path, bytes]) -> set[str]:
    """Names the helpers among `files` that another module would hide. A neighbouring solution is no helper."""
    folder, names = path.parent.resolve(), set()
    for file, text in files.items():
        if file.suffix == ".py" and file.is_relative_to(folder) and file != path.resolve() and b"ModelNew" not in text:
            names.add(file.relative_to(folder).parts[0].removesuffix(".py"))

    def is_taken(name: str) -> bool:
        spec = importlib.machinery.PathFinder.find_spec(name)
        elsewhere = spec and spec.origin and not Path(spec.origin).resolve().is_relative_to(folder)
        return name in sys.stdlib_module_names or bool(elsewhere)

    return set(filter(is_taken, names - {"reference"}))


def prefer(names: Collection[str], folder: Path) -> None:
    """Makes the files in `folder` import these names from there, as modules of a package that no other code names."""
    prefix = f"kernelgauge_helpers_{digest(folder)[:8]}"
    package = sys.modules[prefix] = types.ModuleType(prefix)
    package.__path__, usual = [str(folder)], builtins.__import__

    def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        if not level and top in names:
            file = Path((globals or {}).get("__file__") or "/")
            # A helper that imports its own name wants the other module.
            if file.is_relative_to(folder) and "site-packages" not in file.parts and file != folder / f"{top}.py":
                found = usual(f"{prefix}.{name}", globals, locals, fromlist, 0)
                return found if fromlist else sys.modules[f"{prefix}.{top}"]
        return usual(name, globals, locals, fromlist, level)

    builtins.__import__ = import_
