import ctypes
import os
import signal
import subprocess
import sys

import pytest

from harness.build import BuildError, ToolchainError, compilers, load_inline, loader, toolchain
from harness.build.sources import Sources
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


def test_a_precompiled_header_is_used_and_a_damaged_one_costs_no_verdict(cache):
    def emulated(value):
        source = f'extern "C" int answer() {{ return {value}; }}'
        path = load_inline(f"v{value}", "", source, no_implicit_headers=True, is_python_module=False, emulate=True)
        return ctypes.CDLL(path).answer()

    if "clang" in toolchain.host_compiler_version():
        pytest.skip("needs GCC")
    assert emulated(1) == 1
    (made,) = cache.glob("headers/*/*.gch")
    text = made.with_suffix("").read_text()
    made.with_suffix("").write_text("#error The text was read.")
    assert emulated(2) == 2 and made.exists()
    made.with_suffix("").write_text(text)
    made.write_bytes(made.read_bytes()[:100_000])
    assert emulated(3) == 3 and not made.exists()


def test_arguments_may_come_in_torchs_order(tmp_path):
    (file := tmp_path / "one.cpp").write_text(source := 'extern "C" int answer() { return VALUE; }')
    inline = [None, None, None, ["-DVALUE=4"], *[None] * 5, False, None, None, False, True, True, False, True]
    assert ctypes.CDLL(load_inline("one", source, *inline)).answer() == 4
    assert ctypes.CDLL(loader.load("one", [file], ["-DVALUE=5"], is_python_module=False)).answer() == 5
    with pytest.raises(TypeError, match="extra_cflags"):
        loader.load("one", [file], [], extra_cflags=[])


@pytest.mark.parametrize(
    ("listed", "capability", "code"),
    [
        ("", (9, 0), "sm_90a"),
        ("7.5 8.0 9.0 12.0+PTX", (9, 0), "sm_90a"),
        ("8.9", (9, 0), "sm_90a"),
        ("9.0a;10.0a", (10, 0), "sm_100a"),
        ("10.0a", (10, 3), "sm_103"),
        ("8.0;8.6", (8, 9), "sm_86"),
        ("Ampere", (9, 0), "compute_86"),
        ("8.0;9.0a", None, "sm_80 sm_90a"),
    ],
)
def test_the_list_of_architectures_is_followed_as_far_as_this_gpu_runs_it(listed, capability, code, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    monkeypatch.setattr("torch.cuda.is_available", lambda: bool(capability))
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: capability)
    assert [flag.rpartition("=")[2] for flag in compilers.targets(Sources("one", {}))] == code.split()


@pytest.mark.parametrize("flags", [[], ["-arch=native"]])
def test_unlike_gpus_share_no_build(flags, monkeypatch):
    def key(capability):
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda: capability)
        return loader._cache_key(sources, emulated=False)

    sources = loader._sources("one", {"cuda.cu": ""}, [], {"extra_cuda_cflags": flags})
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr(toolchain, "find_toolkit", lambda version: "a toolkit")
    assert key((8, 0)) == key((8, 0)) != key((9, 0))


NAMED_BY_A_MACRO = "#define HEADER <value.h>\n#include HEADER"
FOLDERS = {
    "paths": lambda folder: {"extra_include_paths": [folder]},
    "two_words": lambda folder: {"extra_cflags": ["-I", str(folder)]},
    "system": lambda folder: {"extra_cflags": [f"-O1 -isystem {folder}"]},
}


@pytest.mark.parametrize("way", FOLDERS)
def test_a_changed_header_is_built_again(tmp_path, way):
    (tmp_path / "value.h").write_text('#include "inner.h"')
    paths = []
    for value in (3, 4, 3):
        (tmp_path / "inner.h").write_text(f"#define VALUE {value}")
        assert answer("VALUE", NAMED_BY_A_MACRO, **FOLDERS[way](tmp_path)) == value
        paths.append({path: path.stat().st_ino for path in tmp_path.rglob("*.so")})
    assert len(paths[1]) == 2 and paths[2] == paths[1]


def test_emulation_translates_a_header_that_the_flags_lead_to(tmp_path):
    for value in (5, 6):
        kernel = f"__global__ void put(int* y) {{ *y = {value}; }}"
        (tmp_path / "value.h").write_text(f"{kernel}\nint value() {{ int y; put<<<1, 1>>>(&y); return y; }}")
        source = f'{NAMED_BY_A_MACRO}\nextern "C" int answer() {{ return value(); }}'
        options = {"extra_cuda_cflags": ["-isystem", str(tmp_path)], "is_python_module": False, "emulate": True}
        assert ctypes.CDLL(load_inline("one", "", source, no_implicit_headers=True, **options)).answer() == value


def test_a_new_header_that_hides_the_old_one_is_built(write, tmp_path):
    for folder, value in (("second", 1), ("first", 2)):
        write(f"{folder}/value.h", f"#define VALUE {value}")
        folders = [tmp_path / "first", tmp_path / "second"]
        assert answer("VALUE", "#include <value.h>", extra_include_paths=folders) == value


def test_two_checkouts_share_a_build_unless_a_header_above_their_folders_differs(write, tmp_path, cache):
    def built(checkout, header):
        return answer("VALUE", f'#include "{header}"', extra_include_paths=[tmp_path / checkout / "include"])

    for checkout, value in (("a", 1), ("b", 2)):
        write(f"{checkout}/include/same.h", "#define VALUE 9")
        write(f"{checkout}/above.h", f"#define VALUE {value}")
    assert [built("a", "same.h"), built("b", "same.h"), len(list(cache.rglob("*.so")))] == [9, 9, 1]
    assert [built("a", "../above.h"), built("b", "../above.h")] == [1, 2]


def test_a_build_error_shows_the_compilers_lines():
    with pytest.raises(BuildError, match=r"cpp_sources:2.*error.*undeclared_name.*test_loader.py:"):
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
