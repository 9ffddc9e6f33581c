import pytest

from harness import audit, evaluate, new


def test_a_new_problem_passes_its_audit_and_its_cuda_is_correct(tmp_path, device, capsys):
    assert new.main(["fresh", "--root", str(tmp_path)]) == 0
    folder = tmp_path / "problems" / "fresh"
    assert audit.main([str(folder), "--device", device]) == 0
    assert "warning" not in capsys.readouterr().out
    records = evaluate(folder, dtypes="bfloat16", device=device, timing=False)
    assert {(record.status, record.emulated) for record in records} == {("correct", device == "cpu")}


def test_from_a_kernelbench_file(tmp_path, write, reference, device):
    origin = write("7_Conv.py", reference)
    assert new.main(["conv", "--from", str(origin), "--root", str(tmp_path)]) == 0
    assert (tmp_path / "problems/conv/reference.py").read_bytes() == origin.read_bytes()
    (record,) = evaluate(tmp_path / "problems/conv", device=device, timing=False)
    assert (record.status, record.emulated) == ("correct", device == "cpu")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("../out", None, "must be letters"),
        ("taken", None, "already exists"),
        ("a", "class Model: pass", "does not define get_inputs or get_init_inputs"),
        ("a", "def (", "is not Python"),
    ],
)
def test_bad_usage_writes_nothing(name, text, words, tmp_path, write, capsys):
    kept = write("problems/taken/reference.py", "mine")
    assert new.main([name, "--root", str(tmp_path), *(["--from", str(write("f.py", text))] if text else [])]) == 2
    assert words in capsys.readouterr().err
    assert list(tmp_path.glob("problems/*/*")) == [kept] and kept.read_text() == "mine"
