"""Small models around one layer, so that tests share a few builds, and their comparison with eager PyTorch."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import solutions

FUSED = "convolution, relu became"
RUNS = 3  # Before a pass is played: torch watches the first call, the second is noted, and the third is recorded.


class Net(nn.Module):
    """Its function takes the model and the inputs."""

    def __init__(self, function=lambda net, x: net.block(x)):
        super().__init__()
        self.conv, self.function = nn.Conv2d(8, 8, 3, padding=1), function
        self.register_buffer("count", torch.tensor(0))

    def block(self, x):
        return self.conv(x).relu()

    def forward(self, *arguments, **keywords):
        return self.function(self, *arguments, **keywords)


def layers_in_report(model):
    """Returns the report without its summary."""
    return solutions.report(model).rpartition("\n\n")[2]


def image(device):
    return torch.randn(2, 8, 6, 8, device=device)


def assert_alike(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2, equal_nan=True)


def traits(values):
    """Returns each tensor's class, whether it requires gradients, and the first tensor that shares its memory."""
    tensors = [each for each in tree_leaves(values) if torch.is_tensor(each) and each.numel()]
    memories = [each.untyped_storage().data_ptr() for each in tensors]
    return [(type(t), t.requires_grad, memories.index(memory)) for t, memory in zip(tensors, memories, strict=True)]


def compare(function, device, inputs=lambda x, call: (x,), wrap=lambda model: model, calls=2):
    """Compares the results, the inputs and the buffers of some calls with eager PyTorch's, and returns the report."""
    plain = Net(function).to(device)
    model = solutions.fuse(copy.deepcopy(plain))
    run = wrap(model)
    for call in range(calls):
        x = image(device)
        ours, theirs = inputs(x.clone(), call), inputs(x.clone(), call)
        found, expected = (ours, run(*ours), model.count), (theirs, plain(*theirs), plain.count)
        assert_alike(found, expected)
        assert traits(found) == traits(expected)
    return layers_in_report(model)
