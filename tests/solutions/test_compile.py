"""The kernels build with nvcc for each architecture that their planner serves, and keep within its limits."""

import ctypes
import itertools
import math
import os
import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from benchmarks.tune.rows import LAYERS, Row
from harness.build import ToolchainError, toolchain
from harness.build.dry_run import Gpu, Unit
from harness.judge.problem import Problem
from harness.leaderboard import trace
from harness.options import Options
from solutions.epilogue import totals
from solutions.epilogue.chain import Chain, Step, Strided
from solutions.geometry import Arguments, Layout, Machine, Pooling, dense
from solutions.geometry.averaging import FoldedAxis
from solutions.graph.candidates.linear import POINTWISE
from solutions.kernels.dense.staged import STAGED
from solutions.kernels.depthwise import norm
from solutions.kernels.elementwise.resampling import PHASES
from solutions.kernels.pointwise import product
from solutions.kernels.pool.maximum import MAX_GENERAL, MAX_STENCIL
from solutions.ops import summed_taps
from solutions.ops.block import Block, as_rows
from solutions.ops.elementwise import Elementwise
from solutions.ops.families import FAMILIES
from solutions.ops.operator import layer_of
from solutions.ops.pair import Pair
from solutions.ops.resampling import Resampling
from solutions.ops.weight_gradient import WeightGradient
from solutions.replay import cast
from solutions.runtime import RATES, planner
from solutions.runtime.plan import ROOT

H100 = Machine((9, 0), 132, 227 << 10)
# A T4, an A100, an A10, an L40S, a B200 and an RTX 5090 stand for their architectures.
GPUS = [
    Machine((7, 5), 40, 64 << 10),
    Machine((8, 0), 108, 163 << 10),
    Machine((8, 6), 72, 99 << 10),
    Machine((8, 9), 142, 99 << 10),
    H100,
    Machine((10, 0), 148, 227 << 10),
    Machine((12, 0), 170, 99 << 10),
]
NAMES = ["sm_{}{}".format(*gpu.capability) for gpu in GPUS]
CHOOSING = Pooling("maximum", choices="written", indices=True)
PASSES = {
    "unet_down": ("forward", "input", "weight"),
    "mobilenet_14": ("forward", "input", "weight"),
    "decoder_to_mask": ("forward",),
    "upsample_small": ("forward",),
    "expand_mobilenet": ("weight",),
    "pool_small_head": ("forward", "input"),
}


def parts(machine, dtype):
    """Yields the first offer of each family on a few layers, and the copies that it reads."""
    for name, passes in PASSES.items():
        for row in (Row(name, "bfloat16" if "expand" in name else dtype, False, each) for each in passes):
            for family in FAMILIES:
                for form, copies, _ in planner.forms(row.layer(machine), family):
                    yield from filter(None, (next(iter(family.offers(form)), None), *copies))


def pair_plan(machine, width):
    """An MLP with a GELU and a residual."""
    ends, hidden = (dense((128, n, 56, 56), True) for n in (width, 4 * width))
    first, last = (dense(size, False) for size in ((4 * width, width, 1, 1), (width, 4 * width, 1, 1)))
    gelu = Chain((Step("value"), Step("gelu", (0,))), kept=1)
    added = Chain((Step("value"), Step("operand"), Step("add", (0, 1))), (Strided(as_rows(ends), torch.bfloat16),), 2)
    sides = (ends, first, hidden, hidden, gelu), (hidden, last, ends, ends, added)
    block = Pair.of(*(Block(POINTWISE, torch.bfloat16, *each) for each in sides), Layout((width,), (1,)))
    return planner.choose(replace(block.layer(torch.device("cpu")), machine=machine), block.families).offer.plan()


def plans(machine, dtype):
    """Returns one plan for each file, one that interpolates, one that sums phases, and one that joins groups."""
    found = [
        part.plan if hasattr(part, "given") else next(iter(part.variants())).plan() for part in parts(machine, dtype)
    ]
    found += [norm.plan(Row("mednext_bottom", dtype, False, "forward").layer(machine), 1e-5)]
    maximum = replace(Row("pool_planes", dtype, False, "forward").layer(machine), pooling=CHOOSING)
    found += [planner.choose(maximum, [family]).offer.plan() for family in (MAX_STENCIL, MAX_GENERAL)]
    found += [cast.plan(torch.float32, torch.bfloat16, machine, cast.Counts(1))]
    vector = Strided(dense((2, 24, 1), False), getattr(torch, dtype))
    finish = Chain((Step("value"), Step("word", number=4)), kept=None, outputs=((1, vector),))
    found += [totals.plans("moments", dense((2, 24, 3000), True), machine, 2, finish)[-1][0]]
    groups = Strided(dense((2, 6, 4), True), vector.dtype)
    finish = Chain((*finish.steps, Step("sum across channels", (1,))), kept=None, outputs=((2, groups),))
    grouped = totals.plans("moments", dense((2, 24, 3000), True), machine, 2, finish)[-1][0]
    rows = Strided(dense((2, 24, 300), dtype == "float32"), getattr(torch, dtype))
    chain = Chain((Step("value"), Step("operand")), (rows,), None, ((1, rows),), ((1, "moments"),))
    block = Elementwise(Arguments("elementwise"), rows.dtype, *[rows.layout] * 4, chain)
    found += [planner.choose(replace(block.layer(torch.device("cpu")), machine=machine), block.families).offer.plan()]
    sides = [dense((2, 24, n, n, n), dtype != "float32") for n in (4, 8)]
    chain = Chain(kept=None, outputs=((0, Strided(as_rows(sides[1]), rows.dtype)),))
    block = Resampling(Arguments("linear"), rows.dtype, sides[0], sides[0], sides[1], sides[1], chain)
    resampling = planner.choose(replace(block.layer(torch.device("cpu")), machine=machine), block.families).offer.plan()
    phases, sums = Arguments(PHASES, (2,) * 3, (2,) * 3, (1,) * 3), dense((2, 8 * 24, 5, 5, 5), dtype != "float32")
    block = block._replace(arguments=phases, dtype=torch.float32, source=sums)
    phased = planner.choose(replace(block.layer(torch.device("cpu")), machine=machine), block.families).offer.plan()
    found += [pair_plan(machine, 24)] if machine.has_mma else []
    tables = summed_taps.tables_of([FoldedAxis([range(2), range(1, 3)])])
    found += [summed_taps.plan(dense((8, 4, 3), False), getattr(torch, dtype), machine, tables)]
    further = {"resampling": resampling, PHASES: phased, "groups": grouped}
    return {plan.file: plan for plan in reversed(found) if plan} | further


def test_the_plans_cover_every_file_and_the_estimates_every_table_of_rates():
    assert {plan.file for plan in plans(H100, "float32").values()} == {
        str(path.relative_to(ROOT)) for path in ROOT.glob("**/*.cu")
    }
    assert {id(part.rates) for part in parts(H100, "float32")} >= set(map(id, RATES.values()))


@pytest.mark.parametrize("kilobytes", [99, 163, 227])
@pytest.mark.parametrize("name", [name for name in LAYERS if re.match("expand|project|head|bottleneck", name)])
def test_pointwise_tiles_fit_in_shared_memory(name, kilobytes):
    for last, pass_ in itertools.product((False, True), PASSES["unet_down"]):
        (offer,) = product.offers(Row(name, "bfloat16", last, pass_).layer(Machine((8, 6), 84, kilobytes << 10)))
        assert product.shared_bytes(*offer.tile) <= kilobytes << 10


@pytest.fixture
def toolkit():
    try:
        return toolchain.find_toolkit()
    except ToolchainError:
        pytest.skip("needs nvcc")


@pytest.mark.parametrize("index", range(len(GPUS)), ids=NAMES)
def test_nvcc_builds(index, toolkit, tmp_path):
    """Every file is built for sm_75, sm_80 and Hopper, and a sample for the others.

    The host's code is the same for all, and takes longer than the device's, so it is built for a sample on Hopper.
    """
    gpu = GPUS[index]
    found = list(plans(gpu, "float32" if index % 2 else "bfloat16" if gpu.has_mma else "float16").values())
    sample = 1 if "KERNELGAUGE_WIDEN" in os.environ else 6
    step = 1 if gpu == H100 or gpu.capability <= (8, 0) else sample
    flags = ["-std=c++17", "--expt-relaxed-constexpr", toolchain.gencode(gpu.capability), f"-I{ROOT}"]
    for number, plan in enumerate(found[index % step :: step]):
        source, library = tmp_path / f"{number}.cu", tmp_path / f"{number}.so"
        source.write_text(plan.source())
        linked = gpu == H100 and number % sample == 0
        output = (
            ["-shared", "--no-device-link", "-Xcompiler=-fPIC", f"-L{toolkit.home / 'lib'}"] if linked else ["-cubin"]
        )
        subprocess.run([toolkit.nvcc, *flags, *output, source, "-o", library], check=True)
        assert hasattr(ctypes.CDLL(library), "launch") if linked else b".text." in library.read_bytes(), plan.file


def ptxas_says(plan, toolkit, tmp_path, *more):
    (source := tmp_path / "kernel.cu").write_text(plan.source())
    flags = ["-std=c++17", "--expt-relaxed-constexpr", "-cubin", "-Xptxas=-v", f"-I{ROOT}", *more]
    command = [
        toolkit.nvcc,
        *flags,
        toolchain.gencode(plan.machine.capability),
        source,
        "-o",
        tmp_path / "kernel.cubin",
    ]
    return subprocess.run(command, check=True, capture_output=True, text=True).stderr


@pytest.mark.parametrize(("gpu", "name"), [(GPUS[0], "mobilenet_14"), (GPUS[1], "unet_up"), (H100, "unet_down")])
def test_nvcc_builds_a_fused_kernel(gpu, name, toolkit, tmp_path):
    row = Row(name, "float32", False, "forward")
    y, steps = row.layouts()[1], (Step("value"), Step("operand"), Step("maximum", (0, 1)), Step("gelu", (2,)))
    chain = Chain(steps, (Strided(as_rows(y), torch.float32),), kept=3, totals=((3, "moments"),))
    layer = row.layer(gpu)
    layer = replace(layer, fusion=Block(row.arguments, torch.float32, layer.source, layer.weight, y, y, chain).fusion())
    ptxas_says(plan := planner.choose(layer, FAMILIES).offer.plan(), toolkit, tmp_path)
    assert "KG_FUSED" in plan.source() and b".text." in (tmp_path / "kernel.cubin").read_bytes()


def test_the_weights_kernel_with_a_prologue_neither_spills_nor_waits_for_each_product(toolkit, tmp_path):
    x, weights = dense((128, 64, 56, 56), True), dense((64, 64, 3, 3), True)
    scale = Strided(dense((1, 64, 1), False), torch.float32)
    prologue = Chain((Step("value"), Step("operand"), Step("mul", (0, 1))), (scale,), kept=2)
    arguments = Arguments("dense", (), (1, 1), (1, 1), (1, 1))
    block = WeightGradient(arguments, torch.bfloat16, x, x, x, weights, prologue=prologue)
    plan = planner.choose(replace(block.layer(torch.device("cpu")), machine=H100), FAMILIES).offer.plan()
    said = ptxas_says(plan, toolkit, tmp_path)
    assert plan.name == "dense/staged/weights.cu" and "serialized" not in said
    assert set(re.findall(r"(\d+) bytes spill", said)) == {"0"}


def test_a_pair_of_layers_neither_spills_nor_waits_for_each_product(toolkit, tmp_path):
    said = ptxas_says(pair_plan(H100, 96), toolkit, tmp_path)
    assert "serialized" not in said and set(re.findall(r"(\d+) bytes spill", said)) == {"0"}


@pytest.mark.parametrize("columns", [96, 160])
def test_one_product_takes_a_whole_tile(columns, toolkit, tmp_path):
    x, weights = dense((16, columns, 96, 96), True), dense((columns, columns, 3, 3), True)
    layer = layer_of(Arguments("dense", (), (1, 1), (1, 1), (1, 1)), x, x, weights, torch.bfloat16, H100)
    _, offer = planner.cheapest(layer, (each for each in STAGED.offers(layer) if each.columns == columns))
    assert "serialized" not in ptxas_says(offer.plan(), toolkit, tmp_path, "--keep", f"--keep-dir={tmp_path}")
    assert set(re.findall(r"\.m64n(\d+)k", (tmp_path / "kernel.ptx").read_text())) == {str(columns)}


def test_a_stage_with_an_odd_number_of_lines_does_not_wait_for_each_product(toolkit, tmp_path):
    x, weights, y = (
        dense((2, 4, 128, 128, 128), False),
        dense((32, 4, 3, 3, 3), False),
        dense((2, 32, 128, 128, 128), False),
    )
    layer = layer_of(Arguments("dense", (), (1,) * 3, (1,) * 3, (1,) * 3), x, y, weights, torch.bfloat16, H100)
    assert "serialized" not in ptxas_says(planner.choose(layer, [STAGED]).offer.plan(), toolkit, tmp_path)


@pytest.mark.parametrize("name", ["unet_up", "highresnet_d2"])
def test_wide_stores_are_not_split_into_words(name, toolkit, tmp_path):
    """nvcc does that to some of a thread's plain stores, and the layer then takes up to twice as long."""
    plan = planner.choose(Row(name, "float32", True, "forward").layer(H100), FAMILIES).offer.plan()
    (source := tmp_path / "kernel.cu").write_text(plan.source())
    flags = ["-std=c++17", "--expt-relaxed-constexpr", "-ptx", "-arch=compute_90a", f"-I{ROOT}"]
    subprocess.run([toolkit.nvcc, *flags, source, "-o", tmp_path / "kernel.ptx"], check=True)
    assert set(re.findall(r"st\.global\.(\w+)", (tmp_path / "kernel.ptx").read_text())) == {"v4"}


def test_the_table_for_sines_reaches_the_device(toolkit, tmp_path):
    """nvcc leaves a constant that has a constructor as zeros, which emulation does not show."""
    kernel = "__global__ void sine(float* x) { *x = fast::sin(*x); }"
    (source := tmp_path / "sine.cu").write_text(f'#include "epilogue/functions.cuh"\n{kernel}')
    flags = ["-std=c++17", "--expt-relaxed-constexpr", "-ptx", f"-I{ROOT}"]
    subprocess.run([toolkit.nvcc, *flags, source, "-o", tmp_path / "sine.ptx"], check=True)
    first = re.search(r"kTurns\[\d+\] = \{(\d+), (\d+), (\d+), (\d+),", (tmp_path / "sine.ptx").read_text())
    assert first and bytes(map(int, first.groups())) == struct.pack("f", 0.5 / math.pi)


@pytest.mark.skipif("KERNELGAUGE_WIDEN" not in os.environ, reason="builds hundreds of kernels; set KERNELGAUGE_WIDEN")
@pytest.mark.parametrize("reference", sorted(ROOT.parent.glob("problems/*/reference.py")), ids=lambda p: p.parent.name)
@pytest.mark.parametrize("gpu", GPUS, ids=NAMES)
def test_every_scored_case_keeps_within_the_limits_of_a_launch(gpu, reference, toolkit):
    """The launchers themselves say what they would ask for."""
    runs = Problem(reference.parent.name, reference, Options()).scored(on_gpu=True)
    rows = [trace.Row(run, "eval", tf32=True) for run in runs]
    traces = list(trace.traces(reference.with_name("solution.py"), ROOT, Gpu(*gpu[:3]), rows))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(Unit.build, {unit for each in traces for unit in each.units()}))
    for run, each in zip(runs, traces, strict=True):
        launches = [step for step in each.steps if isinstance(step, trace.Launch)]
        notes = ";".join(step.unit.launches(step.arguments) for step in launches)
        asked = [tuple(map(int, found)) for found in re.findall(r"(-?\d+),(-?\d+),(-?\d+),[01],", notes)]
        assert len(asked) >= len(launches) > 0, run
        for blocks, threads, shared_bytes in asked:
            assert blocks > 0 and 0 < threads <= 1024 and 0 <= shared_bytes <= gpu.shared_bytes, run
