import json

import pytest

from harness.eval import main


def test_json_is_one_record_a_line_and_nothing_else(write, reference, capfd):
    problem = write("a folder/reference.py", reference).parent
    write("a folder/solution_zeros.py", reference, "ModelNew = Model; Model.forward = lambda self, x: x * 0")
    text = f"# Größe\n{reference}\nprint('noise')\nModelNew = Model\n".replace("\n", "\r\n")
    (problem / "solution.py").write_bytes(text.encode("utf-8-sig"))
    assert main([str(problem), "--json", "--no-timing"]) == 1
    good, bad = map(json.loads, capfd.readouterr().out.splitlines())
    expected = {"format": 1, "problem": "a folder", "solution": "solution.py", "pass": "forward", "status": "correct"}
    assert good.items() >= (expected | {"time_ms": None, "speedup": None}).items()
    assert (bad["status"], bad["reason"]) == ("incorrect", "mismatch")


def test_the_table_and_each_exit_status(write, reference, capfd):
    problem = str(write("p.py", reference))
    right, gpu = write("a.py", reference, "ModelNew = Model"), write("b.py", "import torch; torch.cuda.Stream()")
    flags = [problem, "--device", "cpu", "--no-timing", "--solution"]
    assert main([*flags, str(right)]) == 0
    assert "default  float32  first   forward  correct" in capfd.readouterr().out
    assert main([*flags, str(gpu)]) == 3
    assert "not_judged (needs_gpu)" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        ("", ["--solution", "absent.py"], "absent.py does not exist"),
        ("", ["--case", "huge"], "has no case 'huge'"),
        ("", ["--timeout", "0"], "timeout must be a positive number"),
        ("", ["--dtype", "int8"], "invalid choice"),
        ("del ModelNew", [], "does not define the class ModelNew"),
        ("del get_inputs", [], "does not define get_inputs"),
        ("Model.forward = lambda self, x: 1 / 0", [], "its forward pass raised ZeroDivisionError"),
        ("Model.forward = lambda self, x: torch.rand_like(x)", [], "draws random numbers"),
    ],
)
def test_bad_usage_gets_one_sentence_and_status_2(write, reference, capfd, change, flags, words):
    path = str(write("both.py", reference, "ModelNew = Model", change))
    assert main([path, "--solution", path, "--no-timing", *flags]) == 2
    out, err = capfd.readouterr()
    assert not out and "Traceback" not in err
    assert err.splitlines()[-1].startswith("error: ") and words in err.splitlines()[-1]
