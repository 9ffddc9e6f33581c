import json
import socket
import subprocess

import pytest

from harness import UsageError, evaluate
from harness.batch.__main__ import main as batch
from harness.process import landlock
from harness.scoring import results

needs_landlock = pytest.mark.skipif(landlock.version() < landlock.LEAST_VERSION, reason="needs a newer Landlock")

TRIES = """
import json, os, pathlib, signal, socket, subprocess, tempfile
def works(action):
    try:
        eval(action)
    except (PermissionError, subprocess.CalledProcessError):
        return False
    return True
print(json.dumps([works(action) for action in {actions!r}]))
ModelNew = Model
"""
BUILDS = """
import ctypes
from torch.utils.cpp_extension import load_inline
path = load_inline("seven", {source!r}, no_implicit_headers=True, is_python_module=False)
print(ctypes.CDLL(path).answer(), path)
ModelNew = Model
"""


@pytest.fixture
def bystanders():
    """A listener's port and a process's number."""
    with socket.create_server(("127.0.0.1", 0)) as listener, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        yield listener.getsockname()[1], other.pid


@needs_landlock
def test_what_a_confined_solution_may_do(write, reference, tmp_path, bystanders, device, monkeypatch):
    monkeypatch.setenv("KERNELGAUGE_CACHE", str(write("cache/library", "").parent))
    port, pid = bystanders
    private, other = write("private.txt", "mine"), write("run/other.py", reference, "ModelNew = Model")
    write("run/helper.py", "")
    allowed = ["tempfile.TemporaryFile().close()", "__import__('helper')"]
    forbidden = [
        f"open('{private}').close()",
        f"open('{private}', 'a').close()",
        f"open('{other}').close()",
        f"open('{other.parent}/new', 'w').close()",
        f"open('{tmp_path}/cache/library', 'a').close()",
        f"subprocess.run(['cat', '{private}'], check=True, capture_output=True)",
        f"socket.create_connection(('127.0.0.1', {port})).close()",
        f"os.kill({pid}, signal.SIGWINCH)",
    ]
    solution = write("run/tries.py", reference, "import helper", TRIES.format(actions=allowed + forbidden))
    for sandbox in (True, False):
        (record,) = evaluate(write("p/reference.py", reference), solution, sandbox=sandbox, timing=False, device=device)
        assert record.status == "correct", record.message
        assert json.loads(record.output) == [True] * len(allowed) + [not sandbox] * len(forbidden)


@needs_landlock
def test_a_confined_build_works_once_and_keeps_to_itself(write, reference, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGAUGE_CACHE", str(tmp_path / "cache"))
    sources = ['extern "C" int answer() { return 7; }', f'#include "{write("private.h", "#error mine")}"']
    lines = write("in.jsonl", *(json.dumps({"solution": reference + BUILDS.format(source=each)}) for each in sources))
    flags = [write("p.py", reference), "--solutions", lines, "--out", tmp_path / "out", "--sandbox", "--no-timing"]
    assert batch([*map(str, flags)]) == 0
    good, prying = sorted(results.read(tmp_path / "out"), key=lambda record: record.solution)
    assert good.status == "correct" and good.output.startswith("7 ")
    assert prying.reason == "compile_error" and "Permission denied" in prying.message and "mine" not in prying.message
    assert not list(tmp_path.rglob("*.so"))


def test_it_is_an_error_where_the_kernel_cannot_confine(reference, monkeypatch):
    monkeypatch.setattr(landlock, "version", lambda: 4)
    with pytest.raises(UsageError, match="has version 4"):
        evaluate(reference, reference, sandbox=True)
