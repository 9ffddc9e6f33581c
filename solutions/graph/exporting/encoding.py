"""Writes a block as JSON and reads it back. The names of these classes and their fields are part of the format."""

from typing import Any

import torch

from solutions.epilogue.chain import Chain, Step, Strided
from solutions.geometry import Arguments, Layout, Size, Summing, Window
from solutions.geometry.sizes import Factor
from solutions.ops.block import Block, Pool
from solutions.ops.elementwise import Elementwise
from solutions.ops.pair import Pair
from solutions.ops.resampling import Resampling
from solutions.runtime.planner import Pick

_PARTS = Arguments, Chain, Factor, Layout, Pick, Pool, Step, Strided, Summing, Window
RECORDS: dict[str, Any] = {each.__name__: each for each in (Block, Elementwise, Pair, Resampling, *_PARTS)}
DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


def encoded(value: Any) -> Any:
    """A factor keeps its text and its example. Compiled code works out its value."""
    if isinstance(value, torch.dtype):
        return {"dtype": str(value)}
    if isinstance(value, Size):
        return {"Size": encoded((value.coefficient, [each._replace(expression=None) for each in value.factors]))}
    if type(value) in RECORDS.values():
        return {type(value).__name__: {name: encoded(each) for name, each in value._asdict().items()}}
    return [*map(encoded, value)] if isinstance(value, tuple | list) else value


def decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return tuple(map(decoded, value)) if isinstance(value, list) else value
    ((kind, content),) = value.items()
    if kind == "dtype":
        return DTYPES[content]
    if kind == "Size":
        return Size(*decoded(content))
    return RECORDS[kind](**{name: decoded(each) for name, each in content.items()})
