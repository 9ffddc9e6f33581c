"""Kernels of every language are the solution's own, and a machine that lacks a language is not held against it."""

import importlib
import sys
from types import SimpleNamespace

import pytest

from harness.build.journal import JOURNAL
from harness.errors import Failure
from harness.judge import attribution
from harness.options import Options
from harness.problem.kernels import languages_of
from harness.problem.languages import LANGUAGES, Language
from harness.problem.locate import Job
from harness.process.worker import Server
from harness.runner import compilations, language_builds, profile

# As the tools have named the kernels of the prompts' examples, and a second one of TileLang's function.
KERNELS = [
    ("import tilelang.language as T", "scale_relu", "scale_relu_kernel"),
    ("import tilelang", "scale_relu", "scale_relu_kernel_1"),
    ("from cutlass import cute", "scale_relu_kernel", "kernel_cutlass_scale_relu_kernel_tensorptrf32generico241_0"),
    ("import helion", "scale_relu", "_helion_scale_relu"),
]


@pytest.mark.parametrize(("imports", "function", "kernel"), KERNELS)
def test_a_kernel_is_known_by_the_function_that_it_was_made_from(write, imports, function, kernel):
    def is_own(*lines):
        path = write("s.py", *lines)
        return profile.is_generated(kernel, languages_of(path), [path.read_bytes()])

    assert is_own(imports, f"def {function}(x): pass")
    assert not is_own(imports, f"from elsewhere import {function}", "def forward(x): pass")
    assert not is_own(f"# {imports}", f"def {function}(x): pass")


@pytest.mark.parametrize(
    ("module", "words"), [("absent_language", "pip install rare"), ("curses.absent", "cannot be imported")]
)
def test_a_language_that_is_missing_or_broken_is_the_machines_fault(write, monkeypatch, module, words):
    monkeypatch.setitem(LANGUAGES, "rare", Language("Rare", module, "rare"))
    monkeypatch.setitem(LANGUAGES, "usual", Language("Usual", "json"))

    def check(source):
        job = Job("p", write("p.py"), (path := write("s.py", source),))
        attribution.require_languages(path)
        attribution.require_sound_languages(
            SimpleNamespace(job=job, options=Options(), server=Server.connection()), path
        )

    check("import json, no_language")
    with pytest.raises(Failure, match=words) as raised:
        check(f"try:\n    import {module}\nexcept ImportError:\n    pass")
    assert (raised.value.status, raised.value.reason) == ("not_judged", "no_toolchain")


def test_a_compiler_is_watched_from_its_import_on(write, tmp_path, monkeypatch):
    write("rare_compiler.py", "class Kernel:\n    def build(self, divisor):\n        return 6 / divisor")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    monkeypatch.setattr(compilations, "failures", failures := [])
    monkeypatch.setattr(JOURNAL, "notify", (events := []).append)
    compiler = language_builds._Compiler("Kernel", ("build",), ("build",))
    monkeypatch.setitem(language_builds._COMPILERS, "rare_compiler", compiler)
    language_builds.watch(on_gpu=True)
    kernel = importlib.import_module("rare_compiler").Kernel()
    with pytest.raises(ZeroDivisionError) as raised:
        kernel.build(0)
    assert (kernel.build(2), events, failures) == (3, ["building", "built"] * 2, [raised.value])


def test_a_solution_that_builds_on_every_call_is_timed_with_its_builds(judge_forward):
    body = "JOURNAL.notify('building'); JOURNAL.notify('built'); return self.conv(x)"
    head = "from harness.build.journal import JOURNAL"
    record = judge_forward(body, head, timing=True, baselines=(), timing_seconds=0.01, stress=False)
    assert record.status == "correct" and record.samples >= 10, record.message
