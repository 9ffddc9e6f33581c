"""A block writes over an operand where a graph holds most memory, and never over what anyone still needs."""

import functools
import random

import pytest
import torch
from torch import nn

from solutions.geometry import last_format, machine_of
from solutions.graph import compiling
from solutions.ops import fused
from tests.solutions.gradients import check_step
from tests.solutions.oracle import DTYPES, arrange, seeds
from tests.solutions.test_chains import Block, check
from tests.solutions.test_elementwise import bare  # noqa: F401
from tests.solutions.test_tensor_maps import offer_of

pytestmark = pytest.mark.usefixtures("as_if_large", "fusing")


@pytest.fixture(params=[False, True], ids=["as traced", "compiled"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(compiling, "COMPILED", ("cuda", "cpu")[: 1 + request.param])
    torch.compiler.reset()


@pytest.fixture
def in_place(monkeypatch):
    """Lists, for each call of a block that is built to work in place, whether a result lies where an operand does."""

    def call(key, tensors):
        results = usual(key, tensors)
        if (block := fused.BLOCKS[key[0]].block).in_place:
            operands = {each.data_ptr() for each in tensors[3:][: len(block.given)]}
            found.append(any(each.data_ptr() in operands for each in results))
        return results

    found, usual = [], fused._call
    monkeypatch.setattr(fused, "_call", call)
    return found


def widening(function):
    return Block(function, nn.Conv2d(8, 32, 1, bias=False), nn.BatchNorm2d(32))


@pytest.mark.usefixtures("bare")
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
@pytest.mark.usefixtures("bare")
def test_what_is_still_needed_stays(device, in_place, function):
    check(widening(function), torch.randn(2, 8, 6, 8), device=device, dtype=torch.bfloat16, layout="last")
    assert not in_place


@pytest.mark.usefixtures("bare")
def test_a_backward_pass_writes_over_what_was_saved_unless_the_graph_is_kept(device, in_place, either_way):
    model, x = widening(lambda layer, norm, x: norm(layer(x)).tanh()), torch.randn(2, 8, 6, 8)
    check_step(model, x, device, torch.bfloat16, "last")
    with torch.enable_grad():
        loss = model(arrange(x.to(device, torch.bfloat16), "last").requires_grad_()).square().sum()
    first, second = (torch.autograd.grad(loss, [*model.parameters()], retain_graph=kept) for kept in (True, False))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert in_place and all(in_place)


@pytest.mark.usefixtures("bare")
def test_an_open_size_needs_no_further_graph(device, in_place, either_way):
    plain = widening(lambda layer, norm, x: norm(layer(x)).relu()).to(device, torch.bfloat16)
    model = torch.compile(plain, backend=compiling.backend, dynamic=True)
    for size in (2, 8, 6, 10), (3, 8, 7, 9):
        x = arrange(torch.randn(size).to(device, torch.bfloat16), "last")
        torch.testing.assert_close(model(x), plain(x), rtol=0, atol=5e-2)
    assert in_place == [True, True]


def residual(first, second, x):
    """On a CPU, the tracer expects a volume to leave a layer in channels first."""
    last = functools.partial(torch.Tensor.contiguous, memory_format=last_format(x))
    return (last(first(x)) + last(second(x))).relu()


@seeds(12, 60)
def test_any_family_writes_over_its_residual(device, in_place, fusing, seed):
    draw, family = random.Random(seed), ("staged", "stencil", "phased", "flat", "gather", "pointwise")[seed % 6]
    axes, channels = draw.choice((2, 2, 3)), draw.choice((6, 21) if family == "flat" else (16, 24, 72))
    kind, size = getattr(nn, f"Conv{'Transpose' * (family == 'phased')}{axes}d"), 1 if family == "pointwise" else 3
    settings = (2, 1, 1) if family == "phased" else (1, size // 2)
    taken, groups = (channels, channels) if family == "stencil" else (16, 1)
    layers = [kind(taken, channels, size, *settings, groups=groups) for _ in range(2)]
    model = Block(residual, *layers).to(memory_format=(torch.channels_last, torch.channels_last_3d)[axes - 2])
    x = torch.randn(draw.choice((1, 3)), taken, *(draw.randint(3, (19, 7)[axes - 2]) for _ in range(axes)))
    fusing(family, seed=seed)
    dtype, layout = DTYPES[1 if family == "pointwise" else seed // 6 % 3], "first" if family == "flat" else "last"
    assert "left to PyTorch" not in check(model, x, device=device, dtype=dtype, layout=layout)
    assert in_place and all(in_place)


@pytest.mark.parametrize(("apart", "samples"), [(False, 3), (True, 3), (True, 1)])
def test_a_layer_with_a_prologue_writes_over_its_residual(device, in_place, either_way, fusing, apart, samples):
    def function(first, norm, second, x):
        return second(norm(x).relu()) + first(x)

    if apart and not machine_of(torch.device(device)).has_wgmma:
        pytest.skip("only Hopper has a crew that works apart")
    model = Block(function, nn.Conv2d(16, 40, 1), nn.BatchNorm2d(16).eval(), nn.Conv2d(16, 40, 3, padding=1))
    fusing("staged", where=lambda offer: offer.apart == apart or not offer.layer.fusion.streams)
    check(model, torch.randn(samples, 16, 11, 13), device=device, dtype=torch.bfloat16, layout="last")
    assert in_place and all(in_place)
    (block,) = (each.block for each in fused.BLOCKS.values() if each.block.in_place)
    assert block.prologue.operands and offer_of(device).tray.queued == apart


def test_a_layer_does_not_write_over_its_own_input(device, in_place):
    model = Block(lambda first, second, x: second(y := first(x)) + y, nn.Conv2d(8, 32, 1), nn.Conv2d(32, 32, 3, 1, 1))
    check(model, torch.randn(2, 8, 6, 8), device=device, dtype=torch.bfloat16, layout="last")
    assert not in_place
