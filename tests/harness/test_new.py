import re
import subprocess

import pytest
from torch.utils.cpp_extension import COMMON_NVCC_FLAGS

from harness import audit, evaluate, new
from harness.build import ToolchainError, toolchain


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


def test_the_launcher_passes_a_float(tmp_path, write, reference, device):
    origin = write("f.py", reference, "Model.forward = lambda self, x: x * 0.3")
    assert new.main(["scale", "--from", str(origin), "--root", str(tmp_path)]) == 0
    kernel, solution = (tmp_path / "problems/scale" / name for name in ("kernel.cu", "solution.py"))
    text = kernel.read_text().replace("int64_t count", "int64_t count, double scale").replace("x[i]", "x[i] * scale")
    kernel.write_text(text.replace("y, count)", "y, count, scale)"))
    text = solution.read_text().replace("super().forward(*arguments)", "arguments[0]")
    solution.write_text(text.replace("x.numel())", "x.numel(), 0.3)"))
    assert evaluate(solution.parent, device=device, timing=False)[0].status == "correct"


def test_a_case_that_needs_a_gpu_is_named_at_once(tmp_path, write, reference, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    large = """
    get_inputs = lambda: [torch.rand(64, 8, 512, 512)]
    Model.forward = lambda self, x: self.conv(x) if x.is_meta else 1 / 0
    """
    assert new.main(["conv", "--from", str(write("f.py", reference, large)), "--root", str(tmp_path)]) == 0
    assert "too large to judge without a GPU" in capsys.readouterr().out
    assert evaluate(tmp_path / "problems/conv", timing=False)[0].reason == "too_large"


@pytest.mark.parametrize("file", ["kernel.cu", "copy.cu"])
def test_nvcc_takes_the_kernels_with_the_flags_of_torch(file, tmp_path):
    try:
        nvcc = toolchain.find_toolkit().nvcc
    except ToolchainError:
        pytest.skip("needs nvcc")
    flags = [*COMMON_NVCC_FLAGS, *re.findall(r"-U\w+", (new.TEMPLATES / "solution.py").read_text())]
    command = [nvcc, *flags, "-DELEMENT=__nv_bfloat16", "-ptx", new.TEMPLATES / file, "-o", tmp_path / "out.ptx"]
    subprocess.run(command, check=True)
    assert ".entry" in (tmp_path / "out.ptx").read_text()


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
