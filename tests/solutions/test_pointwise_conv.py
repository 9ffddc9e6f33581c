import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import solutions
from harness.problem.locate import ROOT
from tests.solutions import oracle


def ours(module):
    geometry = module.stride, module.padding, module.dilation
    module.forward = lambda x: torch.ops.kernelgauge.pointwise_conv(x, module.weight, module.bias, *geometry)
    return module


def check(device, size, filters, layout, dtype=torch.bfloat16, bias=True):
    kind = nn.Conv2d if len(size) == 4 else nn.Conv3d
    module, reference = (kind(size[1], filters, 1, bias=bias) for _ in range(2))
    oracle.check(ours(module.to(device, dtype)), reference, torch.randn(size, device=device, dtype=dtype), layout)


@oracle.seeds(on_cpu=7, on_gpu=60)
def test_any_sizes_and_layout(device, seed, chosen):
    draw = random.Random(seed)
    channels = [1, 3, 8, 20, 33, 64, 70] + [129, 256, 1000] * (device == "cuda")
    extents = [1, 2, 3, 7, 8] + [31, 40] * (device == "cuda")
    size = draw.choice([1, 2, 5]), draw.choice(channels), *draw.choices(extents, k=draw.choice([2, 3]))
    dtype = torch.float16 if device == "cuda" and seed % 4 == 0 else torch.bfloat16
    check(device, size, draw.choice(channels), oracle.LAYOUTS[seed % 7], dtype, bias=seed % 3 > 0)
    assert chosen.families() == ["pointwise"] * 3


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_long_sum_is_made_in_parts(device, layout, chosen):
    check(device, (3, 5, 21, 23), 9, layout)
    assert chosen[1].offer.settings.slices > 1


@pytest.mark.parametrize("layout", ["first", "last"])
def test_conv2d_can_get_the_kernel(device, layout, force):
    chosen, x = force("pointwise"), torch.randn(3, 5, 7, 8, device=device, dtype=torch.bfloat16)
    oracle.check(solutions.Conv2d(5, 9, 1).to(device, x.dtype), nn.Conv2d(5, 9, 1), x, layout)
    assert chosen.families() == ["pointwise"] * 3


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_nan_stays_in_its_position(device, layout):
    module = ours(nn.Conv2d(5, 9, 1).to(device, torch.bfloat16))
    x = torch.randn(3, 5, 3, 3, device=device, dtype=torch.bfloat16)
    x[1, 0, 0, 0] = x[1, 4, 2, 2] = torch.nan
    assert torch.equal(module(oracle.arrange(x, layout)).isnan(), x.isnan().any(1, keepdim=True).expand(3, 9, 3, 3))


def test_other_layers_are_refused():
    with pytest.raises(ValueError, match="pointwise"):
        ours(nn.Conv2d(2, 2, 3).bfloat16())(torch.randn(1, 2, 4, 4).bfloat16())


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_no_copy_reaches_past_a_tensor_that_ends_inside_a_vector():
    program = f"from {__name__} import check\nfor size in (1, 1, 1, 1), (3, 5, 3, 7): check('cuda', size, 3, 'first')"
    command = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=1", sys.executable, "-c", program]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
    if "Device not supported" in run.stdout:
        pytest.skip("compute-sanitizer cannot attach to this GPU")
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_past_two_to_the_31_elements(form):
    module = ours(nn.Conv2d(33, 33, 1).to("cuda", torch.bfloat16))
    x = torch.empty(3, 33, 4701, 4701, device="cuda", dtype=torch.bfloat16, memory_format=form).zero_()
    corner = x[-1:, :, -1:].normal_().cpu().double()
    y = module(x)
    weight, bias = (parameter.detach().cpu().double() for parameter in module.parameters())
    oracle.assert_close(y[-1:, :, -1:].detach(), nn.functional.conv2d(corner, weight, bias))
    (dweight,) = torch.autograd.grad(y, module.weight, x)
    oracle.assert_close(dweight[..., 0, 0], corner[0, :, 0] @ corner[0, :, 0].T)
