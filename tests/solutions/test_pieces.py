"""A tensor that a graph cuts into pieces is worked on whole, where all of them are treated alike."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from solutions.graph.canonical.pieces import join_pieces
from tests.solutions.gradients import check_step
from tests.solutions.test_chains import Block


def sums(a, b, *places, dim=1, then=torch.neg):
    return [then(a.narrow(dim, *place) + b.narrow(dim, *place)) for place in places]


# Each has the sums and the parts of concatenations that should be left.
GRAPHS = {
    "all pieces": (lambda a, b: sums(a, b, (0, 2), (2, 1), (3, 3)), 1, 0),
    "of unlike tensors": (lambda a, b: sums(a, b[:, :5].exp(), (1, 2), (3, 2)), 1, 0),
    "along the last axis": (lambda a, b: sums(a, b, (-2, 2), (0, 2), dim=-1), 1, 0),
    "of splits": (lambda a, b: [-(p + q) for p, q in zip(a.chunk(3, 1), b.split([2, 2, 2], 1), strict=True)], 1, 0),
    "in turn": (lambda a, b: [-(p + q + p) for p, q in zip(a.chunk(2, 1), b.chunk(2, 1), strict=True)], 2, 0),
    "with a gap": (lambda a, b: sums(a, b, (0, 2), (3, 3)), 2, 0),
    "overlapping": (lambda a, b: sums(a, b, (0, 4), (3, 3)), 2, 0),
    "returned": (lambda a, b: sums(a, b, (0, 3), (3, 3), then=lambda y: y), 2, 0),
    "flattened": (lambda a, b: sums(a, b, (0, 3), (3, 3), then=lambda y: -y.view(-1)), 2, 0),
    "broadcast": (lambda a, b: sums(a, b.sum(0, keepdim=True), (0, 3), (3, 3)), 2, 0),
    "crossed": (lambda a, b: [-(a[:, :3] + b[:, 3:]), -(a[:, 3:] + b[:, :3])], 2, 0),
    "stepped": (lambda a, b: [-(a[:, :4:2] + b[:, :2]), -(a[:, 2:4] + b[:, 2:4])], 2, 0),
    "scaled": (lambda a, b: [-a[:, :3].add(b[:, :3], alpha=2), -(a[:, 3:] + b[:, 3:])], 2, 0),
    "rejoined": (lambda a, b: [torch.cat([b, *a.chunk(3, 1), b[:, :-2], b[:, -2:]], 1)], 0, 3),
    "exchanged": (lambda a, b: [torch.cat([a[:, 3:], a[:, :3]], 1)], 0, 2),
    "partly joined": (lambda a, b: [torch.cat([*a.chunk(3, 1)[1:], b], 1)], 0, 3),
    "stacked": (lambda a, b: [torch.cat(a.chunk(2, 1))], 0, 2),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_values_and_strides_stay(name):
    (function, *counts), given = GRAPHS[name], [torch.randn(2, 6, 4) for _ in range(2)]
    module = make_fx(function, tracing_mode="fake")(*given)
    join_pieces(module.graph)
    module.recompile()
    torch.testing.assert_close(module(*given), function(*given), rtol=0, atol=0, check_stride=True)
    adds, cats = ([n for n in module.graph.nodes if n.name.startswith(kind)] for kind in ("add", "cat"))
    assert [len(adds), sum(len(each.args[0]) for each in cats)] == counts


def densely(first, second, last, x):
    seen = [x]
    for layer in (first, second):
        seen.append(layer(torch.cat(seen, 1)))
    return last(torch.cat(seen, 1))


def in_halves(first, second, last, x):
    seen = first(x).chunk(2, 1)
    return last(torch.cat([*seen, seen[1] + second(seen[1])], 1))


def test_a_dense_blocks_gradients_are_added_in_the_passes_of_its_norms(device, fusing, as_if_large):
    layers = (nn.Sequential(nn.BatchNorm2d(n), nn.Conv2d(n, 16, 1, bias=False)) for n in (16, 32, 48))
    report = check_step(Block(densely, *layers), torch.randn(2, 16, 4, 4), device, torch.bfloat16, "last")
    assert "on 2x32x4x4 bfloat16: sub, sub, mul, sub, mul, add became elementwise" in report


def test_halves_are_written_into_their_concatenation(device, fusing, as_if_large):
    sizes = (16, 32), (16, 16), (48, 16)
    model = Block(in_halves, *(nn.Sequential(nn.Conv2d(*each, 1, bias=False), nn.Tanh()) for each in sizes))
    assert check_step(model, torch.randn(2, 16, 4, 4), device, torch.bfloat16, "last").count("cat became") == 2
