from importlib.util import find_spec

import pytest

from harness import audit, evaluate
from harness.problem.locate import ROOT, entries
from harness.problem.source import run_module

each_problem = pytest.mark.parametrize(
    "reference", sorted(ROOT.glob("problems/*/reference.py")), ids=lambda path: path.parent.name
)


@each_problem
def test_every_solution_is_correct_on_the_check_cases(reference, device):
    if not entries(reference):
        pytest.skip("it has no solution yet")
    declared = vars(run_module(reference, "reference"))
    cases, trains = list(declared.get("CHECK_CASES", ())), declared.get("TRAIN_MODE", False)
    scored = {"backward": True, "dtypes": declared["DTYPES"], "seed": 0} if trains else {}
    records = evaluate(reference, cases=cases, device=device, timing=False, **scored)
    assert {record.mode for record in records} == {"train" if trains else "eval"}
    if not cases and records[0].reason == "too_large":
        pytest.skip(f"it has no CHECK_CASES, and {records[0].message}")
    assert {record.case for record in records} >= set(cases)
    for record in records:
        not_emulated = not find_spec("triton") and "import triton" in reference.with_name(record.solution).read_text()
        assert record.reason == ("needs_gpu" if not_emulated else "ok"), (record.case, record.message)


@each_problem
def test_it_passes_the_audit(reference, device, capsys):
    status, report = audit.main([str(reference), "--device", device]), capsys.readouterr().out
    if status == 3:
        pytest.skip(report)
    assert status == 0, report
