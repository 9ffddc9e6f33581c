"""Imports from `harness` and `solutions`, whose names a user's own folder may also have."""

import importlib.util
import pkgutil
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


class ShadowedError(ImportError):
    """Python finds something else under the name of one of this project's packages."""


def _require_ours(package: str) -> None:
    spec = (
        getattr(sys.modules[package], "__spec__", None) if package in sys.modules else importlib.util.find_spec(package)
    )
    place = spec and next(iter(spec.submodule_search_locations or [spec.origin]))
    if place and Path(place).resolve() != ROOT / package:
        raise ShadowedError(
            f"{place} shadows kernelgauge's own package `{package}`, which is {ROOT / package}: "
            "rename it, or run from another folder",
            name=package,
        )


def resolve(name: str) -> Any:
    """Returns what `module:attribute` names. The library needs `harness` too, while `harness` needs nothing else."""
    for package in dict.fromkeys(("harness", name.partition(":")[0].partition(".")[0])):
        _require_ours(package)
    return pkgutil.resolve_name(name)
