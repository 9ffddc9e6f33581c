"""Every operator reaches every family through one planner, and a launch's structs agree with its kernel's."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import pytest
import torch

import solutions
from benchmarks.tune.rows import Row
from harness.build import BuildError, NotEmulated
from solutions.geometry import Arguments, Fusion, Machine, dense
from solutions.geometry.machine import EMULATED
from solutions.kernels.dense.flat import gemm as flat
from solutions.kernels.depthwise.stencil import STENCIL
from solutions.ops.binding import gradient_layers
from solutions.ops.families import FAMILIES
from solutions.ops.operator import layer_of
from solutions.replay import cast
from solutions.runtime import RATES, Family, Offer, Rates, planner
from solutions.runtime.kernel import Kernel

H100 = Machine((9, 0), 132, 227 << 10)


@pytest.mark.parametrize(
    ("row", "family"),
    [
        (Row("decoder_same_size", "bfloat16", False, "forward"), "staged"),
        (Row("unet_up", "float32", False, "forward"), "phased"),
        (Row("gan_out", "bfloat16", True, "forward"), "narrow"),
        (Row("mednext_up", "float32", False, "forward"), "cells"),
        (Row("expand_mobilenet", "bfloat16", False, "forward"), "pointwise"),
        (Row("expand_mobilenet", "bfloat16", False, "weight"), "pointwise"),
        (Row("video_head", "float32", False, "forward"), "runs"),
        (Row("unet_up", "float64", False, "forward"), "dense_general"),
    ],
)
def test_a_layer_gets_the_family_that_suits_it(row, family):
    assert planner.choose(row.layer(H100), FAMILIES).family.name == family


@pytest.mark.parametrize(("name", "senders"), [("first_of_image", 1), ("wav2vec_first", 0)])
def test_the_consumers_start_their_own_stores_where_a_sender_would_fall_behind(name, senders):
    assert planner.choose(Row(name, "float32", False, "forward").layer(H100), FAMILIES).offer.senders == senders


def test_a_layer_with_a_chain_is_offered_a_sender_even_so():
    bare = Row("wav2vec_first", "float32", False, "forward").layer(H100)
    chained = replace(bare, fusion=Fusion("a chain", instructions=9))
    assert [{offer.senders for offer in flat.tilings(layer)} for layer in (bare, chained)] == [{0}, {0, 1}]


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("extent", "rearranges"), [(1, False), (5, True)])
def test_a_stencil_is_charged_for_a_change_of_layout_only_if_there_is_one(last, extent, rearranges):
    x, y = dense((8, 64, extent + 2, extent + 2), last), dense((8, 64, extent, extent), not last)
    arguments = Arguments("depthwise", (), (1, 1), (0, 0), (1, 1))
    layer = layer_of(arguments, x, y, dense((64, 1, 3, 3), False), torch.float32, H100)
    offers, free = list(STENCIL.offers(layer)), Rates(**vars(RATES["stencil"]) | {"rearranging": 1, "lone_store": 0})
    assert {offer.clocks(offer.rates) > offer.clocks(free) for offer in offers} == {rearranges}


def test_a_transposed_convolution_is_the_input_gradient_of_its_convolution(chosen):
    x, weight = torch.randn(1, 8, 4, 4, 4, dtype=torch.float64), torch.randn(6, 8, 2, 2, 2, dtype=torch.float64)
    y = solutions.conv3d(x.requires_grad_(), weight, stride=2)
    (dx,) = torch.autograd.grad(y, x, y)
    assert torch.equal(solutions.conv_transpose3d(y, weight, stride=2), dx)
    assert chosen[1].offer.layer == chosen[2].offer.layer


def test_a_new_family_wins_by_its_estimate_and_a_bound_spares_the_rest():
    @dataclass(frozen=True)
    class Fixed(Offer):
        time: float

        def least_clocks(self):
            return self.time / 2

        def clocks(self, r):
            estimated.append(self.time)
            return self.time

    estimated, layer = [], Row("video_head", "float32", False, "forward").layer(H100)
    for times, wins in (((3, 9, 2), True), ((1e9,), False)):
        family = Family(f"new {times}", lambda layer, times=times: [Fixed(layer, time) for time in times])
        assert (planner.choose(layer, [*FAMILIES, family]).family is family) == wins
    assert estimated == [2, 3, 1e9]


@pytest.mark.parametrize("pass_", ["forward", "input", "weight"])
def test_a_copy_that_cannot_pay_is_not_searched(pass_, monkeypatch):
    layer = Row("sequence", "bfloat16", False, pass_).layer(H100)
    chosen, searched = planner.choose(layer, FAMILIES), len(list(planner.choices(layer, FAMILIES)))
    assert 0 < planner.floor_clocks(layer) < chosen.clocks
    monkeypatch.setattr(planner, "floor_clocks", lambda layer: -math.inf)
    assert chosen == planner.choose(layer, FAMILIES)
    assert searched < len(list(planner.choices(layer, FAMILIES)))


def test_the_floor_counts_no_product_with_the_padding():
    x, arguments = dense((132, 4096, 2, 2), True), Arguments("dense", (), (1, 1), (1, 1), (1, 1))
    layer = layer_of(arguments, x, x, dense((4096, 4096, 3, 3), True), torch.bfloat16, H100)
    assert planner.floor_clocks(layer) == 4096 * 4096 * 16 / 2048


def test_a_dense_weight_gradient_is_one_search_with_or_without_the_inputs():
    layer = Row("unpadded_narrow", "bfloat16", False, "forward").layer(H100)
    alone, beside = (gradient_layers(layer, layer.target, layer.source, (dx, True, True))[1] for dx in (False, True))
    assert alone == beside


@pytest.mark.parametrize("fields", [("second", "first"), ("first",)])
def test_settings_that_differ_from_their_c_struct_do_not_build(fields):
    counts = NamedTuple("Counts", [(name, int) for name in fields])(*[1] * len(fields))
    plan = replace(cast.plan(torch.float32, torch.bfloat16, EMULATED, cast.Counts(1)), settings=counts)
    with pytest.raises((BuildError, NotEmulated), match="Python expects"):
        Kernel(plan).build()


@pytest.mark.parametrize(
    ("times", "kept"), [((9, 9.1, 9.6, 9.5), [9, 9.5, 9.6]), ((9, 9.1, 12), [9]), ((1, 1, 1.01), [1])]
)
def test_a_close_offer_of_another_style_is_kept_for_a_long_layer(times, kept):
    @dataclass(frozen=True)
    class Styled(Offer):
        time: float
        style: tuple = ()

        def clocks(self, r):
            return self.time * 1e4

    styles = (0,), (0,), (1,), (2,)
    family = Family(f"new {times}", lambda layer: [Styled(layer, *each) for each in zip(times, styles, strict=False)])
    layer = Row("video_head", "float32", False, "forward").layer(H100)
    assert [each.offer.time for each in planner.choices(layer, [family])] == kept
