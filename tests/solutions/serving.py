"""Runs code as an image for serving would: with no compiler, and with no disk to write to."""

import os
import subprocess
import sys

from harness.problem.locate import ROOT

PRELUDE = """
import os, pathlib, sys, warnings
import torch
import kernelgauge
from harness.process import landlock

if level := landlock.version():
    writable = [(pathlib.Path(name), landlock.Access.OWN) for name in ("/dev", "/proc", os.environ["TMPDIR"])]
    landlock.restrict([(pathlib.Path("/"), landlock.Access.READ), *writable], level)
"""


def serve(code, *arguments, cache, scratch="/nowhere"):
    """Returns what the code prints. Only `scratch` can be written to, without which Dynamo cannot be imported."""
    missing = {"PATH": "/nowhere", "CXX": "/nowhere/c++", "CC": "/nowhere/cc", "KERNELGAUGE_CACHE": str(cache)}
    missing["TMPDIR"] = str(scratch)
    missing["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/inductor"
    command = [sys.executable, "-B", "-c", PRELUDE + code, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | missing, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout
