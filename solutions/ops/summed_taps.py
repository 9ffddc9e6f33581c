"""The operator that makes the weights of a convolution which has an average folded into its taps."""

from collections.abc import Sequence
from typing import Any

import torch

from harness.build import NoCompiler
from solutions.geometry import Layout, Machine, dense, machine_of
from solutions.geometry.averaging import FoldedAxis
from solutions.ops import library, stand_ins
from solutions.runtime import Operands, Plan
from solutions.runtime.cache import bound
from solutions.runtime.kernel import Kernel
from solutions.runtime.structs import Call, Tensor

FIELDS = "first", "count", "step", "scale"
Table = Sequence[int]  # It holds those fields for each new tap of one axis.


def tables_of(axes: Sequence[FoldedAxis]) -> list[list[int]]:
    """Returns the tables of d, h and w. A tap that meets a mean of the input is scaled to meet the sum."""

    def table(axis: FoldedAxis) -> list[int]:
        scales = map(len, axis.sources) if axis.sources else [1] * len(axis.taps)
        return [n for taps, by in zip(axis.taps, scales, strict=True) for n in (taps.start, len(taps), taps.step, by)]

    return [table(axis) for axis in (*[FoldedAxis([range(1)])] * (3 - len(axes)), *axes)]


def _size(given: Sequence[int], tables: Sequence[Table]) -> tuple[int, ...]:
    return *given[:2], *(len(table) // len(FIELDS) for table in tables[5 - len(given) :])


def plan(weight: Layout, dtype: torch.dtype, machine: Machine, tables: Sequence[Table]) -> Plan:
    def axis(table: Table) -> dict[str, Any]:
        columns = {name: tuple(table[place :: len(FIELDS)]) for place, name in enumerate(FIELDS)}
        return {"kSize": len(table) // len(FIELDS), **columns}

    sides = weight.as_volume(), dense(_size(weight.size, tables), False).as_volume()
    call = Call(Tensor.of(sides[0]), Tensor.of(sides[1]), machine.multiprocessors)
    constants = dict(zip("DHW", map(axis, tables), strict=True))
    return Plan("kernels/dense/summed_taps.cu", dtype, machine, constants, None, call=call)


def _bind(tensors: Sequence[torch.Tensor], tables: Sequence[Table]) -> Kernel:
    return Kernel(plan(Layout.of(tensors[0]), tensors[0].dtype, machine_of(tensors[0].device), tables))


def _empty(weight: torch.Tensor, *tables: Table) -> torch.Tensor:
    return weight.new_empty(_size(weight.shape, tables), dtype=torch.float32)


def _by_pytorch(weight: torch.Tensor, tables: Sequence[Table]) -> torch.Tensor:
    for dim, table in enumerate(tables[5 - weight.dim() :], 2):
        rows = (table[place : place + len(FIELDS)] for place in range(0, len(table), len(FIELDS)))
        taps = weight.movedim(dim, 0)
        weight = torch.stack([taps[first::step][:count].sum(0) * scale for first, count, step, scale in rows], dim)
    return weight


def _run(weight: torch.Tensor, *tables: Table) -> torch.Tensor:
    summed = _empty(weight, *tables)
    try:
        bound(_bind, [weight], [*map(tuple, tables)]).launch(Operands(weight, summed))
    except NoCompiler as missing:
        stand_ins.allow(missing)
        summed.copy_(_by_pytorch(weight.float(), tables))
    return summed


SUMMED_TAPS = library.define("summed_taps", "(Tensor weight, int[] d, int[] h, int[] w) -> Tensor", _run, _empty)
