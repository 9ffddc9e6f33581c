"""`kernelgauge doctor --kernels` has a sample for each family, and tells right from wrong."""

import torch

from harness import doctor
from kernelgauge.__main__ import main
from solutions import checkup
from solutions.ops import binding
from solutions.ops.families import FAMILIES, GENERAL


def test_each_family_has_a_sample(device):
    assert [each.name for each in FAMILIES if not next(checkup.cases_of(each, torch.device(device)), None)] == []


def test_a_wrong_kernel_is_marked_and_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "CHECKS", {})
    monkeypatch.setattr(checkup.check_kernels, "__defaults__", (GENERAL[:1],))
    assert main(["doctor", "--kernels"]) == 0 and capsys.readouterr().out.count("| ok |") == 3
    monkeypatch.setattr(binding.Pass, "convolve", lambda self, target, *_: target.fill_(float("nan")))
    assert main(["doctor", "--kernels"]) == 1 and capsys.readouterr().out.count("| WRONG |") == 2
