import pytest
import torch

from harness.judge import floor
from harness.judge.problem import Problem
from harness.judge.trial import Trial
from harness.options import Options, Run

INPUT_BYTES = 2 * 8 * 12 * 14 * 4


@pytest.mark.parametrize(
    ("layer", "backward", "inputs"),
    [("nn.AvgPool2d(2)", False, 1.25), ("nn.AvgPool2d(2)", True, 1.25), ("nn.MaxPool2d(2)", True, 2.25)],
)
def test_an_input_counts_only_where_the_pass_depends_on_it(layer, backward, inputs, write, reference):
    options = Options(seed=0)
    problem = Problem("p", write("p.py", reference, f"Model = lambda channels: {layer}"), options)
    with Trial(problem, Run("default", None, "channels_first", backward), options, torch.device("cpu")) as trial:
        assert floor.moved_bytes(trial) == inputs * INPUT_BYTES
        assert not trial.inputs.changed()
