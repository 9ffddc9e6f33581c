"""Reports the files that a solution reads, so that a resumed batch can tell whether its verdict still holds."""

import contextlib
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from harness.build.cache import cache_root
from harness.build.journal import JOURNAL
from harness.problem.locate import ROOT
from harness.runner.replies import UsedFile

_SOURCES = (".py", ".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp", ".inc", ".ptx", ".so")


def report_files(solution: Path, send: Callable[[UsedFile], None]) -> None:
    """Reports the inputs of its builds, the files that it opens in its folder, and the sources that it opens."""
    standard, seen = f"{sysconfig.get_path('stdlib')}/", set[UsedFile]()
    packages = (*site.getsitepackages(), site.getusersitepackages(), f"{ROOT}/harness", str(cache_root()))
    installed = tuple(f"{spelled(folder)}/" for folder in packages for spelled in (os.fspath, os.path.realpath))
    folder = f"{solution.parent.resolve()}/"

    def report(file: UsedFile) -> None:
        if file not in seen:
            seen.add(file)
            send(file)

    def is_solutions_call() -> bool:
        """Says whether the nearest caller outside the standard library is no installed package."""
        frame: Any = sys._getframe(2)
        while frame:
            name = frame.f_code.co_filename
            if name.startswith(installed) or not name.startswith((standard, "<frozen")):
                return not name.startswith(installed)
            frame = frame.f_back
        return False

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "ctypes.dlopen") and isinstance(arguments[0], str | bytes | os.PathLike):
            with contextlib.suppress(ValueError):
                path = os.fsdecode(arguments[0])
                written = event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
                if "__pycache__" in path or ".pyc" in path:
                    path = "" if written else importlib.util.source_from_cache(path)
                if not path or (path := os.path.realpath(path)).startswith((*installed, standard)):
                    return
                if path.startswith(folder) or (path.endswith(_SOURCES) and (written or is_solutions_call())):
                    report(UsedFile(path, written))

    def note_inputs(paths: Iterable[Path]) -> None:
        for path in map(os.path.realpath, paths):
            if not path.startswith(f"{ROOT}/harness/"):
                report(UsedFile(path, written=False))

    JOURNAL.note_inputs = note_inputs
    sys.addaudithook(on_event)
