import contextlib
import os
import subprocess
import sys
import time

import pytest

from harness.problem.locate import ROOT
from tests.test_walk_through import PROBLEM


@pytest.fixture
def reference():
    return PROBLEM


@pytest.fixture
def reply():
    """Makes a raw reply from the lines of `forward`."""

    def reply(*lines):
        body = "".join(f"        {line}\n" for line in lines)
        head = "import os, pathlib, time, torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n"
        return f"Here it is.\n```python\n{head}{body}```"

    return reply


@pytest.fixture
def until():
    def until(condition):
        deadline = time.monotonic() + 240
        while not (found := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return found

    return until


@pytest.fixture
def serve(write, reference, tmp_path):
    """Starts a service of the problem `double`, and returns its process and its URL."""
    with contextlib.ExitStack() as stack:

        def serve(*flags, port=0, **environment):
            words = [write("double.py", reference), "--out", tmp_path / "out.jsonl", "--port", port, *flags]
            command = [sys.executable, "-m", "kernelgauge", "serve", "--device=cpu", "--no-timing", *map(str, words)]
            started = subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE)
            stack.callback(stack.enter_context(started).terminate)
            return started, started.stdout.readline().decode().split()[-1]

        yield serve
