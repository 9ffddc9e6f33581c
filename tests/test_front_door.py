import os
import subprocess
import sys

import pytest

import harness
import kernelgauge
import solutions
from harness.problem.locate import ROOT
from kernelgauge.__main__ import COMMANDS, main


def python(*words, cwd=ROOT, **environment):
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    return subprocess.run([sys.executable, *words], cwd=cwd, env=variables, capture_output=True, text=True)


def test_it_has_the_public_names_of_both_packages():
    assert sorted(kernelgauge.__all__) == sorted({*harness.__all__, *solutions.__all__}) == dir(kernelgauge)
    assert (kernelgauge.evaluate, kernelgauge.report) == (harness.evaluate, solutions.report)
    assert not hasattr(kernelgauge, "aliases")


def test_the_harness_names_do_not_import_torch():
    done = python("-c", "import sys; from kernelgauge import evaluate, prompt; print('torch' in sys.modules)")
    assert done.stdout == "False\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_under_its_own_name(name, capsys, monkeypatch):
    monkeypatch.setattr("harness.cli.command.Parser.prefix", "")
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: kernelgauge {name} ")


@pytest.mark.parametrize("file", ["harness/__init__.py", "harness.py", "solutions/__init__.py"])
def test_a_users_own_package_of_the_same_name_is_named(file, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("1 / 0")
    error = python("-c", "from kernelgauge import conv2d", cwd=tmp_path).stderr.splitlines()[-1]
    assert str(tmp_path / file.split("/")[0]) in error and "shadows" in error
    done = python("-m", "kernelgauge", "report", "--help", cwd=tmp_path)
    assert (done.returncode, "shadows" in done.stderr) == ((2, True) if "harness" in file else (0, False))


def test_the_doctor_says_what_to_fix(tmp_path):
    assert python("-m", "kernelgauge", "doctor").returncode == 0
    (tmp_path / "file").touch()
    done = python("-m", "kernelgauge", "doctor", CXX="absent++", KERNELGAUGE_CACHE=str(tmp_path / "file" / "cache"))
    fixes = "\n".join(line for line in done.stdout.splitlines() if line.startswith("fix"))
    assert done.returncode == 1 and "set CXX" in fixes and "set KERNELGAUGE_CACHE" in fixes
