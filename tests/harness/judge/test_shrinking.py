"""A case that is too large for a CPU is judged at smaller sizes, and no solution is blamed for those."""

import pytest

from harness import evaluate
from harness.judge import shrinking
from harness.judge.problem import Problem
from harness.options import Options, Run
from harness.problem.sizes import numbers_in

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.mean(1)

rows, width = 2048 * 4, 393216
get_init_inputs = list

def get_inputs():
    return [torch.rand(rows, width)]
"""
GROUPS = """
import torch
from torch import nn

def Model(inputs, outputs, groups):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 5), nn.GroupNorm(groups, outputs))

def get_inputs():
    return [torch.rand(128, 64, 511, 511)]

def get_init_inputs():
    return [64, 1024, 256]
"""


@pytest.fixture
def judge_body(write):
    """The solution is a copy of the problem, unused sizes and all, as many are."""

    def judge_body(body, problem=PROBLEM, **options):
        entry = write("entry.py", problem, f"class ModelNew(Model):\n    def forward(self, x):\n        return {body}")
        return evaluate(write("p.py", problem), entry, **{"device": "cpu", "shrink": True} | options)[0]

    return judge_body


def test_the_record_gives_the_sizes_and_no_time(judge_body):
    record = judge_body("x.sum(1) / x.shape[1]", kernelbench=True)
    assert (record.status, record.time_ms, record.kernelbench) == ("correct", None, None), record.message
    assert record.shrunk.keys() == {"8192", "393216"} and f"{record.shrunk['8192']} for 8192" in record.message


def test_a_wrong_answer_is_still_wrong(judge_body):
    record = judge_body("x.sum(1) / (x.shape[1] - 256)")
    assert record.reason == "mismatch" and record.shrunk["393216"] % 256 == 0


@pytest.mark.parametrize(
    ("body", "kept"),
    [("x.view(len(x), -1, 1024).mean((1, 2))", 1024), ("x.view(1 << len(x).bit_length() - 1, -1).mean(1)", 1)],
    ids=["tile", "power_of_two"],
)
def test_a_solution_that_counts_on_round_sizes_gets_them(judge_body, body, kept):
    record = judge_body(body, stress=False)
    assert record.status == "correct" and record.shrunk["393216"] % kept == 0, record.message


def test_a_solution_that_is_tied_to_the_full_size_is_not_blamed(judge_body):
    record = judge_body("x.view(rows, width).mean(1)")
    assert (record.status, record.reason) == ("not_judged", "tied_to_size") and "is invalid" in record.message


def test_a_small_case_stays_as_it_is(judge_body):
    record = judge_body("x.mean(1)", PROBLEM + "rows = width = 64", timing=False)
    assert (record.status, record.shrunk, record.message) == ("correct", None, "")


def test_a_reference_that_takes_no_other_size_is_too_large(judge_body):
    record = judge_body("x.mean(1)", PROBLEM + "assert rows * width > 3e9")
    assert record.reason == "too_large" and "--shrink finds no" in record.message


def test_the_sizes_keep_their_relations(write):
    run = Run("default", None, "channels_first", backward=False)
    sizes = shrinking.stand_in(Problem("p", write("p.py", GROUPS), Options()), run, Options()).sizes
    assert sizes[1024] % sizes[256] == 0 and sizes[511] % 2 == 1 and 5 not in sizes
    assert len(set(sizes.values())) == len(sizes) == 5


def test_the_numbers_of_a_solution_are_those_that_its_code_can_reach(write):
    source = '''
    """It was tuned for 1000 rows."""
    TILE, unused = 4 * 24, 0
    batch = 777
    CUDA = "float4 a = x[i >> 6] / 300.0f * 0.7978f; int b = i & 0xff;  // 555"
    def get_inputs():
        return [batch, 888]
    class ModelNew:
        code = lambda self, batch: (CUDA, TILE, batch, self.batch)
    if __name__ == "__main__":
        print(999)
    '''
    assert numbers_in(write("s.py", source)) == {4, 24, 96, 64, 300, 255, 256}
