"""Where a step or a tie lies within rounding error, right solutions pass, and the wrong ones beside them do not."""

import pytest

CONV = "self.conv = nn.Conv2d(8, 16, 3); self.half_of = lambda x, at: F.conv2d(x[:, at], self.conv.weight[:, at])"
# The same convolution, with other roundings.
SPLIT = "(self.half_of(x, slice(4)) + self.half_of(x, slice(4, 8)) + self.conv.bias.view(-1, 1, 1))"
IMAGES, ROWS = "torch.randn(2, 8, 26, 26)", "torch.randn(128, 1024)"
SCALE = "(x.abs().amax(1, keepdim=True) / 127)"
TIES = "x.mul(8).floor()"
BACKWARD = {"dtypes": "bfloat16", "backward": True}

# The inputs, the options, and the results of the reference, of a right solution and of a wrong one.
KINDS = {
    "relu_gradient": (
        IMAGES,
        BACKWARD,
        "self.conv(x).relu_()",
        f"{SPLIT}.clamp(min=0)",
        "(y := F.leaky_relu(self.conv(x), 0.2)) + (y.relu() - y).detach()",
    ),
    "pooling_gradient": (
        IMAGES,
        BACKWARD,
        "F.max_pool2d(self.conv(x), 2)",
        f"{SPLIT}.unflatten(2, (12, 2)).unflatten(4, (12, 2)).amax((3, 5))",
        "F.max_pool2d((y := self.conv(x)) + (y - y.detach()) / 10, 2)",
    ),
    "rounding": (
        ROWS,
        {"dtypes": "float32"},
        f"(x / {SCALE}).floor().to(torch.int8)",
        f"(x * (1 / {SCALE})).floor().to(torch.int8)",
        f"(x / {SCALE} + 0.02).floor().to(torch.int8)",
    ),
    "threshold": (
        IMAGES,
        {"dtypes": "bfloat16"},
        "F.threshold(self.conv(x), 0.3, -2.0)",
        f"torch.where((y := {SPLIT}) > 0.3, y, -2.0)",
        "F.threshold(self.conv(x), 0.35, -2.0)",
    ),
    "argmax": (
        IMAGES,
        {"dtypes": "bfloat16"},
        "self.conv(x).argmax(1)",
        f"{SPLIT}.argmax(1)",
        "self.conv(x)[:, :15].argmax(1)",
    ),
    "tied_top_k": (
        "torch.rand(32, 64)",
        {},
        f"{TIES}.topk(4).indices",
        f"63 - {TIES}.flip(1).argsort(dim=1, descending=True, stable=True)[:, :4]",
        f"{TIES}.argmax(1, keepdim=True).expand(-1, 4)",
    ),
    "all_rounding": (
        "torch.randn(16, 256)",
        {"dtypes": "bfloat16"},
        "F.layer_norm(x, [256]).mean(1)",
        "((x - x.mean(1, True)) / (x.var(1, False, True) + 1e-5).sqrt()).sum(1) / 256",
        "x[:, 0] / 4",
    ),
    "all_rounding_in_float64": (
        "torch.randn(16, 256, dtype=torch.float64)",
        {"dtypes": "float64"},
        "(x - x.mean(1, True)).sum(1)",
        "x.sum(1) - x.flip(1).cumsum(1)[:, -1]",
        "x.sum(1) * 1e-9",
    ),
}


def judged(judge_model, kind, which):
    inputs, options, *results = KINDS[kind]
    init = CONV * ("self.conv" in results[0])
    return judge_model(inputs, (init, f"return {results[0]}"), (init, f"return {results[which]}"), **options)


@pytest.mark.parametrize("kind", KINDS)
def test_other_roundings_pass_and_the_record_counts_what_was_excused(judge_model, kind):
    record = judged(judge_model, kind, 1)
    assert record.status == "correct" and record.excused_elements > 0, record.message


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_solution_stays_rejected(judge_model, kind):
    assert judged(judge_model, kind, 2).reason == "mismatch"


def test_a_gradient_that_is_all_rounding_takes_few_runs_of_the_oracle(judge_model, tmp_path):
    """The gradient of this bias is zero, so no number of probes can explain its errors."""
    noting = f"open({str(tmp_path / 'runs')!r}, 'a').write('*' * (x.requires_grad and x.itemsize == 8))"
    reference = CONV, f"{noting}\nreturn F.instance_norm(self.conv(x)).relu()"
    solution = CONV, f"return F.instance_norm({SPLIT}.float()).relu().to(x.dtype)"
    record = judge_model(IMAGES, reference, solution, stress=False, sandbox=False, **BACKWARD)
    assert record.status == "correct" and record.excused_elements > 0, record.message
    assert 0 < len((tmp_path / "runs").read_text()) < 400


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("(y := self.conv(x)) >= y.amax(1, True)", "self.conv(x) > 1e9"),
        ("self.conv(x).relu() > 0", "x[:, :1, 2:, 2:].expand(-1, 16, -1, -1) < 1e9"),
    ],
    ids=["equal_operands", "exact_zeros"],
)
def test_a_value_that_is_exactly_on_a_step_is_not_excused(judge_model, right, wrong):
    assert judge_model(IMAGES, (CONV, f"return {right}"), (CONV, f"return {wrong}")).reason == "mismatch"


@pytest.mark.parametrize("seed", [1, 4, 7])
def test_an_output_that_ties_decide_is_not_called_right_or_wrong(judge_model, seed):
    reference = "", f"return x.gather(1, {TIES}.topk(4).indices)"
    other = "", f"return x.gather(1, 63 - {TIES}.flip(1).argsort(dim=1, descending=True, stable=True)[:, :4])"
    record = judge_model("torch.rand(32, 64)", reference, other, stress=False, seed=seed)
    assert record.reason == "unreliable_reference" and record.inconclusive_draws > 0
