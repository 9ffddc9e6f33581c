import textwrap

import pytest

from harness.evaluation import evaluate

REFERENCE = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x):
        return self.conv(x)

def get_inputs():
    return [torch.rand(2, 8, 12, 14)]

def get_init_inputs():
    return [8]
"""


@pytest.fixture
def write(tmp_path):
    def write(name, *texts):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(map(textwrap.dedent, texts)))
        return path

    return write


@pytest.fixture
def reference():
    """A small dense convolution. Tests append to it, and the later definition wins."""
    return REFERENCE


@pytest.fixture
def judge(write, reference, device):
    """Gives the last record of a solution. Both files start with `reference`, and `problem` follows it in both."""

    def judge(solution="ModelNew = Model", problem="", **options):
        paths = write("problem/reference.py", reference, problem), write("entry.py", reference, problem, solution)
        return evaluate(*paths, **{"timing": False, "device": device} | options)[-1]

    return judge


def model_source(name, init, forward):
    init, forward = (textwrap.indent(textwrap.dedent(text).strip() or "pass", " " * 8) for text in (init, forward))
    return f"""
import torch
from torch import nn
from torch.nn import functional as F

class {name}(nn.Module):
    def __init__(self):
        super().__init__()
{init}
    def forward(self, x, y=None):
{forward}
"""


@pytest.fixture
def judge_model(device):
    """Gives the first record that is not correct, else the last. A model is the bodies of `__init__` and `forward`."""

    def judge_model(inputs, reference, solution=None, **options):
        problem = model_source("Model", *reference) + f"get_inputs = lambda: [{inputs}]\nget_init_inputs = list\n"
        entry = model_source("ModelNew", *(solution or reference))
        records = evaluate(problem, entry, **{"timing": False, "device": device, "seed": 1} | options)
        return next((record for record in records if record.status != "correct"), records[-1])

    return judge_model


@pytest.fixture
def judge_forward(judge):
    """As `judge`, for a solution that is the reference with this body for `forward`."""

    def judge_forward(body, head="", **options):
        body = textwrap.indent(textwrap.dedent(body), " " * 8)
        entry = f"class ModelNew(Model):\n    calls = 0\n    def forward(self, x):\n        self.calls += 1\n{body}"
        return judge(f"import os, sys, time\n{textwrap.dedent(head)}\n{entry}", **options)

    return judge_forward
