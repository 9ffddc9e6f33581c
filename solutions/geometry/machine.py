"""What a plan needs to know of the device."""

import functools
import os
from typing import NamedTuple

import torch

from harness.build import dry_run

MMA_SYNC = "KERNELGAUGE_MMA_SYNC"
LEAST_SHARED_BYTES = 99 << 10  # That sm_86, sm_89 and sm_120 give a block.


class Machine(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # The most that one block may have.
    emulated: bool = False
    as_older: bool = False  # Whether it gets the plans of a GPU without `wgmma`, built for itself.

    @property
    def has_mma(self) -> bool:
        """Says whether it has the bfloat16 and TF32 products and `cp.async`."""
        return self.capability >= (8, 0)

    @property
    def has_wgmma(self) -> bool:
        return self.capability == (9, 0) and not self.as_older

    @property
    def warps_sharing_columns(self) -> int:
        """Counts the warps that one read of a product's columns from shared memory serves."""
        return 4 if self.has_wgmma else 1

    @property
    def overlaps_launches(self) -> bool:
        return self.capability >= (9, 0) and not self.as_older

    def blocks_fitting(self, shared_bytes: int) -> int:
        """Counts the blocks that can share a multiprocessor's memory. Each gives 1 KB to the system."""
        return (self.shared_bytes + 1024) // (shared_bytes + 1024)


# Few multiprocessors, so that small inputs make the blocks of persistent kernels loop.
EMULATED = Machine((9, 0), 3, 227 << 10, emulated=True)


def _as_asked(machine: Machine) -> Machine:
    older = machine._replace(shared_bytes=min(machine.shared_bytes, LEAST_SHARED_BYTES), as_older=True)
    return older if MMA_SYNC in os.environ else machine


@functools.cache
def machine_of(device: torch.device) -> Machine:
    if device.type == "cpu":
        return _as_asked(Machine(*dry_run.current.gpu) if dry_run.current else EMULATED)
    if device.type != "cuda":
        raise ValueError(f"input must be on a CUDA device or the CPU, but is on {device}")
    return _as_asked(Machine(*dry_run.Gpu.of(torch.cuda.get_device_properties(device))))
