"""What lies between two convolutions goes to channels last, and no caller or operator can tell."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from solutions.ops import fused
from tests.solutions.gradients import check_step
from tests.solutions.oracle import arrange
from tests.solutions.small_models import assert_alike, traits
from tests.solutions.test_chains import Block

pytestmark = pytest.mark.usefixtures("fusing")


@torch.library.custom_op("tests::memory_order", mutates_args=())
def memory_order(x: torch.Tensor) -> torch.Tensor:
    """Stands for an extension that counts on a contiguous input."""
    return x.as_strided((x.numel(),), (1,)).clone()


memory_order.register_fake(lambda x: x.new_empty(x.numel()))


def around(function):
    return Block(function, nn.Conv2d(8, 16, 1), nn.Conv2d(16, 8, 1))


def sources_in_channels_last():
    """A block that has a finish is listed without it too, so like sources count once."""
    return [each.channels_last for each in dict.fromkeys(own.block.source for own in fused.BLOCKS.values())]


BETWEEN = {
    "a result and its views": lambda y: (y, y.view(2, -1), y[:, 3]),
    "a view that joins channels and space": lambda y: (y.view(2, -1).cumsum(1), y.view(2, 4, -1).amax(2)),
    "an unknown operator": lambda y: (memory_order(y), y.view(torch.int32).float().sign()),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_others_get_the_strides_that_they_would_in_eager_pytorch(device, name):
    def function(first, second, x):
        y = first(x).exp()
        return second(F.interpolate(torch.cat([y, y], 2), scale_factor=2)), *BETWEEN[name](y)

    plain, x = around(function).to(device), torch.randn(2, 8, 6, 8, device=device) / 4
    found, expected = solutions.fuse(copy.deepcopy(plain))(x), plain(x)
    assert_alike(found, expected)
    assert [each.stride() for each in found] == [each.stride() for each in expected]
    assert traits(found) == traits(expected) and sources_in_channels_last() == [False, True]


@pytest.mark.parametrize("norm", [nn.InstanceNorm2d(16, affine=True, track_running_stats=True), nn.GroupNorm(4, 16)])
def test_a_norm_that_asks_for_a_contiguous_input_stays_in_channels_last_in_both_passes(device, norm):
    model = around(lambda first, second, norm, x: second(F.elu_(norm(first(x).contiguous()))))
    model.layers.append(copy.deepcopy(norm))
    with torch.enable_grad():
        check_step(model, torch.randn(2, 8, 6, 8), device)
    layouts = [layout for each in fused.BLOCKS.values() for layout in (each.block.source, *each.block.given)]
    wide = [each for each in layouts if each.elements == 2 * 16 * 6 * 8]
    assert len(wide) >= 4 and all(each.channels_last for each in wide)


def test_a_global_pool_in_channels_last_does_not_keep_the_rest_contiguous(device):
    """It ends in an `as_strided`."""
    plain = around(lambda first, second, x: F.adaptive_avg_pool2d(second(first(x).exp().contiguous()).exp(), 1))
    plain, x = plain.to(device), arrange(torch.randn(2, 8, 6, 8, device=device) / 4, "last")
    plain.to(memory_format=torch.channels_last)
    found, expected = solutions.fuse(copy.deepcopy(plain))(x), plain(x)
    assert_alike(found, expected)
    assert found.stride() == expected.stride() and all(sources_in_channels_last())
