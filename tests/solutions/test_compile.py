"""Every kernel file builds with nvcc for each architecture that its planner serves, and exports its launcher."""

import ctypes
import re
import subprocess
from dataclasses import replace

import pytest
import torch

from benchmarks.tune.rows import Row
from harness.build import ToolchainError, toolchain
from solutions.depthwise import norm
from solutions.geometry import Machine, Pooling
from solutions.ops.families import FAMILIES
from solutions.pool.maximum import MAX_GENERAL, MAX_STENCIL
from solutions.replay import cast
from solutions.runtime import RATES, planner
from solutions.runtime.plan import ROOT

H100 = Machine((9, 0), 132, 227 << 10)
CHOOSING = Pooling("maximum", choices="written", indices=True)
PASSES = {
    "unet_down": ("forward", "input", "weight"),
    "mobilenet_14": ("forward", "input", "weight"),
    "decoder_to_mask": ("forward",),
    "upsample_small": ("forward",),
    "expand_mobilenet": ("weight",),
    "pool_small_head": ("forward",),
}


def parts(machine, dtype):
    """Yields the first offer of each family on a few layers, and the copies that it reads."""
    for name, passes in PASSES.items():
        for row in (Row(name, "bfloat16" if "expand" in name else dtype, False, each) for each in passes):
            for family in FAMILIES:
                for form, copies, _ in planner.forms(row.layer(machine), family):
                    yield from filter(None, (next(iter(family.offers(form)), None), *copies))


def plans(machine, dtype):
    """Returns one plan for each file."""
    found = [
        part.plan if hasattr(part, "given") else next(iter(part.variants())).plan() for part in parts(machine, dtype)
    ]
    found += [norm.plan(Row("mednext_bottom", dtype, False, "forward").layer(machine), 1e-5)]
    maximum = replace(Row("pool_planes", dtype, False, "forward").layer(machine), pooling=CHOOSING)
    found += [planner.choose(maximum, [family]).offer.plan() for family in (MAX_STENCIL, MAX_GENERAL)]
    found += [cast.plan(torch.float32, torch.bfloat16, machine, cast.Counts(1))]
    return {plan.file: plan for plan in reversed(found) if plan}


def test_the_plans_cover_every_file_and_the_estimates_every_table_of_rates():
    assert set(plans(H100, "float32")) == {str(path.relative_to(ROOT)) for path in ROOT.glob("**/*.cu")}
    assert {id(part.rates) for part in parts(H100, "float32")} >= set(map(id, RATES.values()))


@pytest.fixture
def toolkit():
    try:
        return toolchain.find_toolkit()
    except ToolchainError:
        pytest.skip("needs nvcc")


@pytest.mark.parametrize(
    ("capability", "kilobytes", "dtype"), [((7, 5), 64, "float16"), ((8, 0), 163, "float32"), ((9, 0), 227, "bfloat16")]
)
def test_nvcc_builds(capability, kilobytes, dtype, toolkit, tmp_path):
    """The host's code is the same for all, and takes as long as the device's, so it is built only for Hopper."""
    linked = ["-shared", "--no-device-link", "-Xcompiler=-fPIC", f"-L{toolkit.home / 'lib'}"] * (capability == (9, 0))
    flags = ["-std=c++17", "--expt-relaxed-constexpr", *(linked or ["-cubin"])]
    for number, plan in enumerate(plans(Machine(capability, 80, kilobytes << 10), dtype).values()):
        source, library = tmp_path / f"{number}.cu", tmp_path / f"{number}.so"
        source.write_text(plan.source())
        command = [toolkit.nvcc, *flags, toolchain.gencode(capability), f"-I{ROOT}", source]
        subprocess.run([*command, "-o", library], check=True)
        assert hasattr(ctypes.CDLL(library), "launch") if linked else b".text." in library.read_bytes(), plan.file


@pytest.mark.parametrize("name", ["unet_up", "highresnet_d2"])
def test_wide_stores_are_not_split_into_words(name, toolkit, tmp_path):
    """nvcc does that to some of a thread's plain stores, and the layer then takes up to twice as long."""
    plan = planner.choose(Row(name, "float32", True, "forward").layer(H100), FAMILIES).offer.plan()
    (source := tmp_path / "kernel.cu").write_text(plan.source())
    flags = ["-std=c++17", "--expt-relaxed-constexpr", "-ptx", "-arch=compute_90a", f"-I{ROOT}"]
    subprocess.run([toolkit.nvcc, *flags, source, "-o", tmp_path / "kernel.ptx"], check=True)
    assert set(re.findall(r"st\.global\.(\w+)", (tmp_path / "kernel.ptx").read_text())) == {"v4"}
