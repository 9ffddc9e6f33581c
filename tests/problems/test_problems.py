import pytest

from harness.evaluation import evaluate
from harness.locate import ROOT
from harness.source import run_module

PROBLEMS = sorted(path.parent.name for path in ROOT.glob("problems/*/reference.py"))


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_solution_is_correct_on_the_check_cases(name, device):
    cases = run_module(ROOT / "problems" / name / "reference.py", "reference").CHECK_CASES
    records = evaluate(ROOT / "problems" / name, cases=list(cases), device=device, timing=False)
    assert {record.case for record in records} == set(cases)
    assert [(record.case, record.message) for record in records if record.status != "correct"] == []
