"""The oracle's gradients of a dense convolution come from PyTorch's own kernels, if those can take it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.judge.oracle.without_cudnn import WithoutCudnn


@pytest.mark.parametrize(
    ("groups", "dtype", "fits", "with_cudnn"),
    [
        (1, torch.float64, True, [False]),
        (1, torch.float64, False, [False, True]),
        (2, torch.float64, True, [True]),
        (1, torch.float32, True, [True]),
    ],
)
def test_gradients_stay_and_cudnn_is_back_afterwards(groups, dtype, fits, with_cudnn):
    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.convolution_backward.default:
                seen.append(torch.backends.cudnn.enabled)
                if not (fits or seen[-1]):
                    raise torch.OutOfMemoryError
            return func(*args, **(kwargs or {}))

    def gradients():
        return torch.autograd.grad(layer(x).square().sum(), [x, *layer.parameters()])

    layer, x = torch.nn.Conv2d(4, 4, 3, groups=groups, dtype=dtype), torch.randn(2, 4, 5, 5, dtype=dtype)
    x.requires_grad_()
    seen, expected = [], gradients()
    with Kernels(), WithoutCudnn():
        torch.testing.assert_close(gradients(), expected)
    assert seen == with_cudnn and torch.backends.cudnn.enabled
