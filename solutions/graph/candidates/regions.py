"""Grows a chain from a node through all that follows it and can run on its values."""

import contextlib
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import fx

from solutions.epilogue.chain import WORDS, Chain, Step, Strided
from solutions.geometry import Layout, Probe, dense
from solutions.graph.nodes import lowering
from solutions.graph.nodes.editing import (
    PERMUTATIONS,
    VIEWS,
    Editor,
    Refused,
    arguments_of,
    aten,
    kind_of,
    layout_of,
    value_of,
)
from solutions.graph.nodes.grid import CHANNEL, POSITION, SAMPLE, Atom, Grid, probe_of
from solutions.graph.nodes.passes import RECOMPUTED
from solutions.graph.nodes.pools import REDUCTIONS, reduced_dims
from solutions.graph.nodes.rounding import HALVES, IDENTITIES, MOMENTS, roundings
from solutions.graph.nodes.slices import has_row_gaps
from solutions.graph.nodes.values import is_number
from solutions.ops.concatenation import PART

FLOATS = torch.float32, torch.bfloat16, torch.float16
MOST_OPERANDS = 12
MOST_INSTRUCTIONS = 120  # For each value. Past that, a kernel of its own with more warps is quicker.
WAITS = "it needs the result of a reduction first"
UNHELD_CHANNELS = "no kernel for this layer holds all channels as quickly"


class Held(NamedTuple):
    """A node whose values the chain works out."""

    value: lowering.Value
    probe: Probe
    dtype: torch.dtype  # The narrowest type that PyTorch has had these values in.


class Stored(NamedTuple):
    """Tells the results of a chain apart."""

    step: int
    dtype: torch.dtype
    part: fx.Node | None  # That of a concatenation, in whose place it is written.


class Total(NamedTuple):
    step: int
    kind: str
    atoms: list[Atom]  # Of the reduction's input.
    axis: int = POSITION  # Along which the kernel reduces.


def constant_of(node: Any) -> float | None:
    """Returns the value of a tensor that was made of one number while the model ran."""
    if kind_of(node) in (aten.scalar_tensor, aten.full) and isinstance(node.args[-1], int | float):
        return float(torch.tensor(node.args[-1], dtype=torch.float64, device="cpu").to(value_of(node).dtype))
    if kind_of(node) is aten.lift_fresh_copy and not value_of(node).dim() and not value_of(node).dtype.is_complex:
        return float(getattr(node.graph.owning_module, node.args[0].target))
    return None


def _order_of(node: Any) -> list[int]:
    """Lists the dimension of its input that each dimension of a permutation is."""
    order = list(range(value_of(node).dim()))
    if kind_of(node) is aten.permute:
        return [order[dim] for dim in node.args[1]]
    if order:
        first, second = node.args[1:] or (0, -1)
        order[first], order[second] = order[second], order[first]
    return order


class Region:
    """`abilities` may hold "elementwise", "across" (a tile's channels), "channel totals" and "totals" (of space)."""

    def __init__(
        self,
        root: fx.Node,
        grid: Grid,
        probe: Probe,
        dtype: torch.dtype,
        scale: Any = 1,
        rounded: Collection[fx.Node] = (),
    ) -> None:
        """The root holds the kernel's values times `scale`, a number or a node. It rounds the `rounded` nodes."""
        self.probe, self.scale, self.rounded = probe, scale, rounded
        self.root, self.grid, self.dtype, self.editor, self.steps = root, grid, dtype, Editor(root), lowering.Steps()
        self.held: dict[fx.Node, Held] = {}
        self.operands: dict[tuple[fx.Node, Strided], int] = {}
        self.totals: dict[fx.Node, Total] = {}
        self.pairs: set[fx.Node] = set()  # Each gives a variance and a mean, which its users hold.
        self.left: dict[fx.Node, str] = {}  # The users of held nodes that could not join, and why.
        self.redone: set[fx.Node] = set()  # Held for the totals alone. They stay in the graph for their other users.
        self._hold_root()

    def _hold_root(self) -> None:
        scale = self._value(self.scale, self.probe) if isinstance(self.scale, fx.Node) else self.scale
        self._hold(self.root, Held(lowering.Value(self.steps, 0) * scale, self.probe, value_of(self.root).dtype))

    def grow(
        self, abilities: Collection[str], spared: Collection[fx.Node] = (), put_off: Collection[fx.Node] = ()
    ) -> "Region":
        """Returns the cut that holds all that can follow the root, and rounds where its values must be settled."""
        joined: list[fx.Node] = []
        later: set[fx.Node] = set()  # What depends on the chain's results, and so cannot be one of its operands.
        node, waiting = self.root, {user for each in self.held for user in each.users}
        while waiting:
            waiting.discard(node := node.next)
            inputs = node.all_input_nodes
            if node not in self.held and any(each in self.held for each in inputs):
                try:
                    if node in spared:
                        raise Refused("the next convolution takes it")
                    self._join(node, abilities, node in put_off or not later.isdisjoint(inputs))
                    joined.append(node)
                except Refused as reason:
                    self.left[node] = str(reason)
            if node in self.held or node in self.pairs:
                waiting.update(node.users)
            elif any(each in self.held or each in later for each in inputs):
                later.add(node)
        if widening := [*filter(self._only_widens, joined)]:
            again = type(self)(self.root, self.grid, self.probe, self.dtype, self.scale)
            return again.grow(abilities, spared, {*put_off, *widening})
        self.redone = self._narrower_if_redone()
        rounded = roundings({node: held.dtype for node, held in self.held.items()}, self.left, self.totals)
        if not (rounded := rounded | {node for node in self.held if self._feeds_redone(node)}):
            return self
        settled = type(self)(self.root, self.grid, self.probe, self.dtype, self.scale, rounded)
        for node in joined:
            settled._join(node, abilities, waits=False)
        settled.left, settled.redone = self.left, self.redone
        return settled

    def _only_widens(self, node: fx.Node) -> bool:
        """Says whether the step would be stored in float32, for a pass that could as well work it out of 16 bits."""
        passes = (self.left.get(user) in (WAITS, UNHELD_CHANNELS) for user in node.users)
        if kind_of(node) not in lowering.LOWERINGS or not all(passes):
            return False
        full = [each for each in node.all_input_nodes if value_of(each).numel() == value_of(node).numel()]
        halves = len(full) == 1 and full[0] in self.held and self.held[full[0]].dtype in HALVES
        return halves and self.held[node].dtype == torch.float32

    def _narrower_if_redone(self) -> set[fx.Node]:
        """Finds the steps of a gradient that would be stored in float32, for a pass that waits for their sums.

        Under autocast, those are the slope of an activation after a group norm. If the pass works them out again from
        16 bits and one saved tensor, it moves fewer bytes.
        """
        wide = {node for node, held in self.held.items() if held.dtype == torch.float32}
        given = {each for node in wide for each in node.all_input_nodes} - wide
        awaited = {self.left[user] for node in wide for user in node.users if user in self.left} == {WAITS}
        of_gradient = not self._may_repeat(self.root) and any(map(self._may_repeat, given))
        if not (awaited and of_gradient):
            return set()
        sources = {self.held[each].value.index: self.held[each].dtype for each in given if each in self.held}
        from_halves = [dtype in HALVES for dtype in sources.values()] == [True]
        read = sum(tensor.dtype.itemsize for _, tensor in self.operands if tensor.is_large)
        stays = all(user in wide or user not in self.held for node in wide for user in node.users)
        sums = {total.kind for total in self.totals.values()} == {"sum"}
        return wide if stays and sums and from_halves and read < torch.float32.itemsize else set()

    def _feeds_redone(self, node: fx.Node) -> bool:
        return node not in self.redone and not self.redone.isdisjoint(node.users)

    def take(self, nodes: Iterable[fx.Node], editor: Editor) -> "Region":
        """Holds these elementwise nodes and no others, or raises Refused. `editor` makes what their operands need."""
        self.editor = editor
        for node in nodes:
            self._join(node, ["elementwise"], waits=False)
        return self

    def _join(self, node: Any, abilities: Collection[str], waits: bool) -> None:
        kind, known = kind_of(node), (*lowering.LOWERINGS, *IDENTITIES, *VIEWS, *REDUCTIONS, *MOMENTS)
        if kind not in known:
            raise Refused("no chain can hold that operator")
        if waits:
            raise Refused(WAITS if self.totals else "it needs a result from outside the chain first")
        result = value_of(node)[0] if kind is aten.var_mean else value_of(node)
        if result.dtype not in (*FLOATS, torch.bool) or result.device != value_of(self.root).device:
            raise Refused("its result is of another type or device than a chain works in")
        if kind in (*REDUCTIONS, *MOMENTS):
            return self._reduce(node, abilities)
        if "elementwise" not in abilities:
            raise Refused("it is quicker outside the kernel")
        held = self._elementwise(node) if kind in lowering.LOWERINGS else self._view(node)
        self.grid.atoms(held.probe)
        if node.target is PART and not self._keeps_apart(Stored(held.value.index, result.dtype, node)):
            self._layout_of_part(node, held.probe)
        long = Chain(self.steps.frozen()).instructions > MOST_INSTRUCTIONS or len(self.operands) > MOST_OPERANDS
        if long and not self.rounded:  # A region that rounds takes the nodes that one without roundings has taken.
            raise Refused("the chain is as long as pays")
        self._hold(node, held)

    def _hold(self, node: fx.Node, held: Held) -> None:
        rounding = f"as_{str(held.dtype).removeprefix('torch.')}"
        self.held[node] = held._replace(value=lowering.apply(rounding, held.value)) if node in self.rounded else held

    def _view(self, node: Any) -> Held:
        (value, probe, dtype), result = self.held[node.args[0]], value_of(node)
        if kind_of(node) in PERMUTATIONS:
            return Held(value, probe.permute(_order_of(node)), dtype)
        if node.target is aten.view.dtype:
            raise Refused("it reads the bits of its input")
        source = value_of(node.args[0]).dtype
        dtype = result.dtype if result.dtype != source and result.dtype != torch.float32 else dtype
        return Held(lowering.converted(value, source, result.dtype, self.dtype), probe.view(result.shape), dtype)

    def _elementwise(self, node: Any) -> Held:
        result, own = value_of(node), [self.held[each] for each in node.all_input_nodes if each in self.held]
        dims = zip(result.shape, *(each.probe.expand(result.shape).strides for each in own), strict=True)
        strides = [set(each) - {0} if size > 1 else {1} for size, *each in dims]
        if any(len(each) != 1 for each in strides) or all(result.numel() != each.probe.numel() for each in own):
            raise Refused("it spreads the values, or pairs those of different places")
        probe = probe_of(result.shape, [each.pop() for each in strides])
        if len({self.grid.extents(self.grid.atoms(each))[::2] for each in (probe, *(h.probe for h in own))}) > 1:
            raise Refused("it pairs the values of different places")
        return Held(self._lowered(node, probe), probe, result.dtype)

    def _lowered(self, node: Any, probe: Probe) -> lowering.Value:
        if value_of(node).dtype == torch.bool and kind_of(node) in (aten.add, aten.sub, aten.masked_fill):
            raise Refused("it would make a truth value of another number than 0 or 1")
        arguments, keywords = fx.map_arg((node.args, node.kwargs), lambda each: self._value(each, probe))
        return lowering.LOWERINGS[kind_of(node)](*arguments, **keywords)

    def _value(self, node: fx.Node, probe: Probe) -> Any:
        if node in self.held:
            return self.held[node].value
        if (number := constant_of(node)) is not None:
            return self.steps.value(number)
        if self._can_recompute(node, probe):
            with contextlib.suppress(Refused):
                return self._recomputed(node, probe)
        if is_number(node):
            kind = {"dtype": torch.float32, "device": value_of(self.root).device}
            node = self.editor.call(aten.scalar_tensor.default, node, **kind)
        if value_of(node).dtype.is_complex or (value_of(node).dtype == torch.float64 and value_of(node).dim()):
            raise Refused("it compares in a wider type than a chain works in")
        dtype = value_of(node).dtype
        dtype = dtype if dtype in (*FLOATS, torch.bool) else torch.float32
        operand = self.grid.gathered(self.editor, self.editor.converted(node, dtype, value_of(self.root).device), probe)
        return self.steps.add(Step("operand", number=self.operands.setdefault(operand, len(self.operands))))

    def _may_repeat(self, node: fx.Node) -> bool:
        """A gradient's chain works out what it needs of the forward pass, such as a mask, from what that has saved."""
        return bool(node.meta.get(RECOMPUTED))

    def _can_recompute(self, node: Any, probe: Probe) -> bool:
        if not self._may_repeat(node) or kind_of(node) not in (*lowering.LOWERINGS, *IDENTITIES, *VIEWS):
            return False
        values = [value_of(each) for each in (node, *node.all_input_nodes)]
        plain = all(each.dtype in (*FLOATS, torch.bool) and each.device == values[0].device for each in values)
        return plain and values[0].shape == probe.shape and node.target is not aten.view.dtype

    def _recomputed(self, node: Any, probe: Probe) -> lowering.Value:
        if kind_of(node) in lowering.LOWERINGS:
            return self._lowered(node, probe)
        source = value_of(node.args[0])
        if kind_of(node) in PERMUTATIONS:
            order = _order_of(node)
            probe = probe.permute([order.index(dim) for dim in range(len(order))])
        value = self._value(node.args[0], probe.view(source.shape))
        return lowering.converted(value, source.dtype, value_of(node).dtype, self.dtype)

    def _reduce(self, node: Any, abilities: Collection[str]) -> None:
        (value, probe, _), dims, kind = self.held[node.args[0]], reduced_dims(node), REDUCTIONS.get(kind_of(node))
        atoms, (_, channels, *_) = self.grid.atoms(probe), self.grid.size
        reduced = self.grid.extents(atom for atom in atoms if atom.dim in dims)
        if self.grid.extents(atoms)[CHANNEL] != channels or value_of(node.args[0]).dtype == torch.bool:
            raise Refused("it reduces truth values, or what has been reduced across channels")
        if reduced[POSITION] == self.grid.positions > 1:
            if "totals" not in abilities:
                raise Refused("no kernel for this layer reduces over space as quickly")
            if Chain(self.steps.frozen()).is_across(value.index):  # As a total, that step would mean one of channels.
                value = lowering.apply("as_float32", value)
            self.totals[node] = Total(value.index, kind or "moments", atoms)
        elif reduced != (1, channels, 1):
            raise Refused("it reduces a part of the channels or of space")
        elif "across" in abilities:
            self._reduce_channels(node, value, probe, dims)
        elif "channel totals" in abilities:
            part = lowering.apply(f"{kind} across channels", value) if kind else _moments_of_tile(value)
            self.totals[node] = Total(part.index, kind or "moments", atoms, CHANNEL)
        else:
            raise Refused(UNHELD_CHANNELS)

    def _reduce_channels(self, node: Any, value: lowering.Value, probe: Probe, dims: list[int]) -> None:
        channels, given, kind = self.grid.size[CHANNEL], arguments_of(node), kind_of(node)
        kept = [dim for dim in range(probe.dim()) if given.get("keepdim") or dim not in dims]
        probe = probe_of([1 if dim in dims else probe.shape[dim] for dim in kept], [probe.strides[dim] for dim in kept])
        total = lowering.apply(f"{REDUCTIONS.get(kind, 'sum')} across channels", value)
        results = [total * (1 if kind in (aten.sum, aten.amax, aten.amin) else 1 / channels)]
        if kind in MOMENTS:
            results.insert(0, _squares(value, results[0]) * reciprocal_count(channels, given))
        owners = owners_of(node)
        for owner, index in owners.items():
            self._hold(owner, Held(results[index], probe, value_of(owner).dtype))
        self.pairs |= {node} - owners.keys()

    def _layout_of_part(self, part: fx.Node, probe: Probe) -> Layout:
        size = self.grid.extents(self.grid.atoms(self.grid.probe()))
        if not probe.is_contiguous() or probe.shape[:2] != size[:2] or probe.numel() != math.prod(size):
            raise Refused("it concatenates the values in another shape")
        return Layout(size, value_of(part).view(size).strides)

    def _stored(self, node: Any) -> Stored:
        """What is only a copy or a view of a part is read from that."""
        (value, _, dtype), part = self.held[node], node
        while part.target is not PART and kind_of(part) in (*VIEWS, *IDENTITIES) and part.args[0] in self.held:
            part = part.args[0]
        own = part.target is PART and (self.held[part].value.index, self.held[part].dtype) == (value.index, dtype)
        dtype = value_of(part).dtype if own else dtype if dtype in FLOATS else self.dtype
        return Stored(value.index, dtype, part if own else None)

    @property
    def results(self) -> dict[Stored, list[fx.Node]]:
        """Groups the held nodes that others use by what must be stored for them. Truth values become numbers."""
        found: dict[Stored, list[fx.Node]] = {}
        for node in self.held:
            if self._feeds_redone(node) or (node not in self.redone and any(user in self.left for user in node.users)):
                found.setdefault(self._stored(node), []).append(node)
        # The first is the one that the kernel can store itself, if any is.
        return dict(sorted(found.items(), key=lambda item: not self._can_keep(item[0])))

    @property
    def joins_samples(self) -> bool:
        """Says whether there are totals over space, and each of them is over all samples too."""
        own = [(reduced_dims(node), total) for node, total in self.totals.items() if total.axis == POSITION]
        samples = [atom.dim in dims for dims, total in own for atom in total.atoms if atom.axis == SAMPLE]
        return bool(samples) and all(samples)

    def _can_keep(self, stored: Stored) -> bool:
        by_channel = Chain(self.steps.frozen(), tuple(each for _, each in self.operands)).variation()
        is_dense = not stored.part or any(map(layout_of(stored.part).is_dense, (False, True)))
        fits = is_dense or (has_row_gaps(stored.part) and value_of(stored.part).shape == self.grid.size)
        return stored.dtype == self.dtype and by_channel[stored.step][1] and fits

    def _keeps_apart(self, stored: Stored) -> bool:
        """Says whether the result is a part with gaps between its rows, which the kernel can store as its own."""
        return bool(stored.part) and has_row_gaps(stored.part) and self._can_keep(stored)

    def _is_stored_last(self, node: fx.Node) -> bool:
        return self.grid.is_channels_last(node, self.held[node].probe)

    def chain(self) -> tuple[Chain, list[fx.Node], Layout]:
        """Returns the chain, its operands, and the layout of the value that it keeps."""
        kept, outputs = None, []
        target = dense(self.grid.size, self.grid.is_channels_last(self.root, self.probe))
        for stored, (node, *_) in self.results.items():
            probe = self.held[node].probe
            size, last = self.grid.extents(self.grid.atoms(probe)), self._is_stored_last(node)
            if kept is None and self._can_keep(stored):
                kept = stored.step
                target = layout_of(stored.part) if self._keeps_apart(stored) else dense(self.grid.size, last)
            elif stored.part:
                outputs.append((stored.step, Strided(self._layout_of_part(stored.part, probe), stored.dtype)))
                target = dense(self.grid.size, last) if kept is None else target
            else:
                outputs.append((stored.step, Strided(dense(size, last), stored.dtype)))
        totals = tuple(dict.fromkeys((total.step, total.kind) for total in self.totals.values()))
        nodes, tensors = [node for node, _ in self.operands], tuple(tensor for _, tensor in self.operands)
        chain, used = Chain(self.steps.frozen(), tensors, kept, tuple(outputs), totals).pruned()
        return chain, [nodes[index] for index in used], target


def _squares(value: lowering.Value, mean: lowering.Value) -> lowering.Value:
    return lowering.apply("sum across channels", (value - mean) * (value - mean))


def _moments_of_tile(value: lowering.Value) -> lowering.Value:
    count, total = (lowering.apply("sum across channels", each) for each in (value.steps.value(1), value))
    mean = total * lowering.apply("reciprocal", count)
    return lowering.apply(WORDS, count, mean, _squares(value, mean))


def owners_of(node: fx.Node) -> dict[fx.Node, Any]:
    """Returns the nodes that hold a reduction's results, each with the index of its result."""
    return {user: user.args[1] for user in node.users} if kind_of(node) is aten.var_mean else {node: 0}


def correction_of(arguments: dict[str, Any]) -> float:
    return 1 if arguments["correction"] is None else arguments["correction"]


def reciprocal_count(count: int, arguments: dict[str, Any]) -> float:
    """Returns what a variance with these arguments multiplies its sum of squares by."""
    return 1 / (count - correction_of(arguments)) if count > correction_of(arguments) else math.inf
