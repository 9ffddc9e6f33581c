"""Turns a dataclass into JSON and back. Decoding checks every field against its annotation, and runs no code."""

import dataclasses
import functools
import json
import types
import typing
from typing import Any, Literal

_hints = functools.cache(typing.get_type_hints)


def _tagged(message: Any) -> dict[str, Any]:
    fields = {each.name: getattr(message, each.name) for each in dataclasses.fields(message)}
    return {type(message).__name__: fields}


# The encoder is bound here, so that a solution which replaces `json.dumps` does not reach it.
encode = json.JSONEncoder(default=_tagged).encode


def decode(payload: bytes | bytearray, kind: Any) -> Any:
    """Returns a value of the type `kind`, which may be a union. Raises ValueError if the payload is anything else."""
    try:
        return _checked(json.loads(payload), kind)
    except (RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from None


def _checked(value: Any, kind: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or type(value) is kind or (origin is Literal and value in parts):
        return value
    if kind is float and type(value) is int:
        return float(value)
    if origin in (types.UnionType, typing.Union):
        for part in parts:
            try:
                return _checked(value, part)
            except ValueError:
                continue
    elif origin in (list, tuple) and type(value) is list:
        kinds = parts[:1] * len(value) if origin is list or parts[-1] is ... else parts
        return origin(_checked(*pair) for pair in zip(value, kinds, strict=True))
    elif origin is dict and type(value) is dict:
        return {key: _checked(item, parts[1]) for key, item in value.items()}
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind) and type(value) is dict:
        fields, hints = value.get(kind.__name__), _hints(kind)
        if type(fields) is dict and fields.keys() == hints.keys():
            return kind(**{name: _checked(item, hints[name]) for name, item in fields.items()})
    raise ValueError(f"a value is not of the type {kind}")
