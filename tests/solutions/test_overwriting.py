"""A pass writes over an operand where a graph holds most memory, and never over what anyone still needs."""

import pytest
import torch
from torch import nn

from solutions.graph import compiling
from solutions.ops import fused
from solutions.ops.elementwise import InPlace
from tests.solutions.gradients import check_step
from tests.solutions.oracle import arrange
from tests.solutions.test_chains import Block, check
from tests.solutions.test_elementwise import bare  # noqa: F401

pytestmark = pytest.mark.usefixtures("as_if_large", "fusing", "bare")


@pytest.fixture(params=[False, True], ids=["as traced", "compiled"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(compiling, "COMPILED", ("cuda", "cpu")[: 1 + request.param])
    torch.compiler.reset()


@pytest.fixture
def in_place(monkeypatch):
    """Lists, for each call of a block that is built to work in place, whether a result lies where an operand does."""

    def call(key, tensors):
        results = usual(key, tensors)
        if isinstance(block := fused.BLOCKS[key[0]].block, InPlace):
            operands = {each.data_ptr() for each in tensors[3:][: len(block.given)]}
            found.append(any(each.data_ptr() in operands for each in results))
        return results

    found, usual = [], fused._call
    monkeypatch.setattr(fused, "_call", call)
    return found


def widening(function):
    return Block(function, nn.Conv2d(8, 32, 1, bias=False), nn.BatchNorm2d(32))


def test_a_norm_takes_the_place_of_its_layers_output(device, in_place, either_way):
    model = widening(lambda layer, norm, x: norm(layer(x)).relu())
    check(model, torch.randn(2, 8, 6, 8), device=device, dtype=torch.bfloat16, layout="last")
    assert in_place and all(in_place)


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, norm, x: (y := layer(x), norm(y)),
        lambda layer, norm, x: (norm(y := layer(x)), y[:, 3].detach()),
        lambda layer, norm, x: norm(y := layer(x)) + y[:, :1],
        lambda layer, norm, x: (layer(x).mean(), norm(x.repeat(1, 4, 1, 1)), x * layer.weight[0]),
        lambda layer, norm, x: (torch.cat([y := layer(x), y.tanh()]), norm(y)),
    ],
    ids=["returned", "a view is returned", "read twice", "an input", "a part"],
)
def test_what_is_still_needed_stays(device, in_place, function):
    check(widening(function), torch.randn(2, 8, 6, 8), device=device, dtype=torch.bfloat16, layout="last")
    assert not in_place


def test_a_backward_pass_writes_over_what_was_saved_unless_the_graph_is_kept(device, in_place, either_way):
    model, x = widening(lambda layer, norm, x: norm(layer(x)).tanh()), torch.randn(2, 8, 6, 8)
    check_step(model, x, device, torch.bfloat16, "last")
    with torch.enable_grad():
        loss = model(arrange(x.to(device, torch.bfloat16), "last").requires_grad_()).square().sum()
    first, second = (torch.autograd.grad(loss, [*model.parameters()], retain_graph=kept) for kept in (True, False))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert in_place and all(in_place)


def test_an_open_size_needs_no_further_graph(device, in_place, either_way):
    plain = widening(lambda layer, norm, x: norm(layer(x)).relu()).to(device, torch.bfloat16)
    model = torch.compile(plain, backend=compiling.backend, dynamic=True)
    for size in (2, 8, 6, 10), (3, 8, 7, 9):
        x = arrange(torch.randn(size).to(device, torch.bfloat16), "last")
        torch.testing.assert_close(model(x), plain(x), rtol=0, atol=5e-2)
    assert in_place == [True, True]
