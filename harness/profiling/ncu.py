"""Runs one call of a solution under Nsight Compute, in a process of its own. Nothing here can change a verdict."""

import contextlib
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil

from harness.errors import one_line
from harness.profiling import counters
from harness.profiling.target import Target
from harness.record import KernelTime

MOST_LAUNCHES = 50  # ncu replays each one several times.


def _run(command: list[str], output: Path, seconds: float) -> None:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "LC_ALL": "C.UTF-8"}
    environment["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix or ""
    with output.open("wb") as file, subprocess.Popen(command, env=environment, stdout=file, stderr=file) as ncu:
        try:
            ncu.wait(seconds)
        except subprocess.TimeoutExpired:
            for process in (*psutil.Process(ncu.pid).children(recursive=True), psutil.Process(ncu.pid)):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            raise


def enter_counters(kernels: Sequence[KernelTime], target: Target) -> str | None:
    """Gives these kernels their counters, or returns why it could not."""
    if not kernels:
        return "none of the solution's own kernels ran on a GPU"
    if not (ncu := shutil.which("ncu")):
        return "ncu is not on the PATH: install Nsight Compute"
    names = "|".join(sorted({re.escape(kernel.function.rpartition("::")[2]) for kernel in kernels}))
    seconds = target.options.timeout
    with tempfile.TemporaryDirectory() as folder:
        request, log, output = (Path(folder, name) for name in ("request", "log", "output"))
        command = [ncu, *counters.FLAGS, "--log-file", str(log), "--kernel-name", f"regex:^({names})$"]
        # The GPU's clocks are left alone, since other evaluations may use it.
        command += ["--clock-control", "none", "--profile-from-start", "off", "--launch-count", str(MOST_LAUNCHES)]
        try:
            request.write_bytes(pickle.dumps(target))
            _run([*command, sys.executable, "-Pm", Target.__module__, str(request)], output, seconds)
        except subprocess.TimeoutExpired:
            return f"ncu took more than {seconds:g} s (--timeout)"
        except OSError as error:
            return f"ncu could not be run: {one_line(error)}"
        report, printed = (path.read_text(errors="replace") if path.exists() else "" for path in (log, output))
    found = counters.by_kernel(report)
    for kernel in kernels:
        kernel.counters = found.get(kernel.name)
    if missing := [kernel.function for kernel in kernels if not kernel.counters]:
        cause = counters.complaint(f"{report}\n{printed}") or f"it reads the first {MOST_LAUNCHES} launches"
        last = "".join(f" The last output was: {line[:300]}" for line in printed.strip().splitlines()[-1:])
        return f"ncu gave no counters for {missing[0]}: {cause}{last}"
    return None
