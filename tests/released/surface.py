"""Describes functions, commands and operators in the terms of surface.json."""

import argparse
import inspect
import pkgutil
import runpy
import sys
import warnings
from unittest import mock


def parameters_of(name):
    """Each parameter's name, kind and default. An exception has none of its own."""
    found = pkgutil.resolve_name(name)
    if inspect.isclass(found) and issubclass(found, Exception):
        return []
    parameters = inspect.signature(found).parameters.values()
    return [f"{each.kind.name} {each.replace(annotation=each.empty)}" for each in parameters]


def flags_of(module):
    """For each flag of `python -m module`, how many values it takes and which."""
    stop = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with stop as parse, mock.patch.object(sys, "argv", [module]), warnings.catch_warnings(action="ignore"):
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit:
            actions = parse.call_args.args[0]._actions
    return {
        flag: {"nargs": action.nargs, "choices": [c for c in action.choices or () if isinstance(c, str)]}
        for action in actions
        for flag in action.option_strings
    }
