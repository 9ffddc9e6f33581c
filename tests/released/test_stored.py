"""What a release has stored opens, whole."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import solutions
from harness import Record
from harness.batch.__main__ import main as batch
from harness.problem.locate import ROOT
from solutions.routing import support

HERE = Path(__file__).parent


def test_a_record_of_format_1():
    stored = json.loads((HERE / "format_1.jsonl").read_text())
    assert Record.from_dict(stored).to_dict().items() >= stored.items()


def test_pickled_records():
    records, stored = pickle.loads((HERE / "records.pickle").read_bytes())
    assert [type(record) for record in records] == [Record]
    assert records[0].to_dict().items() >= stored.items()


def test_an_accelerated_model_keeps_its_choices(monkeypatch):
    monkeypatch.setattr(support, "DEVICES", ("cpu",))
    model, report, x, y = torch.load(HERE / "accelerated.pt", weights_only=False)
    assert solutions.report(model) == report and report.startswith("5 of 5")
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(x), y, rtol=0.02, atol=0.02)
    assert solutions.report(model) == report
    assert {type(layer) for layer in solutions.restore(model)} == {nn.Conv3d, nn.ConvTranspose3d, nn.AvgPool3d}


@pytest.mark.parametrize("index", range(2), ids=["sequences", "images"])
def test_accelerated_pools_and_paddings_keep_their_choices(index, monkeypatch):
    monkeypatch.setattr(support, "DEVICES", ("cpu",))
    model, report, x, y = torch.load(HERE / "accelerated_forms.pt", weights_only=False)[index]
    choices = [line for line in report.splitlines() if "under torch.compile" not in line]  # Those named no choice.
    assert solutions.report(model).splitlines() == choices and report.startswith(f"{len(model)} of {len(model)}")
    torch.testing.assert_close(model(x), y)
    assert solutions.report(model).splitlines() == choices
    torch.testing.assert_close(solutions.restore(model)(x), y)


def test_pickled_modules_and_functions():
    calls, functions = torch.load(HERE / "modules.pt", weights_only=False)
    assert len(calls) == 6 and len(functions) == 9
    for module, x, y in calls:
        assert type(module) is getattr(solutions, type(module).__name__)
        torch.testing.assert_close(module(x), y)
    assert all(function is getattr(solutions, function.__name__) for function in functions)


def test_a_pickle_opens_in_a_program_that_has_imported_nothing_of_ours():
    program = "import sys, torch\nfor path in sys.argv[1:]: torch.load(path, weights_only=False)"
    files = [HERE / "modules.pt", HERE / "accelerated.pt"]
    assert subprocess.run([sys.executable, "-c", program, *files], cwd=ROOT, check=False).returncode == 0


def test_a_batch_resumes(tmp_path):
    folder = Path(shutil.copytree(HERE / "batch", tmp_path / "batch"))
    (folder / "solutions" / "later.py").write_text("")
    stored = (out := folder / "out.jsonl").read_text()
    flags = [folder / "problem", "--solutions", folder / "solutions", "--out", out, "--device=cpu", "--no-timing"]
    done = subprocess.run([sys.executable, "-m", "harness.batch", *flags], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "2 of 3 solution(s) are in" in done.stderr
    assert out.read_text().startswith(stored) and len(out.read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("name", "flags"), [("out.jsonl", []), ("out_sandbox.jsonl", []), ("out_sandbox.jsonl", ["--sandbox"])]
)
def test_a_batch_of_lines_resumes_and_its_file_stays_as_it_is(name, flags, tmp_path, capfd):
    stored, lines = HERE / "batch_of_lines" / name, HERE / "batch_of_lines" / "in.jsonl"
    paths = HERE / "batch" / "problem", "--solutions", lines, "--out", (out := Path(shutil.copy(stored, tmp_path)))
    assert batch([*map(str, paths), "--device=cpu", "--no-timing", "--json", *flags]) == 0
    assert json.loads(capfd.readouterr().out)["statuses"] == {"correct": 3, "incorrect": 1, "build_error": 1}
    assert out.read_bytes() == stored.read_bytes()
