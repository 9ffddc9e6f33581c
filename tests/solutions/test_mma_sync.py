"""GPUs without `wgmma` get the staged tiles too, in 99 KB of shared memory, and so every chain that Hopper takes."""

import pytest
import torch

from solutions.geometry import machine_of
from solutions.geometry.machine import MMA_SYNC
from tests.solutions import test_chains, test_contests, test_dense_conv, test_gradient_chains, test_pairs, test_prologue
from tests.solutions.oracle import seeds
from tests.solutions.test_contests import times as made_up_clock  # noqa: F401
from tests.solutions.test_gradient_chains import recomputing as recomputing
from tests.solutions.test_pairs import times as times


@pytest.fixture(autouse=True)
def as_older(monkeypatch):
    monkeypatch.setenv(MMA_SYNC, "1")
    machine_of.cache_clear()
    assert not machine_of(torch.device("cpu")).has_wgmma
    yield
    machine_of.cache_clear()


def test_cudnn_wins_no_layer_since_it_would_use_wgmma(made_up_clock):  # noqa: F811
    made_up_clock[""] = 0.25
    assert test_contests.run().startswith("1 of 1 convolutions run our kernels")


@seeds(2, 24)
def test_all_three_passes_on_any_tiling(device, seed, force):
    test_dense_conv.test_any_arguments_on_any_staged_tiling(device, seed, force)


@seeds(1, 12)
def test_pairs_of_pointwise_layers(device, seed, times, monkeypatch):
    test_pairs.test_any_widths_and_chains(device, seed, monkeypatch)


@seeds(1, 12)
def test_pools(device, seed, fusing):
    test_chains.test_the_staged_kernel_pools_any_other_windows_across_the_block(device, seed, fusing)


@seeds(2, 15)
def test_prologues(device, seed, fusing):
    test_prologue.test_a_norm_or_a_gate_runs_on_the_input_and_padding_stays_zero(device, seed, fusing)


@seeds(0, 12)
def test_gradients_of_random_chains(fusing, device, seed, request):
    test_gradient_chains.test_random_chains(fusing, device, seed, request)
