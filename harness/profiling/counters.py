"""Reads the counters in Nsight Compute's output, and says what bounds a kernel."""

import csv
import math
import re

from harness.profiling.resources import recorded_name
from harness.record import Counters

DURATION = "gpu__time_duration.sum"
METRICS = {
    "compute_share": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "memory_share": "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed",
    "dram_share": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "l2_share": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "l2_hit_rate": "lts__t_sector_hit_rate.pct",
    "achieved_occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "waves": "launch__waves_per_multiprocessor",
}
FLAGS = [
    *("--csv", "--page", "raw", "--print-units", "base", "--print-kernel-base", "mangled"),
    *("--metrics", ",".join([DURATION, *METRICS.values()])),
]
BUSY = 0.6  # Where no unit reaches this share of its peak, the kernel mostly waits.
NEAR = 0.05  # `memory_share` is that of the busiest part of the memory system, which is the one this near to it.


def _bound(value: dict[str, float]) -> str:
    compute, memory, dram = value["compute_share"], value["memory_share"], value["dram_share"]
    if max(compute, memory) < BUSY:
        idle = f"arithmetic is at {compute:.0%} of its peak and memory at {memory:.0%}"
        if value["waves"] < 1:
            return f"It is bound by its grid, which fills only {value['waves']:.0%} of the GPU: {idle}."
        return f"It is bound by latency: {idle}, with {value['achieved_occupancy']:.0%} of the warps resident."
    if compute > memory:
        return f"It is bound by its instructions, which keep the multiprocessors at {compute:.0%} of their peak."
    if dram >= memory - NEAR:
        return f"It is bound by DRAM, which it keeps at {dram:.0%} of its bandwidth."
    if value["l2_share"] >= memory - NEAR:
        return f"It is bound by the L2 cache, at {value['l2_share']:.0%} of its peak, while DRAM is at {dram:.0%}."
    conflicts = f"{value['bank_conflicts']:,.0f} bank conflicts"
    return f"It is bound by the L1 cache and shared memory, at {memory:.0%} of their peak, with {conflicts}."


def _number(text: str | None) -> float:
    try:
        return float((text or "").replace(",", ""))
    except ValueError:
        return math.nan


def by_kernel(output: str) -> dict[str, Counters]:
    """Describes each kernel's longest launch. One that lacks a counter is left out."""
    units, *launches = [*csv.DictReader(line for line in output.splitlines() if line.startswith('"'))] or [{}]
    found = {}
    for launch in sorted(launches, key=lambda each: _number(each.get(DURATION))):
        value = {
            name: _number(launch.get(metric)) / (100 if units.get(metric) == "%" else 1)
            for name, metric in METRICS.items()
        }
        if all(map(math.isfinite, value.values())):
            found[recorded_name(launch["Kernel Name"])] = Counters(**value, bound=_bound(value))
    return found


def complaint(output: str) -> str:
    """Returns ncu's own errors and warnings."""
    return " ".join(dict.fromkeys(re.findall(r"^==(?:ERROR|WARNING)== *(.*)", output, re.MULTILINE)))[:500]
