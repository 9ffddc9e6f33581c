import re

import pytest

from harness import audit


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("self.conv(x)", 0, "warning: too short to time"),
        ("(self.conv(x) - 100).relu()", 1, "fail: an answer of zeros is accepted"),
        ("self.conv(x).softmax(1).sum(1)", 1, "fail: a constant answer is accepted"),
        ("self.conv(x * 0)", 1, "fail: another input's answer is accepted"),
        ("nn.functional.pad(self.conv(x), (1, 1))", 1, "fail: an answer with a damaged border is accepted"),
        ("nn.functional.instance_norm(self.conv(x))", 0, "warning: the output ignores the parameter conv.bias"),
        ("self.conv(x + 0 * y)", 0, "warning: the output ignores input 1"),
    ],
)
def test_findings(body, status, words, write, reference, capsys):
    change = f"Model.forward = lambda self, x, y: {body}\nget_inputs = lambda: [torch.rand(2, 8, 12, 14) for _ in 'xy']"
    assert audit.main([str(write("p.py", reference, change)), "--device", "cpu"]) == status
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    ("body", "shape", "words"),
    [
        ("(x + 100).mean(1)", (4, 1 << 16), "warning: an answer from half of the input"),
        ("x.cumprod(1)", (8, 2048), "of the output underflows"),
    ],
)
def test_a_weak_output_gets_a_warning(body, shape, words, write, reference, capsys):
    change = f"Model.forward = lambda self, x: {body}\nget_inputs = lambda: [torch.rand{shape}]"
    audit.main([str(write("p.py", reference, change)), "--device", "cpu"])
    assert words in capsys.readouterr().out


def test_a_sound_problem_with_many_zeros_gets_neither_warning(write, reference, capsys):
    change = "Model.forward = lambda self, x: (self.conv(x) - 0.3).relu()"
    audit.main([str(write("p.py", reference, change)), "--device", "cpu"])
    assert not re.search("half of the input|underflows", capsys.readouterr().out)


def test_a_case_that_a_cpu_would_stall_on_is_skipped_before_it_runs(write, reference, capsys):
    change = """
    get_inputs = lambda: [torch.rand(8192, 8192)]
    Model.forward = lambda self, x: x @ x if x.is_meta else 1 / 0
    """
    assert audit.main([str(write("p.py", reference, change)), "--device", "cpu"]) == 3
    assert "too large for a CPU" in capsys.readouterr().out


def test_a_broken_problem_gets_one_sentence(write, capsys):
    assert audit.main([str(write("p.py", "Model = 1"))]) == 2
    assert "does not define Model" in capsys.readouterr().err
