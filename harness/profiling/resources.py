"""Reads what each kernel takes of a multiprocessor, from the profiler's trace and from the kernel's binary."""

import contextlib
import math
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from harness.profiling.occupancy import Multiprocessor
from harness.record import NAME_LENGTH, Resources

_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)")
LEAST_REGISTERS = 16  # The profiler reports this many for a kernel whose binary asks for fewer.


def recorded_name(symbol: str) -> str:
    """Returns the name that the profiler gives a kernel, as a record holds it."""
    return torch._C._demangle(symbol)[:NAME_LENGTH]


def usage_listing(binaries: Iterable[Path]) -> str:
    """Asks cuobjdump. Few toolkits from wheels have one, but torch's builds for CUDA bring Triton, which does."""
    listing = ""
    with contextlib.suppress(ImportError, RuntimeError, OSError):
        from triton import knobs

        for binary in binaries:
            command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", str(binary)]
            listing += subprocess.run(command, capture_output=True, errors="replace", check=False).stdout
    return listing


def by_kernel(trace: Mapping[str, Any], listing: str, multiprocessor: Multiprocessor) -> dict[str, Resources]:
    """Describes each kernel's longest launch in a trace of Chrome's format."""
    local = defaultdict(set)  # Triton's variants of a kernel share its name, so their registers tell them apart.
    for symbol, registers, stack, further in _USAGE.findall(listing):
        local[recorded_name(symbol), max(int(registers), LEAST_REGISTERS)].add(int(stack) + int(further))
    found = {}
    for event in sorted((e for e in trace["traceEvents"] if e.get("cat") == "kernel"), key=lambda e: e["dur"]):
        name, launch = event["name"][:NAME_LENGTH], event["args"]
        registers, shared, threads = launch["registers per thread"], launch["shared memory"], math.prod(launch["block"])
        spills = min(local[name, registers]) if len(local[name, registers]) == 1 else None
        occupancy, limit = multiprocessor.occupancy(threads, registers, shared)
        found[name] = Resources(math.prod(launch["grid"]), threads, registers, spills, shared, occupancy, limit)
    return found
