"""The clock decides between plans, and what it has decided is kept. On a CPU a made-up clock stands in."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import solutions
from harness.build.journal import JOURNAL
from solutions.graph import building, outcome
from solutions.graph.choice import alternatives, timing
from solutions.ops import fused
from solutions.runtime import cache, clock, contest, planner, store
from solutions.runtime.kernel import kernels_of
from tests.solutions.gradients import step
from tests.solutions.small_models import FUSED, Net, assert_alike, image, layers_in_report


class Clock(dict):
    """Maps a word of a kernel's name to its seconds. PyTorch's calls go under "", and other kernels take 1."""

    calls = 0

    def __call__(self, call, device):
        self.calls += 1
        names = " ".join(kernel.plan.name for kernel in kernels_of(call))
        return clock.Cost(next((self[word] for word in self if word in names and bool(word) == bool(names)), 1), 0)


@pytest.fixture
def times(fusing, monkeypatch):
    fusing("staged", "flat")
    monkeypatch.setattr(contest, "DEVICES", ("cpu",))
    monkeypatch.setattr(timing, "CLOSE", 1e9)
    monkeypatch.setattr(timing, "MOST_RIVALS", 2)
    monkeypatch.setattr(clock, "cost", found := Clock())
    monkeypatch.setattr(JOURNAL, "winners", {})
    return found


def run():
    """Fuses a model as a new process would, and returns its report."""
    for kept in (cache.CALLS, store.HELD, fused.BLOCKS):
        kept.clear()
    model, x = solutions.fuse(Net()), image("cpu")
    assert_alike(model(x), Net.block(model, x))
    return solutions.report(model)


@pytest.mark.parametrize("family", ["staged", "flat"])
def test_the_quickest_runs_and_the_report_says_what_it_saves(times, family, launches):
    times[family] = 0.25
    report = run()
    assert report.startswith("1 of 1 convolutions run our kernels, which were timed at 1750.000 ms a call less")
    assert launches[-1] == f"dense/{family}/gemm.cu" and report.endswith(launches[-1])
    assert [name.split()[0] for name in JOURNAL.winners.values()] == [family]


@pytest.mark.parametrize(("layers", "further"), [(1, 6), (8, 3), (100, 1)])
def test_a_graph_of_few_layers_times_more_tilings_of_each(layers, further, monkeypatch):
    def in_such_a_graph(node, options, counted, usual=timing.verdict_on):
        verdicts.append((counted, usual(node, options, layers)))
        raise Planned

    class Planned(BaseException):
        pass

    verdicts = []
    monkeypatch.setattr(JOURNAL, "supervised", True)
    monkeypatch.setattr(timing, "verdict_on", in_such_a_graph)
    monkeypatch.setattr(planner, "_best_offers", planner._best_offers.__wrapped__)
    for module, factor in (planner, "ALIKE"), (timing, "CLOSE_IF_ONE"):
        monkeypatch.setattr(module, factor, 10)
    with torch.no_grad(), pytest.raises(Planned):
        solutions.fuse(nn.Sequential(nn.Conv2d(8, 64, 3), nn.Tanh()))(torch.randn(4, 8, 130, 130))
    ((counted, verdict),) = verdicts
    picks = [each.pick for each in verdict.rivals if each.candidate is verdict.options[0].candidate]
    assert counted == 1 and len(set(picks)) == len(picks) == further + len({pick.family for pick in picks})
    assert {each.name for each in verdict.rivals} | {contest.PYTORCH} == verdict.contest.entrants.keys()


@pytest.mark.parametrize(("layers", "clocks", "timed"), [(13, 109, 1), (13, 111, 0), (12, 111, 1)])
def test_a_graph_of_many_layers_times_a_further_tiling_only_within_a_tenth(layers, clocks, timed):
    pair = SimpleNamespace(clocks=clocks), SimpleNamespace(clocks=100)
    assert len(timing._further_tilings([pair], layers)) == timed


def test_pytorch_keeps_a_layer_on_which_it_is_quicker(times):
    times[""] = 0.25
    report = run()
    assert report.startswith("0 of 1") and report.endswith("(it was timed at 500.000 ms against our 1000.000 ms)")


@pytest.mark.parametrize(("quickest", "summary"), [("weights", "0 of 1 convolutions and 1 of"), ("", "0 of 1")])
def test_each_pass_of_a_training_step_has_a_contest_of_its_own(times, quickest, summary):
    times.update({"": 0.25, quickest: 0.125})
    model = solutions.fuse(copy.deepcopy(plain := Net(lambda net, x: net.conv(x).tanh())))
    with torch.enable_grad():
        assert_alike(step(model, x := image("cpu")), step(plain, x))
    report = solutions.report(model)
    assert report.startswith(summary) and report.count("it was timed at") == 3 - bool(quickest)
    assert ("none of its passes would run our kernels" in report) == (not quickest)


def test_another_process_neither_plans_nor_times_again(times, monkeypatch):
    times["flat"] = 0.25
    first, calls = run(), times.calls
    monkeypatch.delattr(planner, "choices")
    assert run() == first and times.calls == calls > 0


def test_what_one_process_had_no_round_left_to_time_the_next_does_not_time_either(times, monkeypatch):
    times[""] = 0.25
    with monkeypatch.context() as patch:
        patch.setattr(building, "MOST_ROUNDS", 0)
        first = run()
    assert run() == first and FUSED in first and not times.calls


def test_a_gradient_that_does_not_repeat_bit_for_bit_is_not_left_to_pytorch(times, monkeypatch):
    def unsteady(node, tensor_cores, theirs=timing._theirs):
        return theirs(node, tensor_cores)._replace(prepare=lambda: lambda: torch.rand(2))

    times[""] = 0.25
    monkeypatch.setattr(timing, "_theirs", unsteady)
    with torch.enable_grad():
        step(model := solutions.fuse(Net(lambda net, x: net.conv(x).tanh())), image("cpu"))
    assert solutions.report(model).startswith("0 of 1 convolutions and 2 of their 2 backward passes run our kernels.")


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"[1, 2]", b'[{"PyTorch": [0, 0]}, "0"]', b"[" * 100_000])
def test_a_damaged_entry_is_made_again(times, damage):
    times["flat"] = 0.25
    first = run()
    for path in (store.cache_root() / "choices").iterdir():
        path.write_bytes(damage)
    assert run() == first


def test_a_store_that_cannot_be_written_changes_nothing(times):
    (store.cache_root() / "choices").touch()
    times["flat"] = 0.25
    assert run().endswith("flat/gemm.cu")


def test_the_first_of_two_processes_decides_for_both():
    store.keep("a key", [1])
    store.HELD.clear()
    assert store.keep("a key", [2]) == [1]


def test_an_entrant_that_finds_no_memory_loses_this_time_only(times, monkeypatch):
    def short_of_memory(call, device):
        if kernels_of(call):
            raise torch.OutOfMemoryError
        return clock.Cost(9, 0)

    monkeypatch.setattr(clock, "cost", short_of_memory)
    assert "no memory to time ours" in run()
    monkeypatch.setattr(clock, "cost", times)
    assert FUSED in run()


def test_in_deterministic_mode_the_estimates_decide_whatever_is_stored(times, monkeypatch):
    times[""] = 0.25
    run()
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert FUSED in run()


def test_timing_leaves_buffers_and_random_states_alone(device, fusing, times, monkeypatch):
    if device == "cuda":
        monkeypatch.undo()
        monkeypatch.setattr(store, "read", store.HELD.get)
    monkeypatch.setattr(alternatives, "rerun_seems_quicker", lambda chosen: False)
    plain, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).to(device), image(device)
    model, generator = solutions.fuse(copy.deepcopy(plain)), getattr(torch, device) if device == "cuda" else torch
    before = generator.get_rng_state()
    assert_alike((model(x), model.state_dict()), (plain(x), plain.state_dict()))
    assert torch.equal(generator.get_rng_state(), before) and JOURNAL.winners


@pytest.mark.parametrize(("switch", "has_source"), [("1", False), ("2", True)])
def test_a_switch_prints_plans_times_and_source(times, monkeypatch, capfd, switch, has_source):
    monkeypatch.setenv(outcome.EXPLAIN, switch)
    run()
    printed = capfd.readouterr().err
    assert "clocks, timed at 1000.0000 ms" in printed and "PyTorch, timed at 2000.0000 ms" in printed
    assert ("__global__" in printed) == has_source


def test_the_report_names_layers_under_casts_and_weight_norm_and_what_is_left(device, fusing):
    def function(net, x):
        with torch.autocast(device, torch.bfloat16):
            return nn.functional.interpolate(net.block(x), scale_factor=2).flip(1)[:, :1].cumsum(2)

    model = Net(function).to(device)
    nn.utils.parametrizations.weight_norm(model.conv)
    solutions.fuse(model)(image(device))
    assert layers_in_report(model).startswith("conv on 2x8x6x8 bfloat16")
    assert "left out: interpolate" in layers_in_report(model) and "unsafe_index" not in solutions.report(model)
    left = solutions.report(model).splitlines()[1]
    assert left.startswith("Left to PyTorch, by size: interpolate (") and left.index("flip") < left.index("cumsum")


@pytest.mark.parametrize(
    ("rounds", "least", "taken"), [((4, 4, 4), 4, 3), ((9, 7, 8, 4, 6, 4, 4), 4, 7), (range(40, 0, -2), 12, 15)]
)
def test_rounds_that_another_process_has_lengthened_are_repeated(rounds, least, taken):
    times = iter([*rounds, 0])
    assert clock.least_of(lambda: clock.Cost(next(times), 1)) == (least, 1)
    assert len(list(times)) == len(rounds) + 1 - taken
