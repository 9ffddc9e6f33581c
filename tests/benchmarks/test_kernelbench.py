import json
import threading
import time

import pytest

from benchmarks import kernelbench
from harness import Record
from harness.device.memory import CONTEXTS_BYTES
from harness.problem.locate import ROOT

PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, channels):
        super(Model, self).__init__()
        self.conv, self.pool = nn.Conv1d(2, channels, 3), nn.MaxPool1d(2)

    def forward(self, x):
        return self.pool(self.conv(x))

def get_inputs():
    return [torch.rand(4, 2, 12)]

def get_init_inputs():
    return [5]
"""


@pytest.fixture
def clone(tmp_path):
    for level in (1, 2):
        (folder := tmp_path / "KernelBench" / f"level{level}").mkdir(parents=True)
        (folder / "7_Conv_Pool.py").write_text(PROBLEM)
        (folder / "8_Softmax.py").write_text("raise ImportError")
    return tmp_path


def test_it_judges_our_modules_in_a_problem_and_resumes(clone, capsys):
    results = clone / "results.jsonl"
    results.write_text('{"problem": "7_Conv_Po')
    for _ in range(2):
        assert kernelbench.main([str(clone), str(results)]) == 0
        assert "| 7_Conv_Pool | correct |" in capsys.readouterr().out
    (row,) = [json.loads(line) for line in results.read_text().splitlines()[1:] if line]
    assert row["record"]["custom_share"] == 0  # Only a bundled solution owns the library's kernels.


def test_with_fuse_it_judges_the_whole_problem_of_level_2(clone):
    results = clone / "results.jsonl"
    assert kernelbench.main([str(clone), str(results), "--level", "2", "--fuse"]) == 0
    record = json.loads(results.read_text())["record"]
    assert (record["status"], record["custom_share"]) == ("correct", 0)
    assert "conv on 4x2x12 float32: convolution" in record["output"]


def test_level_2_takes_the_first_convolution_alone_and_counts_its_products(clone):
    exec(kernelbench.reference_of(clone / "KernelBench/level2/7_Conv_Pool.py", alone=True), names := {})
    assert names["Model"]()(*names["get_inputs"]()).shape == (4, 5, 10)
    assert names["get_flops"]() == 2 * 4 * 5 * 10 * 2 * 3


@pytest.mark.parametrize(("gigabytes", "together"), [(100, 4), (10, 2), (5, 1)])
def test_problems_run_side_by_side_as_far_as_they_fit(clone, monkeypatch, gigabytes, together):
    all_there, present, company = threading.Barrier(together, timeout=20), [], []

    def judged(*arguments):
        present.append(arguments)
        all_there.wait()
        time.sleep(0.05)
        company.append(len(present))
        all_there.wait()
        return [Record(*"pscdlpd", status="correct")] * bool(present.pop())

    for number in (1, 2, 3):
        (clone / f"KernelBench/level1/{number}_Conv.py").write_text(PROBLEM)
    monkeypatch.setattr(kernelbench, "_judged", judged)
    monkeypatch.setattr(kernelbench, "_device_bytes", lambda: gigabytes << 30)
    assert kernelbench.main([str(clone), str(clone / "results.jsonl"), "--jobs", "4"]) == 0
    assert max(company) == together


def test_a_problem_that_lost_a_baseline_in_company_is_timed_again_alone(clone, monkeypatch):
    def judged(reference, fuse, baselines, seats):
        times = dict.fromkeys(baselines if seats == 4 else baselines[:1], 2.0)
        return [Record(*"pscdlpd", status="correct", time_ms=1.0, baselines_ms=times)]

    monkeypatch.setattr(kernelbench, "_judged", judged)
    assert kernelbench.main([str(clone), str(results := clone / "results.jsonl"), "--jobs", "4"]) == 0
    assert list(json.loads(results.read_text())["record"]["baselines_ms"]) == ["cudnn", "compile"]


def test_the_memory_of_a_problem_grows_with_its_input_and_its_largest_result():
    assert kernelbench.memory_of(PROBLEM) - CONTEXTS_BYTES == 3 * 4 * (4 * 2 * 12 + 4 * 5 * 10)


def row(name, **fields):
    record = Record(name, "solution.py", "default", "float32", "channels_first", "forward", "a GPU", **fields)
    return {"problem": name, "record": record.to_dict()}


def test_a_problem_that_was_folded_is_marked_and_also_left_out():
    folded = row("a", status="correct", speedup_tuned=32, flags=["folded"])
    lines = kernelbench.table([folded, row("b", status="correct", speedup_tuned=2)]).splitlines()
    assert lines[2].startswith("| a | correct, folded |") and lines[3].startswith("| b | correct |")
    assert "are 8.00x" in lines[-2] and lines[-1].startswith("The 1 that are not folded are 2.00x")


@pytest.mark.parametrize("run", sorted(ROOT.glob("benchmarks/runs/kernelbench_*.jsonl")), ids=lambda run: run.stem)
def test_the_docs_show_each_stored_run(run):
    rows = [json.loads(line) for line in run.read_text().splitlines()]
    assert kernelbench.table(rows) in (ROOT / "docs/kernelbench.md").read_text()


def test_the_means_cover_the_floor_with_or_without_a_baseline():
    rows = [row("a", floor_share=1, speedup_tuned=8), row("b", floor_share=1, speedup_tuned=0.5)]
    assert kernelbench.table([*rows, row("c", floor_share=1 / 8), {"problem": "d"}]).splitlines()[-2:] == [
        "The 3 problems that were timed on a GPU are 2.00x off the floor, and 8.00x at worst.",
        "The 2 with a baseline are 2.00x as fast as tuned (median 4.25x), and the slowest is at 0.500x.",
    ]


def test_a_folder_that_is_no_clone_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        kernelbench.main([str(tmp_path), str(tmp_path / "results.jsonl")])
    assert "has no folder level1" in capsys.readouterr().err
