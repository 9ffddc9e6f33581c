"""The operator that runs a block."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from harness.build import NoCompiler
from harness.build.cache import digest
from solutions.epilogue.chain import Strided
from solutions.geometry import Layout, factors_in, filled
from solutions.ops import binding, library, stand_ins
from solutions.ops.block import Block, Join, as_rows
from solutions.ops.interpreting import by_pytorch
from solutions.ops.operator import Tensors
from solutions.ops.repertoire import Repertoire
from solutions.replay import native, recording
from solutions.runtime import Operands, cache
from solutions.runtime.kernel import Kernel, build_all, is_observed
from solutions.runtime.planner import Choice, Pick

Call = Callable[..., list[torch.Tensor]]  # It takes the input, the weights, the bias, each operand, and any results.
# A compiled graph names its blocks by their digests. It is rewritten again in each process, which fills this table.
BLOCKS: dict[str, Repertoire] = {}


class NoKernel(RuntimeError):
    """No family takes a block, as one that another release has exported."""


def register(block: Block, pick: Pick) -> str:
    """The name of a block with open sizes leaves the pick out, which may differ with the sizes that came first."""
    name = digest(repr(block), None if factors_in(block) else pick)
    BLOCKS.setdefault(name, Repertoire(block)).add(filled(block), pick)
    return name


def _empty(like: torch.Tensor, tensors: Iterable[tuple[Layout, torch.dtype]]) -> list[torch.Tensor]:
    return [like.new_empty_strided(each.size, each.stride, dtype=dtype) for each, dtype in tensors]


def _words_of(tensors: Iterable[tuple[Layout, torch.dtype]]) -> list[int | None]:
    """Returns those of the structs `Strided`, with None in the place of each address."""
    return [word for layout, _ in tensors for word in (None, *layout.stride)]


class _Joining(NamedTuple):
    """One launch of the kernel that joins totals. Its tensors are named by their places among the block's results."""

    kernel: Kernel
    reads: Sequence[int]
    operands: slice  # Those of the block's that it takes.
    fills: Sequence[int]
    targets: Sequence[tuple[Layout, torch.dtype]]
    ends: bool  # Whether what it fills is returned.


def _joinings(block: Block, joins: Iterable[Join]) -> Iterator[_Joining]:
    results, plain, count = block.results(), block.own_results, len(block.operands)
    for places, _, launches in joins:
        reads = [plain + place for place in places]
        for plan, layout in launches:
            fills = range(plain, len(results)) if plan.fused else reads
            targets = results[plain:] if plan.fused else [(layout, torch.float32)] * len(places)
            operands = block.finish.operands if plan.fused else ()
            words = _words_of([*operands, *targets]) if plan.fused else [None] * len(places)
            kernel = Kernel(plan, [*[None] * len(places), *words])
            yield _Joining(kernel, reads, slice(count - len(operands), count), fills, targets, plan is launches[-1][0])


def launcher(block: Block, choice: Choice) -> Call:
    """The operands must be laid out as the block says, and so must the results if it is given them to fill."""
    stores, results, joins = block.last.kept is not None, block.results(), block.joins(choice)
    plain, count, joinings = block.own_results, len(block.operands), list(_joinings(block, joins))
    early = count - len(block.finish.operands)
    partials = {place: (join.partial, torch.float32) for join in joins for place in join.places}
    made = [*results[:plain], *(partials[place] for place in sorted(partials))]
    words = _words_of([*block.operands[:early], *made[stores:]])
    bound = binding.Pass(choice, [*block.output.as_volume().size[2:], *(words or [0] * 4)])

    def call(x: torch.Tensor, weight: torch.Tensor, bias: Any, *further: torch.Tensor) -> list[torch.Tensor]:
        first = list((given := further[count:])[:plain])
        first += _empty(x, made[len(first) :])
        block.run(bound, first[0], x, weight, bias, *further[:early], *first[stores:])
        found = dict(enumerate(first))
        for kernel, reads, operands, fills, layouts, ends in joinings:
            targets = [given[place] for place in fills] if given and ends else _empty(x, layouts)
            kernel.launch(Operands(x, targets[0]), *(found[place] for place in reads), *further[operands], *targets)
            found.update(zip(fills, targets, strict=True))
        return [found[place] for place in range(len(results))]

    return call


def _values(repertoire: Repertoire, sizes: Sequence[Any]) -> dict[str, Any]:
    return {factor.text: size for factor, size in zip(repertoire.factors, sizes, strict=True)}


def _require_all_runs(own: Repertoire, sizes: Sequence[int], device: torch.device) -> None:
    """The runs of one convolution must have the same bits, so PyTorch stands in for all of them or for none."""
    for other in list(BLOCKS.values()):
        if (other.block[:4], other.block.summing) == (own.block[:4], own.block.summing):
            values = {factor.text: factor.example for factor in other.factors} | _values(own, sizes)
            build_all(map(Kernel, other.plans(values, device) or ()), progress=False)


def _bind(tensors: Tensors, key: Sequence[Any]) -> Call:
    (x, weight, _, *further), repertoire = tensors, BLOCKS[key[0]]
    block = filled(repertoire.block, _values(repertoire, key[1:]))
    block = block._replace(source=Layout.of(x), weight=Layout.of(weight))
    given, results = further[: len(block.given)], further[len(block.given) :]
    for tensor, (layout, _) in zip(results, block.results(), strict=False):
        if tensor.data_ptr() % 16 or not Layout.of(tensor).has_strides_of(layout):
            raise RuntimeError(f"a fused layer must write to a tensor laid out as {layout}, not {Layout.of(tensor)}")
    whole = [each.has_vectors_of(Strided(as_rows(block.target), x.dtype)) for each in block.operands]
    copies = [
        None if Layout.of(tensor).has_strides_of(traced) and not (vectors and tensor.data_ptr() % 16) else traced
        for tensor, traced, vectors in zip(given, block.given, whole, strict=True)
    ]
    if not (choice := repertoire.choice(block, x.device)):
        raise NoKernel(f"no kernel takes a fused layer on an input laid out as {block.source}")
    if block.summing.order and stand_ins.lacks_compiler(x):
        _require_all_runs(repertoire, key[1:], x.device)
    launch = launcher(block, choice)

    def call(x: torch.Tensor, weight: torch.Tensor, bias: Any, *further: torch.Tensor) -> list[torch.Tensor]:
        read = [copy.empty(each).copy_(each) if copy else each for each, copy in zip_longest(further, copies)]
        return launch(x, weight, bias, *read)

    return call if any(copies) else launch


def _call(key: Sequence[Any], tensors: Tensors) -> list[torch.Tensor]:
    return cache.bound(_bind, tensors, key)(*tensors)


def replay(blocks: Iterable[Repertoire]) -> None:
    """Lets these blocks play tapes from now on, which halves the host's share. It waits for the C++ to be built."""
    for block in blocks:
        block.replays = bool(native.module())


def _run(x: torch.Tensor, weight: torch.Tensor, bias: Any, operands: Tensors, sizes: list[int], name: str) -> Any:
    operands, sizes = operands or [], sizes or []  # AOTInductor gives None for an empty list.
    tensors, key = (x, weight, bias, *operands), (name, *sizes)
    try:
        if not BLOCKS[name].replays or is_observed():
            return _call(key, tensors)
        tapes = cache.CALLS.get(key) or cache.keep(key, recording.tapes(lambda given, _: _call(key, given)))
        return tapes(tensors, 0) or _call(key, tensors)
    except (NoCompiler, NoKernel) as missing:
        stand_ins.allow(missing)
        BLOCKS[name].replays = False
        return by_pytorch(filled(BLOCKS[name].block, _values(BLOCKS[name], sizes)), *tensors)


def _run_into(
    x: torch.Tensor, weight: torch.Tensor, bias: Any, operands: Tensors, results: Tensors, *rest: Any
) -> None:
    _run(x, weight, bias, [*(operands or ()), *results], *rest)


def _fake(x: torch.Tensor, weight: torch.Tensor, bias: Any, operands: Tensors, sizes: list[int], name: str) -> Any:
    return _empty(x, filled(tuple(BLOCKS[name].block.results()), _values(BLOCKS[name], sizes)))


FUSED = library.define(
    "fused",
    "(Tensor input, Tensor weight, Tensor? bias, Tensor[] operands, SymInt[] sizes, str block) -> Tensor[]",
    _run,
    _fake,
)
FUSED_INTO = library.define(
    "fused_into",
    "(Tensor input, Tensor weight, Tensor? bias, Tensor[] operands, Tensor(a!)[] results, SymInt[] sizes, str block)"
    " -> ()",
    _run_into,
    lambda *values: None,
)
RUNS: dict[Any, Callable[..., Any]] = {FUSED: _run, FUSED_INTO: _run_into}
