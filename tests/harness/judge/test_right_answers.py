import pytest

OWN_PARAMETERS = """
class ModelNew(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(channels))
        self.taps = nn.Parameter(torch.zeros(channels, channels, 3, 3))

    def forward(self, x):
        return torch.conv2d(x, self.taps, self.shift, padding=1)
"""
HIDDEN_PARAMETERS = """
class ModelNew(nn.Module):
    def __init__(self, channels):
        super().__init__()
        conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.packed = nn.Parameter(torch.cat([conv.bias, conv.weight.flatten()]).detach())

    def forward(self, x):
        return torch.conv2d(x, self.packed[8:].view(8, 8, 3, 3), self.packed[:8], padding=1)
"""
MIXED = """
class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.table, self.norm, self.drop = nn.Embedding(10, channels), nn.BatchNorm1d(channels), nn.Dropout(0.5)

    def forward(self, tokens, scale, extras):
        y = self.drop(self.norm(self.table(tokens) * scale + extras[0] - extras[1]))
        return y, {"labels": tokens + 1, "total": y.abs().sum()}

def get_inputs():
    return [torch.randint(10, (64,)), 0.5, [torch.rand(64, 8), torch.rand(8)]]
"""


def assert_correct(record):
    assert (record.status, record.reason) == ("correct", "ok"), record.message


@pytest.mark.parametrize(
    ("solution", "method"),
    [("ModelNew = Model", "name"), (OWN_PARAMETERS, "order"), (HIDDEN_PARAMETERS, "seed")],
    ids=["name", "order", "seed"],
)
def test_weights_are_shared(judge, solution, method):
    record = judge(solution)
    assert_correct(record)
    assert (record.weights, record.oracle, record.stress_draws) == (method, "float64", 4)


@pytest.mark.parametrize(
    "body",
    [
        "return torch.conv2d(x.double(), self.conv.weight.double(), self.conv.bias.double(), padding=1).float()",
        "print('{}' * 9999); os.write(2, b'\\xff'); return self.conv(x)",
        "return self.conv(x).permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)",
    ],
    ids=["more_accurate", "prints", "other_strides"],
)
def test_other_ways_to_the_same_answer(judge_forward, body):
    assert_correct(judge_forward(body))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_the_reference_passes_both_passes_in_each_type(judge, dtype):
    record = judge(dtypes=dtype, layouts="channels_last", backward=True)
    assert_correct(record)
    assert (record.pass_, record.dtype) == ("backward", dtype)


def test_integer_scalar_and_list_inputs_with_buffers_and_several_outputs(judge):
    record = judge(problem=MIXED)
    assert_correct(record)
    assert record.mode == "eval"


def test_batch_norm_in_training_mode(judge):
    assert_correct(judge(problem=MIXED.replace("0.5)", "0.0)"), mode="train"))


def test_an_oracle_that_cannot_run_in_float64_is_recorded(judge):
    record = judge(problem="Model.forward = lambda self, x: self.conv(x.float())")
    assert_correct(record)
    assert record.oracle == "float32"


def test_stress_keeps_zeros_and_symmetry(judge_forward):
    problem = """
    Model.forward = lambda self, x: x @ x
    def get_inputs():
        x = torch.rand(32, 32).triu(1)
        return [x + x.T]
    """
    record = judge_forward("x = x.triu(1); return (x + x.T) @ (x + x.T)", problem=problem)
    assert_correct(record)
    assert record.stress_draws == 4


def test_stress_stays_where_the_reference_is_finite(judge_forward):
    record = judge_forward("return x.abs().sqrt()", problem="Model.forward = lambda self, x: x.sqrt()")
    assert_correct(record)
    assert record.stress_draws == 2
