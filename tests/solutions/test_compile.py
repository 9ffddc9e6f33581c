"""Every kernel file builds with nvcc for each architecture that its planner serves, and exports its launcher."""

import ctypes
import re
import subprocess

import pytest
import torch

from harness.build import ToolchainError, toolchain
from solutions import conv_transpose, depthwise_norm, kernel
from solutions.dense import plans as dense_plans
from solutions.dense.geometry import Dense, Side
from solutions.depthwise import box
from solutions.depthwise import plans as depthwise
from solutions.machine import Machine
from solutions.pointwise import plans as pointwise
from solutions.pool import plans as pool
from solutions.replay import cast
from solutions.stencil import search
from solutions.stencil.geometry import Stencil
from solutions.tensors import dense
from solutions.transpose_geometry import Transpose, make_axes
from solutions.windows import pooling_windows


def plans(machine, dtype):
    axes = make_axes(
        (16,) * 3, kernel_size=(4,) * 3, stride=(2,) * 3, padding=(1,) * 3, dilation=(1,) * 3, output_padding=(0,) * 3
    )
    for channels in ((64, 32, 1), (64, 1, 1), (1, 1, 8)):
        yield conv_transpose.choose(Transpose(2, *channels, axes, dtype, machine))
    layer = Dense(
        pooling_windows((16,) * 3, (3,) * 3, (1,) * 3, (1,) * 3, False),
        2,
        1,
        dense((64, 64, 3, 3, 3), False),
        dtype,
        machine,
    )
    side = Side(dense((2, 64, 16, 16, 16), True))
    for role in ("scatter", "weight"):
        yield dense_plans.general(layer, role)
        tilings = dense_plans.tilings(layer, role, side, side) if layer.tensor_cores else []
        yield from (tiling.plan() for tiling in {type(tiling): tiling for tiling in tilings}.values())
    yield dense_plans.repack(layer, side.layout, True)

    def stencil(role, pooling, size=3):
        windows = pooling_windows((16,) * 3, (size,) * 3, (1,) * 3, (0,) * 3, False)
        x, y = (dense((2, 8, *(extent,) * 3), False) for extent in (16, 17 - size))
        return Stencil(role, pooling, windows, x, y, dtype, machine)

    for role in ("forward", "weight"):
        yield from (
            plan(stencil(role, False)) for plan in (lambda s: depthwise.tuned(search.best(s)), depthwise.general)
        )
        yield (boxes := box.best(stencil(role, False))) and boxes.plan(bias=True)
    yield depthwise_norm.plan(stencil("forward", False), 1e-5)
    for plan, size in ((pool.choose, 3), (pool.choose, 16), (pool.general, 3)):
        yield plan(stencil("forward", True, size), pool.Counting())
    yield cast.plan(torch.bfloat16, False, 1)
    if machine.has_mma:
        yield pointwise.plan(pointwise.Pointwise(2, 32, 64, 999, False, torch.bfloat16, machine), "weight")


def test_the_plans_cover_every_file():
    files = {plan.file for plan in plans(Machine((9, 0), 132, 227 << 10), torch.float32)}
    assert files == {str(path.relative_to(kernel.ROOT)) for path in kernel.ROOT.glob("*/*.cu")}


@pytest.fixture
def toolkit():
    try:
        return toolchain.find_toolkit()
    except ToolchainError:
        pytest.skip("needs nvcc")


@pytest.mark.parametrize(
    ("capability", "kilobytes", "dtype"),
    [((7, 5), 64, torch.float16), ((8, 0), 163, torch.float32), ((9, 0), 227, torch.bfloat16)],
)
def test_nvcc_builds(capability, kilobytes, dtype, toolkit, tmp_path):
    flags = ["-std=c++17", "--expt-relaxed-constexpr", "-shared", "-Xcompiler=-fPIC", f"-L{toolkit.home / 'lib'}"]
    for number, plan in enumerate(filter(None, plans(Machine(capability, 80, kilobytes << 10), dtype))):
        source, library = tmp_path / f"{number}.cu", tmp_path / f"{number}.so"
        source.write_text(plan.source())
        command = [toolkit.nvcc, *flags, toolchain.gencode(capability), f"-I{kernel.ROOT}", source, "-o", library]
        subprocess.run(command, check=True)
        assert hasattr(ctypes.CDLL(library), "launch"), plan.file


@pytest.mark.parametrize(("size", "stride", "filters", "role"), [(2, 2, 64, "scatter"), (3, 1, 32, "gather")])
def test_wide_stores_are_not_split_into_words(size, stride, filters, role, toolkit, tmp_path):
    """nvcc does that to some of a thread's plain stores, and the layer then takes up to twice as long."""
    windows = pooling_windows((128,) * 3, (size,) * 3, (stride,) * 3, (size - 2,) * 3, False)
    weight = dense((filters, 32, *(size,) * 3), True)
    layer = Dense(windows, 2, 1, weight, torch.float32, Machine((9, 0), 132, 227 << 10))
    sides = [Side(dense((2, channels, *(n,) * 3), True)) for channels, n in ((32, 128), (filters, 128 // stride))]
    sides = sides if role == "gather" else sides[::-1]
    (source := tmp_path / "kernel.cu").write_text(dense_plans.choose(layer, role, *sides).tiling.plan().source())
    flags = ["-std=c++17", "--expt-relaxed-constexpr", "-ptx", "-arch=compute_90a", f"-I{kernel.ROOT}"]
    subprocess.run([toolkit.nvcc, *flags, source, "-o", tmp_path / "kernel.ptx"], check=True)
    assert set(re.findall(r"st\.global\.(\w+)", (tmp_path / "kernel.ptx").read_text())) == {"v4"}
