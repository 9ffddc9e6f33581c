"""Where there is no compiler, a warm cache serves, and PyTorch stands in for each kernel that it lacks."""

import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from harness.build import NoCompiler
from harness.build.cache import cache_root
from solutions.epilogue.operations import OPERATIONS
from solutions.ops import interpreting, stand_ins
from solutions.ops.functions import depthwise_conv3d_norm_gelu
from solutions.runtime import kernel
from tests.solutions import test_chains, test_concatenation, test_folding
from tests.solutions.gradients import check_step
from tests.solutions.oracle import seeds
from tests.solutions.serving import serve
from tests.solutions.test_folding import folding as folding

pytestmark = pytest.mark.filterwarnings("ignore:kernelgauge lacks")


@pytest.fixture
def missing(monkeypatch):
    """No kernel can be built. It lists the warnings."""
    monkeypatch.setattr(kernel, "_built", lambda *given: "no compiler was found")
    monkeypatch.setattr(kernel, "SHIPPED", {})
    monkeypatch.setattr(stand_ins, "JOURNAL", types.SimpleNamespace(supervised=False))
    monkeypatch.setattr(stand_ins, "_has_compilers", lambda with_cuda: False)
    monkeypatch.setattr(stand_ins, "_WARNED", [])
    return stand_ins._WARNED


WARM = """
from solutions.graph import compiling
compiling.device_type = lambda values: "cpu"
model, x, fused, plain = torch.load(sys.argv[1], weights_only=False)
with torch.no_grad(), warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    assert torch.equal(model(x), fused) and torch.equal(kernelgauge.conv2d(x, model[0].weight), plain)
    print(sum("kernelgauge lacks" in str(each.message) for each in seen))
    for step in 2, 3:
        found = kernelgauge.conv2d(x, model[0].weight, dilation=(1, step), stride=step)
        assert torch.equal(found, torch.conv2d(x, model[0].weight, dilation=(1, step), stride=step))
    print(sum("kernelgauge lacks" in str(each.message) for each in seen))
"""


def test_a_warm_cache_serves_and_what_it_lacks_gets_one_warning(fusing, tmp_path):
    model, x = solutions.fuse(nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU())), torch.randn(2, 8, 6, 8)
    torch.save((model, x, model(x), solutions.conv2d(x, model[0].weight)), tmp_path / "model.pt")
    assert serve(WARM, tmp_path / "model.pt", cache=cache_root(), scratch=tmp_path).split() == ["0", "1"]


def test_under_the_harness_a_missing_compiler_stays_an_error(fusing, monkeypatch):
    monkeypatch.setattr(kernel, "_built", lambda *given: "no compiler was found")
    with pytest.raises(NoCompiler):
        solutions.conv1d(torch.ones(1, 1, 4), torch.ones(1, 1, 2))


def test_pytorch_has_each_operation_of_a_chain():
    for name in OPERATIONS:
        assert name in interpreting.FUNCTIONS or callable(getattr(torch, name, None) or getattr(F, name))


@seeds(16, 48)
def test_it_stands_in_for_any_block(device, seed, fusing, missing, monkeypatch):
    test_chains.test_any_chain_around_any_convolution(device, seed, fusing, monkeypatch)
    assert len(missing) == 1


@seeds(2, 8)
def test_it_stands_in_for_partial_results_folded_averages_and_parts(device, seed, fusing, folding, missing):
    test_folding.test_an_average_folds_through_scales_and_shifts(device, seed, folding)
    test_chains.test_channels_that_no_tile_holds_are_reduced_in_parts(device, seed, fusing)
    test_concatenation.test_any_family_writes_a_part_along_any_of_the_first_axes(device, seed, fusing)
    assert len(missing) == 1


def test_it_stands_in_for_a_training_step(device, fusing, as_if_large, launches, missing):
    """The C++ that plays tapes is there, as in a warm cache, so the later steps would be recorded."""
    layers = nn.Conv2d(16, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.SiLU(), nn.ConvTranspose2d(16, 16, 3, 2, 1, 1)
    report = check_step(nn.Sequential(*layers), torch.randn(2, 16, 8, 8), device, torch.bfloat16, "last")
    assert "weights' gradient" in report and "walk.cu" in report and missing
    assert "replays each block by itself" in report


@pytest.mark.parametrize("needs_gradients", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda own, x, w: own.conv2d(x, w, w[0, :, 0, 0], stride=2, padding=(0, 3), dilation=(1, 2)),
        lambda own, x, w: own.conv_transpose2d(x, w, w[0, :, 0, 0], 2, (0, 2), 1),
        lambda own, x, w: own.avg_pool1d(x[0], 3, 2, 1, True, False),
        lambda own, x, w: own.avg_pool2d(x, 3, 2, 1, True, divisor_override=2),
        lambda own, x, w: own.adaptive_avg_pool2d(x, (None, 3)),
        lambda own, x, w: own.max_pool2d(x, 2, 1, 1, 2),
        lambda own, x, w: own.max_pool2d(x[0], 3, 2, return_indices=True),
    ],
)
def test_it_stands_in_for_each_operator(device, missing, call, needs_gradients):
    x, w = (torch.randn(size, device=device).double() for size in ((2, 4, 7, 9), (4, 4, 3, 3)))
    found, expected = (call(own, x.requires_grad_(needs_gradients), w) for own in (solutions, F))
    torch.testing.assert_close(found, expected)
    if needs_gradients:
        torch.testing.assert_close(*(torch.autograd.grad(y[0].square().sum(), x) for y in (found, expected)))
    assert len(missing) == 1


def test_it_stands_in_for_the_fused_norm(device, missing):
    x, w, scale = (torch.randn(size, device=device) for size in ((2, 4, 5, 6, 7), (4, 1, 3, 3, 3), (4,)))
    expected = F.gelu(F.group_norm(F.conv3d(x, w, padding=1, groups=4), 4, scale, -scale))
    torch.testing.assert_close(depthwise_conv3d_norm_gelu(x, w, scale, -scale, padding=1), expected)
