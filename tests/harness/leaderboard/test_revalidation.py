"""A stored row is stale when its work changes, and not when only its text does."""

import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

from harness import leaderboard
from harness.build import ToolchainError, toolchain
from harness.build.dry_run import Gpu, Unit
from harness.leaderboard.ledger import Checkout
from harness.leaderboard.trace import Row, traces
from harness.leaderboard.tracer import Tracer
from harness.options import Run
from harness.problem.locate import ROOT
from harness.record import Record
from harness.scoring import results

FILES = {
    "problems/p/reference.py": """
        import torch

        CASES = {"small": 256, "large": 1 << 28}

        class Model(torch.nn.Module):
            def forward(self, x):
                return 2 * x

        def get_inputs(case):
            return [torch.randn(CASES[case])]

        def get_init_inputs(case):
            return []
    """,
    "problems/p/solution.py": "from solutions import Twice as ModelNew",
    "solutions/__init__.py": """
        import struct
        from pathlib import Path

        import torch

        from harness.build import dry_run

        class Twice(torch.nn.Module):
            def forward(self, x):
                y, tile, folder = torch.empty_like(x), 128, Path(__file__).parent
                launch = dry_run.current.launcher((folder / "twice.cu").read_text(), ["-O3"], folder)
                launch(struct.pack("qq", x.numel(), tile), x.data_ptr(), y.data_ptr())
                return y
    """,
    "solutions/twice.cu": """
        struct Pointers { const float* x; char padded; float* y; };
        __global__ void twice(Pointers p) {
          const int index = blockIdx.x * blockDim.x + threadIdx.x;
          p.y[index] = 2 * p.x[index];
        }
        extern "C" const char* launch(const long* settings, const float* x, float* y) {
          dry_run::note(twice, {int(settings[0] / settings[1]), int(settings[1])}, Pointers{x, 0, y});
          return dry_run::notes();
        }
    """,
}
GPU = {"capability": [9, 0], "multiprocessors": 132, "shared_bytes": 227 << 10}


class Project:
    def __init__(self, root, capsys):
        self.root, self._capsys = root, capsys

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    def stale(self):
        checkout = Checkout(self.root)
        return [row.case for row in results.load(self.root / "results") if checkout.is_stale(row)]

    def revalidate(self):
        """Returns what it printed."""
        self._capsys.readouterr()
        for flag in ("--revalidate", "--check"):
            assert leaderboard.main(["--root", str(self.root), flag]) == 0
        return self._capsys.readouterr().out

    def commit(self):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "Store"]):
            subprocess.run(["git", *command], cwd=self.root, check=True)


@pytest.fixture
def project(tmp_path, write, capsys):
    try:
        toolchain.find_toolkit()
    except ToolchainError:
        pytest.skip("needs nvcc")
    for name, text in FILES.items():
        write(name, text)
    row = Record("p", "solution.py", "small", "float32", "channels_first", "forward", "GPU", gpu=GPU)
    row.source_hash, row.reference_hash = Checkout(tmp_path).hashes(row)
    results.store([row, replace(row, case="large")], tmp_path / "results")
    project = Project(tmp_path, capsys)
    assert "2 of 2 rows are kept" in project.revalidate()
    return project


def test_a_rename_a_moved_file_and_a_new_case_keep_the_rows(project):
    stored = results.load(project.root / "results")
    project.edit("solutions/twice.cu", "index", "place")
    project.edit("solutions/twice.cu", "twice", "doubled")
    (project.root / "solutions/twice.cu").rename(project.root / "solutions/moved.cu")
    project.edit("solutions/__init__.py", "twice.cu", "moved.cu")
    project.edit("problems/p/reference.py", '{"small"', '{"new": 1, "small"')
    assert project.stale() == ["small", "large"]
    project.revalidate()
    assert project.stale() == [] and results.load(project.root / "results") == stored


def test_a_change_to_python_or_to_a_comment_needs_no_compiler(project, monkeypatch):
    monkeypatch.delattr(toolchain, "find_toolkit")
    project.edit("solutions/__init__.py", "tile", "threads")
    project.edit("solutions/twice.cu", "struct", "// Doubles.\nstruct")
    project.revalidate()
    assert project.stale() == []


@pytest.mark.parametrize(
    ("name", "old", "new", "stale"),
    [
        ("solutions/twice.cu", "2 * p.x", "3 * p.x", ["small", "large"]),
        ("solutions/twice.cu", "/ settings[1])", "/ settings[1] + 1)", ["small", "large"]),
        ("solutions/__init__.py", "128", "128 if len(x) < 999 else 256", ["large"]),
        ("solutions/__init__.py", "return y", "return y.clone()", ["small", "large"]),
        ("problems/p/reference.py", "2 * x", "x + x if len(x) < 999 else 2 * x", ["small"]),
    ],
    ids=["instruction", "grid", "tile", "copy", "reference"],
)
def test_other_work_is_listed_and_stays_stale_until_it_is_undone(project, name, old, new, stale):
    project.edit(name, old, new)
    listed = project.revalidate().splitlines()[:-1]
    assert project.stale() == stale and len(listed) == len(stale)
    assert all(case in line and "its work has changed" in line for case, line in zip(stale, listed, strict=True))
    project.edit(name, new, old + " ")
    project.revalidate()
    assert project.stale() == []


@pytest.mark.parametrize("new", ["return torch.compile(torch.abs)(y)", "return y if y.sum().item() else x"])
def test_work_that_planning_cannot_show_is_compared_by_its_source(project, new):
    project.edit("solutions/__init__.py", "return y", new)
    assert "its source has changed" in project.revalidate() and project.stale() == ["small", "large"]


def test_another_timing_method_makes_every_row_stale(project, monkeypatch):
    for module in ("ledger", "revalidation"):
        monkeypatch.setattr(f"harness.leaderboard.{module}.TIMING_METHOD", 0)
    assert "timed by another method" in project.revalidate() and project.stale() == ["small", "large"]


@pytest.mark.parametrize(("committed", "factor"), [(True, 2), (True, 3), (False, 2)])
def test_under_another_nvcc_the_earlier_source_is_built_again(project, committed, factor):
    project.edit("results/p/gpu.work.json", '"tools": "nvcc ', '"tools": "nvcc 0.')
    project.edit("results/p/gpu.work.json", '"code": "', '"code": "other')
    if committed:
        project.commit()
    project.edit("solutions/twice.cu", "2 * p.x[index]", f"p.x[index] * {factor}")
    printed = project.revalidate()
    assert project.stale() == ([] if committed and factor == 2 else ["small", "large"])
    assert ("git does not hold" in printed) == (not committed)


def test_source_that_does_not_build_is_an_error_and_nothing_is_lost(project, capsys):
    before = (project.root / "results/p/gpu.work.json").read_text()
    for name, old, cause in (("twice.cu", "blockDim", "cannot be built"), ("__init__.py", "128", "cannot be planned")):
        project.edit(f"solutions/{name}", old, "unknown")
        assert leaderboard.main(["--root", str(project.root), "--revalidate"]) == 2
        error = capsys.readouterr().err
        assert cause in error and "unknown" in error
    assert (project.root / "results/p/gpu.work.json").read_text() == before


@pytest.fixture
def bundled(tmp_path, capsys):
    """A copy of the library, with the stored rows of one small problem."""
    problem = "depthwise_conv3d_norm_gelu"
    for name in ("solutions", f"problems/{problem}", f"results/{problem}"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return Project(tmp_path, capsys)


def test_a_comment_in_the_library_needs_no_planning(bundled, monkeypatch):
    monkeypatch.delattr("harness.leaderboard.revalidation.traces")
    bundled.edit("solutions/kernels/primitives/numeric.cuh", "#pragma once", "// More.\n#pragma once")
    bundled.edit("problems/depthwise_conv3d_norm_gelu/solution.py", '"""A', '"""Now a')
    assert bundled.stale()
    bundled.revalidate()
    assert bundled.stale() == []


def test_the_library_still_plans_the_work_of_its_stored_rows(bundled, monkeypatch):
    monkeypatch.delattr(toolchain, "find_toolkit")
    bundled.edit("problems/depthwise_conv3d_norm_gelu/solution.py", "import torch\n", "import os\nimport torch\n")
    assert bundled.stale()
    bundled.revalidate()
    assert bundled.stale() == []


def test_a_fused_row_outlives_a_rename_but_not_another_activation(bundled):
    def work():
        (trace,) = traces(solution, bundled.root / "solutions", Gpu.from_dict(GPU), [Row(run, "eval", tf32=True)])
        return trace.text_digest(), [unit.source for unit in trace.units()]

    problem, run = "problems/leaky_conv1d_residual", Run("hifigan", "float32", "channels_first", backward=False)
    solution = shutil.copytree(ROOT / problem, bundled.root / problem) / "solution.py"
    stored, (source,) = work()
    assert "0.1" in source  # The activation's slope is in the convolution's kernel.
    bundled.edit("solutions/graph/rewriting.py", "_settle", "_decide")
    assert work()[0] == stored
    bundled.edit("solutions/epilogue/source.py", "c_float(number)", "c_float(2 * number)")
    assert work()[0] != stored


def test_an_arguments_padding_is_cleared_and_nothing_else_even_after_a_long_array(project):
    source = """
        struct Pair { long first, second; };
        struct Params { Pair pairs[8]; int last; };
        __global__ void kernel(Params) {}
        extern "C" const char* launch() {
          Params params;
          memset(&params, 0xff, sizeof params);
          dry_run::note(kernel, {}, params);
          return dry_run::notes();
        }
    """
    words = Unit(source, (), str(project.root), (9, 0)).launches([]).rstrip(";").split()
    assert words == ["f" * 16] * 16 + ["00000000ffffffff"]


@pytest.mark.parametrize("last", [(), ("x",), ("weight",)])
def test_a_traced_convolution_has_the_strides_of_a_real_one(last):
    given = {"x": torch.randn(2, 4, 5, 6), "weight": torch.randn(8, 4, 3, 3)}
    given |= {name: given[name].contiguous(memory_format=torch.channels_last) for name in last}
    real = torch.conv2d(*given.values())
    with Tracer():
        assert torch.conv2d(*given.values()).stride() == real.stride()
