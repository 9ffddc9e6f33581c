"""Works out how many of a kernel's warps fit on a multiprocessor at once."""

from typing import NamedTuple

from harness.device import driver

WARP, PARTITIONS = 32, 4  # A warp's registers all lie in one of the multiprocessor's partitions.
REGISTER_UNIT, SHARED_UNIT = 256, 128  # A warp's registers and a block's bytes are handed out in these steps.


def _units(amount: int, unit: int) -> int:
    return -(-amount // unit)


class Multiprocessor(NamedTuple):
    threads: int
    blocks: int
    registers: int
    shared_bytes: int
    reserved_bytes: int  # Of shared memory, which the driver takes for each block.

    @classmethod
    def current(cls) -> "Multiprocessor":
        return cls(*(driver.create("cuDeviceGetAttribute", attribute, 0) for attribute in (39, 106, 82, 81, 111)))

    def occupancy(self, threads: int, registers: int, shared_bytes: int) -> tuple[float, str]:
        """Returns the share of the warps that such blocks can fill, and the resource that keeps one more block out."""
        warps, most_warps = _units(threads, WARP), self.threads // WARP
        register_units = _units(max(registers, 1) * WARP, REGISTER_UNIT)
        shared_units = _units(max(shared_bytes + self.reserved_bytes, 1), SHARED_UNIT)
        blocks = {
            "threads": most_warps // warps,
            "blocks": self.blocks,
            "registers": self.registers // PARTITIONS // REGISTER_UNIT // register_units * PARTITIONS // warps,
            "shared memory": self.shared_bytes // SHARED_UNIT // shared_units,
        }
        limit = min(blocks, key=blocks.__getitem__)
        return blocks[limit] * warps / most_warps, limit
