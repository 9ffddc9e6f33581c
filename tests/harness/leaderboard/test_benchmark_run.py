"""Runs tests/leaderboard as its users do, on a problem whose solutions a CPU can time."""

import json
import os
import subprocess
import sys

import pytest

from harness import leaderboard
from harness.problem.locate import ROOT
from harness.scoring import results


def test_selecting_storing_and_comparing(tmp_path, write, reference):
    def run(*flags):
        command = [sys.executable, "-m", "pytest", "tests/leaderboard", "--benchmark-only", "--timing-seconds=0.1"]
        command += [f"--leaderboard-root={tmp_path}", f"--benchmark-storage={tmp_path / 'saved'}", *flags]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)

    write("problems/p/reference.py", reference)
    write("problems/p/solution.py", "from reference import Model as ModelNew")
    for name in "az":
        write(f"problems/{name}/reference.py", reference, "Model = nn.Identity")
    write("problems/p/solution_wrong.py", reference, "ModelNew = nn.Identity")
    done = run("--store", f"--benchmark-json={tmp_path / 'run.json'}", "--benchmark-save=first")
    assert "1 failed" in done.stdout and "incorrect (mismatch)" in done.stdout
    right, wrong = results.load(tmp_path / "results")
    assert (right.status, wrong.status) == ("correct", "incorrect")
    assert leaderboard.main(["--root", str(tmp_path), "--check"]) == 0
    ours, eager, *_ = json.loads((tmp_path / "run.json").read_text())["benchmarks"]
    assert ours["group"] == eager["group"] and ours["stats"]["rounds"] == right.samples
    assert ours["stats"]["min"] <= right.time_ms / 1e3 * (1 + 1e-9) <= ours["stats"]["max"]
    assert ours["extra_info"]["time_ms"] == pytest.approx(right.time_ms)

    stored = results.load(tmp_path / "results")
    write("problems/p/solution_wrong.py", reference, "ModelNew = Model")
    done = run("--only-stale", "--store", "-k", "p-default")
    assert "1 passed" in done.stdout
    assert results.load(tmp_path / "results")[0] == stored[0]
    assert [row.status for row in results.load(tmp_path / "results")] == ["correct", "correct"]

    (saved,) = tmp_path.glob("saved/*/*.json")
    earlier = json.loads(saved.read_text())
    earlier["benchmarks"][0]["stats"]["median"] = 1e-12
    saved.write_text(json.dumps(earlier))
    done = run("-k", "not wrong", "--benchmark-compare", "--benchmark-compare-fail=median:50%")
    assert done.returncode and "Performance has regressed" in done.stdout + done.stderr
