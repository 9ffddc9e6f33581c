"""The ring of staged_ring.cuh: how registers and shared memory are divided, and how long a stage takes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from solutions.dense.staged_tile import Tile
from solutions.kernel import ceil_div
from solutions.machine import Machine

L1_BYTES = 256 << 10  # With shared memory, which takes one of these sizes.
CARVE_OUTS = tuple(kilobytes << 10 for kilobytes in (64, 100, 132, 164, 196, 228))
RESERVED_REGISTERS = 26  # ptxas keeps the operands of `wgmma` out of these.
LOADER_REGISTERS = 56  # For addresses alone.
LEAST_HELD_WORDS = 16
MOST_ALIKE = 16  # Tilings of one kind that get a full estimate.

Tiling = TypeVar("Tiling")


class Rates(NamedTuple):
    """In clocks of one multiprocessor. benchmarks/tune_tiles.py measures and fits them."""

    # Products: a factor on the tensor cores' own time, and the least for a `wgmma` and for 8 columns of `mma.sync`.
    tensor: float = 1.05
    least_product: float = 27.3
    narrow_product: float = 8.06
    # A consumer by itself: for each fragment, each batch of them, and each step whose cells span rows.
    rounding: float = 25.6
    swizzling: float = 1.7
    batch: float = 198
    scattered_step: float = 8.16
    # L1 and shared memory: 128 bytes read, and 128 bytes or a line written, through registers or directly.
    wavefront: float = 0.997
    copied: float = 1.37
    line: float = 1.15
    direct_copied: float = 1.83
    direct_line: float = 0.497
    # L2 and DRAM: a line, and 32 bytes.
    request: float = 0.712
    sector_read: float = 0.118
    sector_written: float = 0.877
    ragged_written: float = 1.11
    dram: float = 1.89
    part: float = 2.45
    # The loaders' instructions, the clocks of each, and their waits.
    task: float = 20.1
    direct_task: float = 74.9
    load: float = 3.86
    store: float = 5.05
    issue: float = 2.03
    latency: float = 1110
    l1_room: float = 1.26
    ring: float = 0.589
    # Once for each of these.
    stage: float = 493
    handover: float = 25
    item: float = 168
    output: float = 2.74
    relayed: float = 0.221
    block: float = 3270


RATES = Rates()


def norm(*limits: float) -> float:
    """Limits that are close to each other overlap imperfectly."""
    return sum(limit**4 for limit in limits) ** 0.25


class Products(NamedTuple):
    """Of one warpgroup in one stage."""

    fragments: int
    total: int
    columns: int
    batch: int
    narrow: bool = False

    @property
    def pieces(self) -> int:
        return self.columns // min(self.columns & -self.columns, 128)

    def tensor_clocks(self, r: Rates) -> float:
        if self.narrow:
            return self.total * self.columns / 8 * r.narrow_product
        return self.total * max(self.columns / 2, self.pieces * r.least_product) * r.tensor

    def rough_stage_clocks(self, consumers: int, loaded_vectors: float) -> float:
        """Without working a tile out."""
        reading = self.fragments * 16 + self.total * self.columns / 4
        return (
            norm(consumers * max(self.tensor_clocks(RATES), reading), loaded_vectors) + loaded_vectors / 4 + RATES.stage
        )


@dataclass(frozen=True)
class Ring:
    machine: Machine
    tiles: tuple[Tile, ...]
    weight_vectors: int
    consumers: int
    needed_registers: int  # By a consumer.
    other_bytes: int = 0  # Of shared memory.

    @cached_property
    def asynchronous(self) -> bool:
        return all(tile.asynchronous for tile in self.tiles)

    @cached_property
    def stage_vectors(self) -> int:
        return self.weight_vectors + sum(tile.size for tile in self.tiles)

    @cached_property
    def stages(self) -> int:
        """Loads into registers need room in L1 while they are under way."""
        fitting = [
            (room - self.other_bytes) // (16 * self.stage_vectors + 32)
            for room in (self.machine.shared_bytes, 163 << 10)
        ]
        return min(fitting[0], 8) if self.asynchronous else min(fitting[0], max(fitting[1], 2), 4)

    @property
    def teams(self) -> int:
        return 4 - self.consumers if self.stages > 2 else 1

    @property
    def team_threads(self) -> int:
        return 128 * (4 - self.consumers) // self.teams

    @cached_property
    def consumer_registers(self) -> int:
        loader = LOADER_REGISTERS if self.asynchronous else 104
        return max(ceil_div(self.needed_registers, 8), (512 - (4 - self.consumers) * loader) // self.consumers // 8) * 8

    @cached_property
    def loader_registers(self) -> int:
        return (512 - self.consumers * self.consumer_registers) // (4 - self.consumers)

    @property
    def fits(self) -> bool:
        least = LOADER_REGISTERS + LEAST_HELD_WORDS * (not self.asynchronous)
        return self.loader_registers >= least and self.stages >= 2

    def held(self, tile: Tile) -> int:
        return tile.held(self.team_threads, self.loader_registers - 38 - 6 * len(self.tiles))

    def stage_clocks(self, products: Products, r: Rates) -> float:
        tensor = products.tensor_clocks(r)
        reads = (
            products.fragments * 16 * self.tiles[0].conflicts + products.total * products.columns / 4
        ) * r.wavefront
        preparing = r.rounding * (self.tiles[0].itemsize == 4 and self.tiles[0].asynchronous) + r.swizzling * (
            self.tiles[0].width > 1
        )
        alone = (
            max(tensor, ceil_div(products.fragments, products.batch) * r.batch + products.fragments * preparing)
            + r.stage
        )
        shared, sectors = self.consumers * reads + self.weight_vectors / 8, self.weight_vectors / 2
        issue = trips = 0.0
        for tile in self.tiles:
            traffic = tile.traffic
            sectors += traffic.sectors + traffic.lines * r.request
            copied, line = (r.direct_copied, r.direct_line) if tile.asynchronous else (r.copied, r.line)
            shared += tile.size / 8 * copied + traffic.lines * line
            issue += (
                traffic.tasks * (r.direct_task if tile.asynchronous else 2 * r.task)
                + traffic.loads * r.load
                + traffic.stores * r.store
            )
            if not tile.asynchronous:
                carved = next(
                    size
                    for size in CARVE_OUTS
                    if size >= 16 * self.stages * self.stage_vectors or size == CARVE_OUTS[-1]
                )
                in_l1 = traffic.lines * 128 / ((L1_BYTES - carved) * r.l1_room)
                trips += max(ceil_div(tile.tasks, self.team_threads * self.held(tile)) / self.teams, in_l1)
        multiplying = norm(self.consumers * tensor, shared, alone)
        loading = norm(sectors * r.sector_read, issue * r.issue / (4 * (4 - self.consumers)) + trips * r.latency)
        return norm(multiplying, loading, r.ring * (multiplying + loading + r.latency) / self.stages) + r.handover

    def dram_clocks(self, elements: float, r: Rates) -> float:
        return elements * self.tiles[0].itemsize / 32 * r.dram / self.machine.multiprocessors

    def constants(self, products: Products) -> dict[str, int]:
        return {
            "kHopper": True,
            "kConsumers": self.consumers,
            "kConsumerRegisters": self.consumer_registers,
            "kTeams": self.teams,
            "kStages": self.stages,
            "kStageVectors": self.stage_vectors,
            "kColumns": products.columns,
            "kBatch": products.batch,
        }


def column_choices(channels: int) -> list[int]:
    """Widths that `Sums` can make, and that cover the channels in even blocks."""
    widths = (ceil_div(channels, ceil_div(channels, most)) for most in (32, 64, 128, 256))
    found = sorted({next(n for n in (8, 16, 32, 64, 96, 128, 192, 256) if n >= width) for width in widths})
    return [n for n in found if n >= min(found[-1] // 2, 64)]


def chunk_choices(channels: int, itemsize: int, most: int) -> list[int]:
    """Powers of two, up to the first that holds all the channels."""
    return [1 << n for n in range(min(math.ceil(math.log2(max(channels * itemsize / 16, 1))), most) + 1)]


def promising(
    tilings: Iterable[Tiling], rough_clocks: Callable[[Tiling], float], fits: Callable[[Tiling], bool]
) -> Iterator[Tiling]:
    """Of tilings that are alike in all that a rough estimate leaves out. A full one for each would take seconds."""
    return itertools.islice(filter(fits, sorted(tilings, key=rough_clocks)), MOST_ALIKE)
