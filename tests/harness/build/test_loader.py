import ctypes
import os
import signal
import subprocess
import sys

import pytest

from harness.build import BuildError, ToolchainError, load_inline, toolchain
from harness.problem.locate import ROOT

BUILD = """
import ctypes, sys
from harness.build import load_inline
source = 'extern "C" int answer() { return 7; }'
sys.exit(ctypes.CDLL(load_inline("one", source, no_implicit_headers=True, is_python_module=False)).answer())
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGAUGE_CACHE", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def answer(expression, head="", **options):
    source = f'{head}\nextern "C" int answer() {{ return {expression}; }}'
    path = load_inline("one", source, no_implicit_headers=True, is_python_module=False, **options)
    return ctypes.CDLL(path).answer()


def test_two_sources_may_share_a_name():
    assert [answer(1), answer(2), answer(1)] == [1, 2, 1]


def test_a_changed_header_is_built_again(tmp_path):
    for value in (3, 4):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        assert answer("VALUE", '#include "value.h"', extra_include_paths=[tmp_path]) == value


def test_a_build_error_shows_the_compilers_lines():
    with pytest.raises(BuildError, match=r"main\.cpp:2.*error.*undeclared_name"):
        answer("undeclared_name")


def test_parallel_builds_follow_one_that_was_killed(tmp_path, cache):
    killer = tmp_path / "c++"
    killer.write_text(
        '#!/bin/sh\ncase "$*" in *-shared*) [ -z "$VICTIM" ] || kill -9 "$VICTIM";; esac\nexec c++ "$@"\n'
    )
    killer.chmod(0o755)
    environment = os.environ | {"CXX": str(killer)}
    doomed = "import os; os.environ['VICTIM'] = str(os.getpid())" + BUILD
    assert subprocess.run([sys.executable, "-c", doomed], cwd=ROOT, env=environment).returncode == -signal.SIGKILL
    builders = [subprocess.Popen([sys.executable, "-c", BUILD], cwd=ROOT, env=environment) for _ in range(2)]
    assert [builder.wait() for builder in builders] == [7, 7]
    assert len(list(cache.glob("builds/*/*.so"))) == 1


def test_a_missing_nvcc_names_the_remedy(monkeypatch):
    monkeypatch.setattr(toolchain, "_inspect", lambda nvcc: None)
    with pytest.raises(ToolchainError, match=r"pip install '\.\[nvcc\]'"):
        toolchain.find_toolkit.__wrapped__()
