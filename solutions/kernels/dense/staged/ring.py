"""The ring of ring.cuh: how registers and shared memory are divided, and how long a stage takes."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, Protocol, TypeVar

from solutions.geometry import Machine, ceil_div, even_share
from solutions.kernels.dense.staged.tile import Tile
from solutions.runtime import Rates, constants_of, norm

L1_BYTES = 256 << 10  # With shared memory, which takes one of these sizes.
CARVE_OUTS = tuple(kilobytes << 10 for kilobytes in (64, 100, 132, 164, 196, 228))
RESERVED_REGISTERS = 26  # ptxas keeps the operands of `wgmma` out of these.
WARP_REGISTERS = 24  # With `mma.sync`, for the columns, the addresses and the counters.
LOADER_REGISTERS = 56  # For addresses alone.
LEAST_HELD_WORDS = 16
MOST_STAGES = 8
WIDTHS, WIDEST_PRODUCT = (8, 16, 32, 64, 96, 128, 192, 256), 160  # The columns of a tile, and of one product.
OPERAND_TRIP = 0.3  # The wait for a prologue's operands, which come from L2, as a share of that for the source.
MOST_ALIKE = 16  # Tilings of one kind that get a full estimate.


class Loaded(Protocol):
    """What the loaders put into a stage, beside the weights. Its size is in vectors."""

    @property
    def size(self) -> int: ...

    @property
    def asynchronous(self) -> bool: ...


Kind = TypeVar("Kind", bound=Loaded)
Tiling = TypeVar("Tiling")


class Products(NamedTuple):
    """What one warpgroup multiplies in one stage."""

    fragments: int
    total: int
    columns: int
    batch: int
    narrow: bool = False
    sharing: int = 0  # Without `wgmma`, the products for which a warp reads their columns once.

    @property
    def pieces(self) -> int:
        """Counts the products that one tile is cut into, as `kProductColumns` does."""
        return 1 if self.columns <= WIDEST_PRODUCT else self.columns // 64 if self.columns % 128 == 64 else 2

    def tensor_clocks(self, r: Rates) -> float:
        if self.narrow or self.sharing:
            return self.total * self.columns / 8 * r.narrow_product
        return self.total * max(self.columns / 2, self.pieces * r.least_product) * r.tensor

    @property
    def column_reads(self) -> float:
        """Counts reads of 128 bytes."""
        return self.total * self.columns / (self.sharing or 4)

    def rough_stage_clocks(self, consumers: int, loaded_vectors: float, r: Rates) -> float:
        """Estimates a stage without working its tile out."""
        reading = self.fragments * 16 + self.column_reads
        return norm(consumers * max(self.tensor_clocks(r), reading), loaded_vectors) + loaded_vectors / 4 + r.stage


@dataclass(frozen=True)
class Ring(Generic[Kind]):
    machine: Machine
    tiles: tuple[Kind, ...]
    weight_vectors: int
    consumers: int
    needed_registers: int  # By a consumer.
    other_bytes: int = 0  # Of shared memory.
    senders: int = 0  # Warpgroups that neither multiply nor load.
    sender_registers: int = 0  # If they need more than a loader.
    stash_vectors: int = 0  # What a stage holds behind its tiles.
    mapping_registers: int = 0  # Those that a loader needs if a tensor map brings the tile, or else 0.

    @property
    def loaders(self) -> int:
        crowded = not self.machine.has_wgmma and self.needed_registers > 128
        return 1 if crowded else 4 - self.consumers - self.senders

    @cached_property
    def asynchronous(self) -> bool:
        return all(tile.asynchronous for tile in self.tiles)

    @cached_property
    def stage_vectors(self) -> int:
        return self.weight_vectors + sum(tile.size for tile in self.tiles) + self.stash_vectors

    @cached_property
    def stages(self) -> int:
        """Loads into registers need room in L1 while they are under way."""
        rooms = self.machine.shared_bytes, 163 << 10
        fitting = [(room - self.other_bytes) // (16 * self.stage_vectors + 32) for room in rooms]
        return min(fitting[0], MOST_STAGES) if self.asynchronous else min(fitting[0], max(fitting[1], 2), 4)

    @property
    def teams(self) -> int:
        return self.loaders if self.stages > 2 and not self.mapping_registers else 1

    @property
    def team_threads(self) -> int:
        return 128 * self.loaders // self.teams

    @cached_property
    def consumer_registers(self) -> int:
        if not self.machine.has_wgmma:
            return 512 // (self.consumers + self.loaders) // 8 * 8
        loader = self.mapping_registers or (LOADER_REGISTERS if self.asynchronous else 104)
        left = 512 - self.loaders * loader - self.senders * max(loader, self.sender_registers)
        return max(ceil_div(self.needed_registers, 8), left // self.consumers // 8) * 8

    @cached_property
    def loader_registers(self) -> int:
        if not self.machine.has_wgmma:
            return self.consumer_registers
        return (512 - self.consumers * self.consumer_registers) // (4 - self.consumers)

    @property
    def fits(self) -> bool:
        least = self.mapping_registers or LOADER_REGISTERS + LEAST_HELD_WORDS * (not self.asynchronous)
        return self.loader_registers >= least and self.consumer_registers >= self.needed_registers and self.stages >= 2

    def held(self, tile: Tile) -> int:
        return tile.held(self.team_threads, self.loader_registers - 38 - 6 * len(self.tiles))

    def stage_clocks(self: "Ring[Tile]", products: Products, r: Rates, weight_width: int = 0) -> float:
        """`weight_width` counts the vectors in a row of the weights' boxes, if a tensor map brings them."""
        tensor = products.tensor_clocks(r)
        first = self.tiles[0]
        reads = (products.fragments * 16 * first.conflicts + products.column_reads) * r.wavefront
        preparing = r.rounding * first.is_unrounded + r.swizzling * (first.width > 1)
        batches = ceil_div(products.fragments, products.batch)
        alone = max(tensor, batches * r.batch + products.fragments * preparing)
        alone += r.mapped_stage if first.mapped else r.stage
        shared, sectors = self.consumers * reads + self.weight_vectors / 8, self.weight_vectors / 2
        issue = trips = entering = 0.0
        boxes = self.weight_vectors * (r.filter_row / weight_width if weight_width else 0)
        for tile in self.tiles:
            traffic = tile.traffic
            sectors += traffic.sectors + traffic.lines * r.request
            if tile.mapped:
                shared += tile.size / 8 * (r.mapped_copied + 2 * r.wavefront * bool(tile.prologue))
                row = r.box_row + r.box_step * (tile.box[2][1] > 1) + r.box_stride * (tile.cuts[2].cell_pitch > 1)
                boxes += tile.size * row / tile.width + (tile.size + self.weight_vectors) * r.box_vector
                if tile.prologue:
                    own = traffic.tasks * r.entering_task + tile.entering_instructions(self.held(tile))
                    entering += own * r.entering_issue / min(4 * self.loaders - 1, 4) + r.entering_wait
                continue
            copied, line = (r.direct_copied, r.direct_line) if tile.asynchronous else (r.copied, r.line)
            shared += tile.size / 8 * copied + traffic.lines * line
            task = r.direct_task if tile.asynchronous else 2 * r.task
            issue += traffic.tasks * task + traffic.loads * r.load + traffic.stores * r.store
            if not tile.asynchronous:
                held = self.held(tile)
                issue += tile.entering_instructions(held)
                carved = next((n for n in CARVE_OUTS if n >= 16 * self.stages * self.stage_vectors), CARVE_OUTS[-1])
                in_l1 = traffic.lines * 128 / ((L1_BYTES - carved) * r.l1_room)
                rounds = ceil_div(tile.tasks, self.team_threads * held) / self.teams
                trips += max(rounds, in_l1) + rounds * OPERAND_TRIP * bool(tile.operand_registers)
        multiplying = norm(self.consumers * tensor, shared, alone)
        loading = norm(
            sectors * r.sector_read, issue * r.issue / (4 * self.loaders) + trips * r.latency, boxes, entering
        )
        ring = r.mapped_ring + r.entering_ring * bool(first.prologue) if first.mapped else r.ring
        crowding = entering * r.entering_share
        return (
            norm(multiplying + crowding, loading, ring * (multiplying + loading + r.latency) / self.stages) + r.handover
        )

    def dram_clocks(self, nbytes: int, r: Rates) -> float:
        return nbytes / 32 * r.dram / self.machine.multiprocessors

    def constants(self, products: Products) -> dict[str, int]:
        own = constants_of(self, "consumers consumer_registers loaders teams stages stage_vectors")
        return own | constants_of(products, "columns batch")


def column_choices(channels: int, usable: Collection[int] = WIDTHS) -> list[int]:
    """Lists those of the usable widths that cover the channels in even blocks."""
    widths = (even_share(channels, most) for most in (32, 64, 128, 256))
    found = sorted({min(n for n in usable if n >= width) for width in widths})
    return [n for n in found if n >= min(found[-1] // 2, 64)]


def chunk_choices(channels: int, itemsize: int, most: int) -> list[int]:
    """Lists the powers of two, up to the first that holds all the channels."""
    return [1 << n for n in range(min(math.ceil(math.log2(max(channels * itemsize / 16, 1))), most) + 1)]


def promising(
    tilings: Iterable[Tiling], rough_clocks: Callable[[Tiling], float], fits: Callable[[Tiling], bool]
) -> Iterator[Tiling]:
    """Keeps the best few of tilings that differ only in what a rough estimate sees. Full ones would take seconds."""
    return itertools.islice(filter(fits, sorted(tilings, key=rough_clocks)), MOST_ALIKE)
