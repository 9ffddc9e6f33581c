from harness import evaluate
from harness.problem.locate import ROOT


def test_both_kinds_of_layer_are_correct():
    cases = "small_convolution", "small_pool"
    records = evaluate(ROOT / "benchmarks" / "awkward_layers", cases=cases, timing=False)
    assert [(record.case, record.status) for record in records] == [(case, "correct") for case in cases]
