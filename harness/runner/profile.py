"""Lists the kernels of one call, and tells the solution's own from those of PyTorch and its libraries."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.autograd import profiler

from harness.build.journal import JOURNAL
from harness.record import KernelTime


def _defined_by_solution(name: str, texts: list[bytes]) -> bool:
    """Says whether every part of the kernel's name is in one binary that the solution built, or in its source."""
    head = re.split(r"[<(]", name.replace("(anonymous namespace)::", ""))[0].split()
    parts = head[-1].encode().split(b"::") if head and head[0] not in ("Memcpy", "Memset") else []
    return bool(parts) and any(all(part in text for part in parts) for text in texts)


def _own_texts(source: Path) -> list[bytes]:
    files = {source, *(extension.path for extension in JOURNAL.loaded), *_helper_files(source)}
    return [file.read_bytes() for file in files if file.is_file()]


def _helper_files(source: Path) -> Iterator[Path]:
    """Yields the modules and libraries loaded from beside the solution, but not from an environment kept there."""
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.startswith(f"{source.parent}/") and "site-packages" not in file:
            yield Path(file)


@contextlib.contextmanager
def profiled(source: Path, device: torch.device) -> Iterator[list[KernelTime]]:
    """Yields a list that is filled with the kernels on leaving. On a CPU it gets PyTorch's operators."""
    rows: list[KernelTime] = []
    on_gpu = device.type == "cuda"
    with profiler.profile(use_device="cuda" if on_gpu else None, use_kineto=True) as session:
        yield rows
    events = session.kineto_results.events()
    if on_gpu:
        # A kernel that a built-in operator launched is never the solution's, whatever its name.
        operators = {event.correlation_id() for event in events if event.name().startswith("aten::")}
        texts = _own_texts(source)
        launches = [
            (e.name(), e.duration_ns() / 1e6, e.linked_correlation_id() not in operators)
            for e in events
            if e.device_type() == torch.autograd.DeviceType.CUDA and not e.is_user_annotation()
        ]
    else:
        texts = []
        launches = [(event.name, event.self_cpu_time_total / 1e3, False) for event in session.function_events]
    totals: dict[tuple[str, bool], list[float]] = {}
    for name, time_ms, direct in launches:
        totals.setdefault((name, direct), []).append(time_ms)
    for (name, direct), times in sorted(totals.items(), key=lambda item: -sum(item[1]))[:200]:
        custom = direct and _defined_by_solution(name, texts)
        rows.append(KernelTime(name[:300], len(times), sum(times), custom))
