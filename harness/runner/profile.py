"""Lists the kernels of one call, and tells the solution's own from those of PyTorch and of this project."""

import contextlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.autograd import profiler

from harness.build.journal import JOURNAL
from harness.problem import ownership
from harness.problem.kernels import languages_of
from harness.problem.languages import Language
from harness.profiling import resources
from harness.profiling.occupancy import Multiprocessor
from harness.record import NAME_LENGTH, KernelTime, Resources
from harness.runner import triton_builds


def _names(text: bytes, function: str) -> bool:
    return all(part in text for part in function.encode().split(b"::"))


def _defines_in_python(text: bytes, name: bytes) -> bool:
    return bool(re.search(rb"\bdef\s+%s\s*\(" % re.escape(name), text))


def _defines(text: bytes, function: str) -> bool:
    """Looks for the kernel's mangled name, which a binary holds, or for its definition in Python."""
    name = function.rpartition("::")[2].encode()
    return b"%d%s" % (len(name), name) in text or _defines_in_python(text, name)


def is_own(function: str, own: list[bytes], borrowed: list[bytes]) -> bool:
    """Says whether the solution's binaries or sources name a kernel. If borrowed ones define it, they must too."""
    test = _defines if any(_defines(text, function) for text in borrowed) else _names
    return bool(function) and any(test(text, function) for text in own)


def is_generated(kernel: str, languages: list[Language], own: list[bytes]) -> bool:
    """Says whether one of these languages has made the kernel from a function of the solution's, under another name."""
    functions = [function for language in languages for function in language.functions(kernel)]
    functions += filter(None, [triton_builds.renamed.get(kernel)])
    return any(_defines_in_python(text, function.encode()) for function in functions for text in own)


def texts_of(source: Path) -> tuple[list[bytes], list[bytes]]:
    """Reads the solution's binaries and sources, and those of the project whose kernels it may only have borrowed."""
    own, borrowed = ({each.path for each in kind} for kind in ownership.extensions_of(source))
    own |= {source, *(file for file in _helper_files(source) if not ownership.is_borrowed(file, source))}
    borrowed |= {file for file in ownership.bundled_solutions() if ownership.is_borrowed(file, source)}
    return list(_read(own)), list(_read(borrowed))


def _read(files: set[Path]) -> Iterator[bytes]:
    """A confined solution cannot open the bundled ones, and so cannot have borrowed from them."""
    for file in files:
        with contextlib.suppress(OSError):
            yield file.read_bytes()


def _helper_files(source: Path) -> Iterator[Path]:
    """Yields the modules and libraries loaded from beside the solution, but not from an environment kept there."""
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.startswith(f"{source.parent}/") and "site-packages" not in file:
            yield Path(file)


def _resources(session: profiler.profile) -> dict[str, Resources]:
    with tempfile.TemporaryDirectory() as folder:
        session.export_chrome_trace(str(path := Path(folder, "trace.json")))
        trace = json.loads(path.read_text(errors="replace"), strict=False)
    listing = resources.usage_listing([*(extension.path for extension in JOURNAL.loaded), *triton_builds.binaries])
    return resources.by_kernel(trace, listing, Multiprocessor.current())


@contextlib.contextmanager
def profiled(source: Path, device: torch.device, with_resources: bool) -> Iterator[list[KernelTime]]:
    """Yields a list that is filled with the kernels on leaving. On a CPU it gets PyTorch's operators."""
    rows: list[KernelTime] = []
    on_gpu = device.type == "cuda"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler's own lines would pass for the solution's output.
    with profiler.profile(use_device="cuda" if on_gpu else None, use_kineto=True) as session:
        yield rows
    events = session.kineto_results.events()
    if on_gpu:
        # A kernel that a built-in operator launched is never the solution's, whatever its name.
        operators = {event.correlation_id() for event in events if event.name().startswith("aten::")}
        texts = texts_of(source)
        launches = [
            (e.name(), e.duration_ns() / 1e6, e.linked_correlation_id() not in operators)
            for e in events
            if e.device_type() == torch.autograd.DeviceType.CUDA and not e.is_user_annotation()
        ]
    else:
        texts = [], []
        launches = [(event.name, event.self_cpu_time_total / 1e3, False) for event in session.function_events]
    languages = languages_of(source)
    totals: dict[tuple[str, bool], list[float]] = {}
    for name, time_ms, direct in launches:
        totals.setdefault((name, direct), []).append(time_ms)
    for (name, direct), times in sorted(totals.items(), key=lambda item: -sum(item[1]))[:200]:
        rows.append(row := KernelTime(name[:NAME_LENGTH], len(times), sum(times), custom=False))
        row.custom = direct and (is_own(row.function, *texts) or is_generated(name, languages, texts[0]))
    if with_resources and (own := [row for row in rows if row.custom]):
        # A trace that cannot be read is no fault of the solution's.
        with contextlib.suppress(OSError, ValueError, KeyError):
            found = _resources(session)
            for row in own:
                row.resources = found.get(row.name)
