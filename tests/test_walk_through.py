"""Runs the commands with which docs/grading.md starts."""

import json
import os
import re
import subprocess
import sys

from harness.problem.locate import ROOT

PROBLEM = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return x * 2
get_inputs = lambda: [torch.rand(4, 8)]
get_init_inputs = list
"""
RIGHT = "<think>Add.</think>\n```python\nclass ModelNew(Model):\n    def forward(self, x):\n        return x + x\n```"
FILES = {
    "KernelBench/scripts/run.py": "",
    **{f"KernelBench/KernelBench/{name}.py": PROBLEM for name in ("level1/1_A", "level1/2_B", "level2/1_C")},
    "replies/old/level_1_problem_1_sample_0.md": "I cannot.",
    "replies/new/level_1_problem_2_sample_0.md": RIGHT,
}


def test_from_a_clone_and_raw_replies_to_a_compared_report(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    section = (ROOT / "docs/grading.md").read_text(encoding="utf-8").split("\n## ")[1]
    commands = re.findall(r"^kernelgauge .*", section, re.MULTILINE)
    script = "\n".join(["set -e", f'kernelgauge() {{ "{sys.executable}" -m kernelgauge "$@"; }}', *commands])
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, env=environment, text=True)
    assert "Won 1: level1/2_B" in output and "1 problem(s) have no solution" in output and "no_code" in output
    assert "By KernelBench's own rule, over 2 problem(s): compiled 50.0%  pass@1 50.0%" in output
    assert [json.loads(line)["level"] for line in (tmp_path / "prompts.jsonl").read_text().splitlines()] == [1, 1, 2]
    theirs = json.loads((tmp_path / "eval_results.json").read_text())
    assert {number: samples[0]["correctness"] for number, samples in theirs.items()} == {"1": False, "2": True}
    assert (tmp_path / "fast_p.png").stat().st_size
