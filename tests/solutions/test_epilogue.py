"""Every forward kernel shows each finished sum to the visitor once, with its true sample, channel and position."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import solutions
from solutions.ops.families import FAMILIES
from solutions.runtime import Plan
from solutions.runtime.kernel import Kernel
from tests.solutions.oracle import arrange, assert_close

FUSED = """#define KG_FUSED
#include "epilogue/reductions.cuh"
struct Fused {
  static constexpr bool kExists = true, kStores = true, kPrologue = false, kPrefetches = true;
  static constexpr int kTensors = 0;
  using Pool = OfSum;
  template <Moment kMoment, class Tile>
  static __device__ __forceinline__ void run(const Tile& t, const Strided*) {
#pragma unroll
    for (int k = 0; k < Tile::kCells * Tile::kChannels * (kMoment == Moment::kSummed); ++k) {
      const int i = k % Tile::kCells, j = k / Tile::kCells;
      t.at(i, j) = 2 * t.at(i, j) + (t.cells[i].n * 11 + t.channel(j).index * 5 + t.cells[i].position) % 31;
    }
  }
};"""
HALF, FULL = torch.bfloat16, torch.float32


def rows_march(offer):
    return offer.layer.view.rows_as_depth


def images_march(offer):
    return offer.layer.view.batch_as_depth


def unfolded(offer):
    return offer.d.fold == offer.h.fold == 1


def anything(offer):
    return True


# The family, which of its offers, the module, its arguments, the input's shape, its layout and its type.
CASES = [
    ("staged", lambda o: o.relay_words, "Conv2d", (8, 20, 3, 1, 1), (3, 8, 5, 19), "first", HALF),
    ("staged", lambda o: o.store > 1, "Conv3d", (8, 16, 2, 1, 0, 2, 2), (2, 8, 4, 5, 10), "first", FULL),
    ("staged", lambda o: o.runs_down, "ConvTranspose3d", (8, 24, 2), (2, 8, 2, 9, 4), "last", HALF),
    ("flat", anything, "Conv3d", (6, 20, 2, (1, 2, 1), 1, 1, 2), (2, 6, 3, 5, 9), "first", HALF),
    ("flat", anything, "ConvTranspose2d", (3, 10, 3, 2), (2, 3, 4, 5), "first", FULL),
    ("staged", lambda o: o.relay_words, "Conv2d", (21, 21, 3, 1, 1), (3, 21, 5, 19), "last", HALF),
    ("gather", anything, "Conv3d", (16, 24, 2, 2, 1, 1, 2), (2, 16, 3, 4, 5), "last", HALF),
    ("phased", unfolded, "ConvTranspose3d", (8, 4, 3, 2, 1, 1), (2, 8, 2, 3, 4), "first", HALF),
    ("phased", unfolded, "ConvTranspose3d", (16, 16, 2, 2, 0, 0, 2), (2, 16, 2, 3, 4), "last", FULL),
    ("narrow", anything, "ConvTranspose3d", (8, 2, 4, 2, 1), (2, 8, 3, 5, 6), "first", HALF),
    ("pointwise", anything, "Conv2d", (5, 35, 1), (3, 5, 6, 7), "first", HALF),
    ("pointwise", anything, "Conv2d", (5, 35, 1), (3, 5, 6, 7), "last", HALF),
    ("dense_general", anything, "Conv3d", (4, 6, 2, 1, 0, 1, 2), (2, 4, 3, 4, 5), "last", FULL),
    ("stencil", rows_march, "Conv3d", (4, 8, (1, 3, 3), 1, (0, 2, 2), 2, 4), (2, 4, 3, 7, 8), "last", FULL),
    ("stencil", images_march, "Conv2d", (3, 3, 3, 1, 1, 1, 3), (4, 3, 6, 8), "first", HALF),
    ("box", anything, "Conv2d", (2, 2, 3, 1, 1, 1, 2), (3, 2, 9, 20), "first", HALF),
    ("box", anything, "Conv3d", (2, 2, 3, 1, 1, 1, 2), (2, 2, 3, 9, 10), "first", FULL),
    ("cells", anything, "ConvTranspose3d", (2, 4, 3, 2, 1, 0, 2), (2, 2, 5, 4, 3), "first", FULL),
    ("depthwise_general", anything, "Conv2d", (2, 4, 2, 1, 0, 1, 2), (2, 2, 4, 5), "first", FULL),
    ("pool_stencil", anything, "AvgPool3d", ((2, 1, 1),), (2, 3, 4, 5, 6), "first", FULL),
    ("runs", anything, "AvgPool3d", ((1, 5, 6),), (2, 3, 4, 5, 6), "first", FULL),
    ("runs", anything, "AvgPool3d", ((1, 5, 6),), (2, 8, 4, 5, 6), "last", FULL),
    ("images", anything, "AdaptiveAvgPool3d", ((3, 2, 4),), (2, 3, 4, 5, 6), "first", FULL),
    ("images", anything, "AvgPool2d", (4, 1), (3, 3, 5, 6), "last", FULL),
    ("max_stencil", anything, "MaxPool2d", (3, 2, 1), (2, 3, 7, 8), "first", FULL),
    ("max_general", anything, "MaxPool3d", (2,), (2, 3, 4, 5, 6), "last", FULL),
    ("pool_general", anything, "AvgPool3d", (2,), (2, 3, 4, 5, 6), "last", FULL),
]


def test_the_cases_cover_every_family():
    """The family "broadcast" makes only gradients."""
    assert {case[0] for case in CASES} | {"broadcast"} == {family.name for family in FAMILIES}


@torch.no_grad()
@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_the_visitor_knows_each_site(case, device, force, monkeypatch):
    family, where, kind, arguments, shape, layout, dtype = case
    source, make, chosen = Plan.source, Kernel.__init__, force(family, where=where)

    def with_size(kernel, plan, further=()):
        make(kernel, plan, [*plan.call.target.size[2:], 0, 0, 0, 0])

    monkeypatch.setattr(Plan, "source", lambda plan: source(replace(plan, fused=FUSED)))
    monkeypatch.setattr(Kernel, "__init__", with_size)
    ours, theirs = getattr(solutions, kind)(*arguments).to(device, dtype), getattr(nn, kind)(*arguments).double()
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(shape).to(dtype)
    y = theirs(x.double())
    n, c, position = torch.meshgrid(*map(torch.arange, y.flatten(2).shape), indexing="ij")
    expected = 2 * y + ((n * 11 + c * 5 + position) % 31).view(y.shape)
    assert_close(ours(arrange(x.to(device), layout)), expected, tf32=True)
    assert chosen.families() == [family] and where(chosen[0].offer)
