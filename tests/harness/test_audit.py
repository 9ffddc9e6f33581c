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


def test_a_broken_problem_gets_one_sentence(write, capsys):
    assert audit.main([str(write("p.py", "Model = 1"))]) == 2
    assert "does not define Model" in capsys.readouterr().err
