"""Writes chains as the struct `Fused`, which visitor.cuh calls.

A chain runs over a thread's tile in stages, and a new one starts after each reduction across channels. Within a stage
the outer loop takes the channels, so what depends on the channel alone is worked out once.
"""

import ctypes
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from solutions.epilogue.chain import ACROSS, TOTAL_WORDS, WORDS, Chain, Strided
from solutions.epilogue.operations import OPERATIONS
from solutions.runtime.plan import C_TYPES

HEADERS = "access", "running"
LAYER = "layer"  # The kind of pool that stands for a second pointwise layer.
ELEMENTS = C_TYPES | {torch.bool: "bool"}
WITHOUT_PRODUCT = "add", "sub", "maximum", "minimum", "as_bfloat16", "as_float16"
CELLS, CHANNELS = (
    f"#pragma unroll\nfor (int {i} = 0; {i} < Tile::k{n}; ++{i}) {{" for i, n in (("i", "Cells"), ("j", "Channels"))
)


def _literal(number: float) -> str:
    rounded = ctypes.c_float(number).value
    special = '__builtin_nanf("")' if math.isnan(rounded) else f"({'-' * (rounded < 0)}__builtin_huge_valf())"
    return f"({rounded!r}f)" if math.isfinite(rounded) else special


def _kind(name: str) -> str:
    return f"Of{name.title()}"


class _Writer:
    """The chain's tensors start at index `first`: its operands, its outputs, and its totals."""

    def __init__(self, chain: Chain, first: int = 0, target: Strided | None = None, enters: bool = False) -> None:
        self.chain, self.steps, self.first, self.target = chain, chain.steps, first, target
        self.by_cell, self.by_channel = zip(*chain.variation(), strict=True)
        self.readers = Counter([*(index for step in chain.steps for index in step.inputs), *chain.results])
        self.queued = list(range(len(chain.operands))) if enters else chain.operands_like(target)
        self.stages: list[int] = []
        for step in chain.steps:
            self.stages.append(max((self.stages[i] for i in step.inputs), default=0) + (step.operation in ACROSS))

    def name(self, index: int) -> str:
        step, per_cell = self.steps[index], self.by_cell[index] and not self.by_channel[index]
        return _literal(step.number) if step.operation == "constant" else f"v{index}" + "[i]" * per_cell

    def access(self, tensor: Strided, operand: int | None = None) -> str:
        axes = zip(tensor.layout.size, tensor.layout.stride, strict=True)
        pitches = ["kNone" if size == 1 else "kUnit" if stride == 1 else "kAny" for size, stride in axes]
        given = [ELEMENTS[tensor.dtype], *pitches, int(tensor.has_vectors_of(self.target))]
        given += [self.queued.index(operand)] if operand in self.queued else []
        return f"Access<{', '.join(map(str, given))}>"

    def site(self, index: int) -> str:
        return f"t, {'i' if self.by_cell[index] else 0}, {'j' if self.by_channel[index] else 0}"

    def expression(self, index: int) -> str:
        operation, inputs, number = self.steps[index]
        if operation == "operand":
            tensor = self.chain.operands[int(number)]
            return f"{self.access(tensor, int(number))}::load(tensors[{self.first + int(number)}], {self.site(index)})"
        if operation == "word":
            return f"t.part({int(number)})"
        if operation == "inside":
            return "t.cells[i].real && t.channel(j).real"
        if operation in ACROSS:
            return f"own{index}[i]"
        if operation in ("as_bfloat16", "as_float16") and inputs == (0,):
            return OPERATIONS[operation].code.replace("rounded", "rounded_sum").format("t, v0")
        if operation in ("add", "sub") and any(map(self.must_round, inputs)):
            return f"__f{operation}_rn({', '.join(map(self.name, inputs))})"
        return OPERATIONS[operation].code.format(*map(self.name, inputs))

    def must_round(self, index: int, shared: bool = False) -> bool:
        """Says whether the step may end in a product that others see rounded, which a sum must then not absorb."""
        operation, inputs, _ = self.steps[index]
        shared = shared or self.readers[index] > 1 or operation == "as_float32"
        if operation in ("as_float32", "neg"):
            return self.must_round(inputs[0], shared)
        return shared and operation in OPERATIONS and operation not in WITHOUT_PRODUCT

    def define(self, indices: Sequence[int], by_cell: bool, by_channel: bool) -> Iterator[str]:
        for index in indices:
            if (self.by_cell[index], self.by_channel[index], True) == (by_cell, by_channel, self.is_computed(index)):
                value = self.expression(index)
                in_array = by_cell and not by_channel
                yield f"float v{index}[Tile::kCells];\n{CELLS} v{index}[i] = {value}; }}" if in_array else ""
                yield "" if in_array else f"const float v{index} = {value};"

    def is_computed(self, index: int) -> bool:
        return self.steps[index].operation not in ("constant", "value", WORDS)

    def prefetches(self) -> Iterator[str]:
        """An operand with a value for each of the chain's comes from DRAM, and so do those of a finish."""
        for place, tensor in enumerate(self.chain.operands, self.first):
            if tensor.is_large or any(step.operation == "word" for step in self.steps):
                yield f"{self.access(tensor)}::prefetch(tensors[{place}], t);"

    def stores(self, by_channel: bool) -> Iterator[str]:
        for place, (index, tensor) in enumerate(self.chain.outputs, self.first + len(self.chain.operands)):
            if self.by_channel[index] == by_channel:
                given = f"tensors[{place}], {self.site(index)}, {self.name(index)}, held{place}"
                yield f"{self.access(tensor)}::store({given});"

    def sweep(self, held: int, results: Sequence[int], inner: Sequence[str], around: Sequence[str] = ("", "")) -> str:
        """Works out `results` from the step that the tile holds, and then runs the `inner` lines on each value."""
        per_cell = [index for index in range(len(self.steps)) if not self.by_channel[index]]
        needed = [index for index in self.chain.needed(results, [held, *per_cell]) if index != held]
        lines = [CHANNELS, *self.define(needed, False, True), around[0], CELLS, f"const float v{held} = t.at(i, j);"]
        return "\n".join(filter(None, [*lines, *self.define(needed, True, True), *inner, "}", around[1], "}"]))

    def carried(self, stage: int, held: int) -> int:
        """Returns the one step that later stages need of this one, or `held` if they must work several out again."""
        later = [index for index, each in enumerate(self.stages) if each > stage]
        reducing = {
            index for index in later if self.stages[index] == stage + 1 and self.steps[index].operation in ACROSS
        }
        used = {i for index in later if index not in reducing for i in self.steps[index].inputs}
        own = [i for i in used | set(self.chain.results) if self.stages[i] <= stage and self.by_channel[i]]
        from_value = [
            i for i in own if 0 in self.chain.needed([i], [k for k, by in enumerate(self.by_channel) if not by])
        ]
        return from_value[0] if len(from_value) == 1 else held

    def lines(self) -> Iterator[str]:
        chain, held, last = self.chain, 0, max(self.stages)
        yield from self.define(range(len(self.steps)), False, False)
        for stage in range(last + 1):
            yield from self.define([index for index, each in enumerate(self.stages) if each == stage], True, False)
            if stage == last:
                break
            inner, carried = [], self.carried(stage, held)
            results: list[int] = []
            joins: list[str] = []
            for index, (operation, inputs, _) in enumerate(self.steps):
                if operation in ACROSS and self.stages[index] == stage + 1:
                    kind, own = _kind(ACROSS[operation]), f"own{index}"
                    yield f"float {own}[Tile::kCells];\n{CELLS} {own}[i] = {kind}::kStart; }}"
                    inner += [f"if (t.channel(j).real) {own}[i] = {kind}::join({own}[i], {self.name(inputs[0])});"]
                    joins += [f"Tile::Sharers::template join<{kind}>({own});"]
                    results += inputs
            yield self.sweep(held, [*results, carried], [*inner, f"t.at(i, j) = v{carried};" * (carried != held)])
            yield from joins
            held = carried

        first_total = self.first + len(chain.operands) + len(chain.outputs)
        totals = [each for each in enumerate(chain.totals, first_total) if not chain.is_across(each[1][0])]
        starts = [f"auto total{p} = census.template start<{_kind(k)}>({p - first_total}, j);" for p, (_, k) in totals]
        inner = [*self.stores(True), *(f"total{p}.add(census, i, {self.name(index)});" for p, (index, _) in totals)]
        inner += [f"t.at(i, j) = v{chain.kept};"] * (chain.kept is not None)
        ends = [f"total{place}.write(census, tensors[{place}], j);" for place, _ in totals]
        yield "const CensusOf<Tile> census(t);" * bool(totals)
        outputs = range(first_total - len(chain.outputs), first_total)
        yield from (f"float held{place}[Tile::kCells][Tile::kChannels];" for place in outputs)
        yield self.sweep(
            held, [i for i in chain.results if self.by_channel[i]], inner, ["\n".join(starts), "\n".join(ends)]
        )
        yield from (f"{CELLS} {line} }}" for line in self.stores(False))
        for place, (index, _) in enumerate(chain.totals, first_total):
            words = self.steps[index].inputs if self.steps[index].operation == WORDS else [index]
            written = f"write_part(tensors[{place}], t, i, {{{', '.join(map(self.name, words))}}});"
            yield f"{CELLS} {written} }}" * chain.is_across(index)


def tensors_of(chain: Chain) -> int:
    return len(chain.operands) + len(chain.outputs) + len(chain.totals)


def source_of(prologue: Chain, first: Chain, pool: str, second: Chain, target: Strided | None) -> str:
    """`pool` names the kind of the pool between the two chains, if there is one. The last of them ends in `target`."""
    starts = list(itertools.accumulate(map(tensors_of, (prologue, first, second))))
    after = _Writer(first, starts[0], None if pool else target), _Writer(second, starts[1], target)
    writers = _Writer(prologue, enters=True), *after
    entering, summed, pooled = ("\n".join(filter(None, writer.lines())) for writer in writers)
    ahead = "\n".join(writers[1 + (pool == LAYER)].prefetches())
    last = second if pool else first
    kinds = " ".join(f"visit({_kind(kind)}(), {slot});" for slot, (_, kind) in enumerate(last.totals))
    queued = " ".join(f"visit({starts[0] + index}, {slot});" for slot, index in enumerate(writers[1].queued))
    includes = "".join(f'#include "epilogue/{name}.cuh"\n' for name in HEADERS)
    return f"""#define KG_FUSED
{includes}namespace {{
struct Fused {{
static constexpr bool kExists = true, kStores = {int(last.kept is not None)};
static constexpr bool kPrologue = {int(not prologue.is_empty)}, kPrefetches = {int(bool(ahead))};
static constexpr bool kMoments = {int(any(kind == "moments" for _, kind in last.totals))};
static constexpr int kTensors = {starts[2]}, kTotals = {len(last.totals)};
using Pool = {_kind(pool if pool in TOTAL_WORDS else "sum")};

template <class Visit>
static __device__ __forceinline__ void each_total(Visit visit) {{ {kinds} }}

template <class Visit>
static __device__ __forceinline__ void each_queued(Visit visit) {{ {queued} }}

template <Moment kMoment, class Tile>
static __device__ __forceinline__ void run(const Tile& t, const Strided* tensors) {{
if constexpr (kMoment == Moment::kEntering) {{
{entering}
}} else if constexpr (kMoment == Moment::kAhead) {{
{ahead}
}} else if constexpr (kMoment == Moment::kSummed) {{
{summed}
}} else if constexpr (kMoment == Moment::kPooled) {{
{pooled}
}}
}}
}};
}}"""
