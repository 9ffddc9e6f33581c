import pytest

from harness import evaluate
from harness.record import KernelBenchVerdict

SOLUTIONS = {
    # It imports nothing, and KernelBench's inputs are never negative.
    "assumes a sign": ("class ModelNew(Model):\n  def forward(self, x): return self.conv(x.abs())", "incorrect", True),
    "wrong": ("class ModelNew(Model):\n  def forward(self, x): return x", "incorrect", False),
    # Weights are shared here, and there they come from the seed alone.
    "draws once more": ("ModelNew = lambda channels: (torch.rand(1), Model(channels))[1]", "correct", False),
}


@pytest.mark.parametrize("kind", SOLUTIONS)
def test_a_record_has_both_verdicts(kind, reference, device):
    text, status, theirs = SOLUTIONS[kind]
    (record,) = evaluate(reference, f"{text}\n", kernelbench=True, timing=False, device=device)
    assert (record.status, record.mode, record.kernelbench) == (status, "train", KernelBenchVerdict(True, theirs))


def test_without_the_option_the_references_names_are_not_there(reference):
    (record,) = evaluate(reference, "ModelNew = Model\n", timing=False)
    assert (record.reason, record.kernelbench) == ("import_error", None)
