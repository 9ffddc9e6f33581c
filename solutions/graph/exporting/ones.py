"""Finds where a trace relies on an open size not being 1. The tracer takes that for granted, and keeps no guard."""

import contextlib
import functools
import inspect
import itertools
import operator
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from solutions.runtime import torch_private


@contextlib.contextmanager
def decisions() -> Iterator[list[torch.SymBool]]:
    """Collects what code outside torch finds true of open sizes. Torch's own branches on 1 only choose layouts."""
    from unittest import mock  # It would bring asyncio into every import of the library.

    found, decide = list[torch.SymBool](), torch.SymBool.__bool__

    def recorded(condition: torch.SymBool) -> bool:
        answer = decide(condition)
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
        if not next(each for each in modules if each not in (__name__, "torch")).startswith("torch."):
            found.append(condition if answer else torch.sym_not(condition))
        return answer

    with mock.patch.object(torch.SymBool, "__bool__", recorded):
        yield found


class _Replay(fx.Interpreter):
    """Runs a trace on fake tensors of fixed sizes, and raises an error where a size is not the one that was traced."""

    def __init__(self, module: fx.GraphModule, point: dict[Any, int]) -> None:
        super().__init__(module)
        self.point = point

    def _fixed(self, size: Any) -> Any:
        """Returns what compiled code may take a size for, or None if it depends on values."""
        if not isinstance(size, torch.SymInt):
            return size
        if not (expression := torch_private.expression_of(size)).free_symbols <= self.point.keys():
            return None
        constant = torch_private.is_known(size == (example := torch_private.example_of(size)))
        return example if constant else torch_private.worked_out(expression, self.point)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.aten.select.int:  # torch 2.11 does not check a fake tensor's index.
            x, dim, index = args
            if torch_private.is_known(index < -x.shape[dim]) or torch_private.is_known(index >= x.shape[dim]):
                raise IndexError(index)
        return super().call_function(target, args, kwargs)

    def run_node(self, node: fx.Node) -> Any:
        traced = node.meta.get("val")
        if node.op == "placeholder":
            if not torch.is_tensor(traced):
                return traced
            sizes, strides = ([*map(self._fixed, each)] for each in (traced.shape, traced.stride()))
            return torch.empty_strided(sizes, strides, dtype=traced.dtype, device=traced.device)
        found = super().run_node(node)
        if node.op == "call_function" and (wanted := [*map(self._fixed, _sizes_in(traced))]):
            for one, other in zip(wanted, _sizes_in(found), strict=True):
                if one is not None and one != other:
                    raise ValueError(f"{node} has a size of {other}, and was traced with {one}")
        return found


def _sizes_in(value: Any) -> Iterator[Any]:
    for each in torch_private.leaves(value):
        yield from each.shape if torch.is_tensor(each) else [each] * (type(each) in (int, torch.SymInt))


def needed_by_operators(program: Any) -> Iterator[Any]:
    """Yields the conditions without which the trace has wrong sizes, as that of a squeeze or of `x[:2]` has at 1."""
    given = _sizes_in([node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")])
    expressions = (torch_private.expression_of(each) for each in given if isinstance(each, torch.SymInt))
    symbols = [*dict.fromkeys(symbol for each in expressions for symbol in each.free_symbols)]
    lows = [int(program.range_constraints[each].lower) for each in symbols]
    for values in itertools.product(*({max(low, 1), max(low, 2)} for low in lows)):
        point = dict(zip(symbols, values, strict=True))
        if larger := [symbol > 1 for symbol, value in point.items() if value == 1]:
            try:
                with torch_private.new_fake_mode():
                    _Replay(program.graph_module, point).run()
            except (IndexError, RuntimeError, ValueError):
                yield functools.reduce(operator.or_, larger)
