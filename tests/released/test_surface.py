"""A program that was written against a release keeps working."""

import json
from pathlib import Path

import pytest
import torch

import harness
import solutions
from harness import build
from tests.released.surface import flags_of, parameters_of

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


def test_packages_export_their_names():
    for package in (harness, build, solutions):
        assert set(package.__all__) >= set(RELEASED["exports"][package.__name__])


@pytest.mark.parametrize("name", RELEASED["parameters"])
def test_a_function_or_class_takes_what_it_took(name):
    released, now = RELEASED["parameters"][name], parameters_of(name)
    positional = [each for each in released if "POSITIONAL" in each]
    assert set(released) <= set(now) and now[: len(positional)] == positional
    assert all("=" in each or "VAR_" in each for each in set(now) - set(released))


@pytest.mark.parametrize("module", RELEASED["flags"])
def test_a_command_takes_its_flags(module):
    now = flags_of(module)
    for flag, released in RELEASED["flags"][module].items():
        assert now[flag]["nargs"] == released["nargs"] and set(now[flag]["choices"]) >= set(released["choices"])


@pytest.mark.parametrize("flag", ["--store", "--timing-seconds", "--compile-timeout", "--leaderboard-root"])
def test_pytest_takes_the_leaderboards_flags(flag, pytestconfig):
    assert pytestconfig.getoption(flag, default=None) is not None


@pytest.mark.parametrize("name", RELEASED["schemas"])
def test_an_operator_keeps_its_schema(name):
    assert str(getattr(torch.ops.kernelgauge, name).default._schema) == RELEASED["schemas"][name]
