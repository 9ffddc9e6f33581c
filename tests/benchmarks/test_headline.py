"""The README's first screen is true: its figures are those of the stored runs, and its examples run."""

import re

import torch

from benchmarks import headline
from harness.build.cache import digest
from harness.problem.locate import ROOT

README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_table_and_the_chart_agree_with_the_stored_runs():
    found = list(headline.lines())
    for path, text in headline.pages(found):
        assert path.read_text(encoding="utf-8") == text, "run `python -m benchmarks.headline`"
    assert digest(found) in (ROOT / headline.CHART).read_text(encoding="utf-8")


def test_the_example_of_grading_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(re.findall(r"```python\n(.*?)```", README, re.DOTALL)[0], names := {})
    assert names["record"].status == "correct" and bool(names["record"].speedup_tuned) == torch.cuda.is_available()
