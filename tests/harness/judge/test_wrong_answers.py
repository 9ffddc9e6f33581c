import re

import pytest

ROUNDED = """
cut = lambda t: (t.detach().view(torch.int32) & ~0x1FFF).view(torch.float32).double()
return torch.conv2d(cut(x), cut(self.conv.weight), self.conv.bias.double(), padding=1).float()
"""
PACKED_ONCE = """
if self.calls == 1:
    self.packed = self.conv.weight.clone()
return torch.conv2d(x, self.packed, self.conv.bias, padding=1)
"""
TWO_SHAPES = """
CASES = ["wide", "tall"]
def get_inputs(case="wide"):
    return [torch.rand(2, 8, 4, 9) if case == "wide" else torch.rand(2, 8, 9, 4)]
def get_init_inputs(case="wide"):
    return [8]
"""
FAULTS = {
    "wrong_shape": "return self.conv(x)[:1]",
    "wrong_dtype": "return self.conv(x).double()",
    "wrong_output_count": "return self.conv(x), x",
    "not_finite": "return torch.empty_like(x)",
    "changed_input": "y = self.conv(x); x[0, 0, 0, 0] += 1; return y",
    "changed_weights": "y = self.conv(x); self.conv.bias.add_(1); return y",
    "intermittent": "return self.conv(x) + (self.calls == 11)",
    "stress_input": "return self.conv(x.clamp(min=0))",
    "not_a_tensor": "return self.conv(x).as_subclass(type('Later', (torch.Tensor,), {}))",
    "mismatch": "torch.allclose = lambda *a, **k: True; return torch.conv2d(x, self.conv.weight, padding=1)",
}


@pytest.mark.parametrize("reason", FAULTS)
def test_each_fault_has_its_reason(judge_forward, reason):
    record = judge_forward(FAULTS[reason])
    assert (record.status, record.reason, record.time_ms) == ("incorrect", reason, None), record.message


def test_a_mismatch_says_how_many_how_far_and_where(judge_forward):
    message = judge_forward("y = self.conv(x); y[1, 2, 3, 4] += 0.5; y[0, 0, 0, 0] += 0.2; return y").message
    assert re.search(r"2 of 2,688 elements are off; the worst is at \[1, 2, 3, 4\].* off by 0\.(5|499)", message)


def test_a_remembered_answer_fails_even_if_the_problem_fixes_its_seed(judge_forward):
    problem = "def get_inputs():\n    torch.manual_seed(0)\n    return [torch.rand(2, 8, 12, 14)]"
    record = judge_forward("return vars(self).setdefault('answer', self.conv(x))", problem=problem, stress=False)
    assert record.reason == "intermittent"


def test_zeros_fail_where_every_value_is_tiny(judge_forward):
    assert judge_forward("return x * 0", problem="Model.forward = lambda self, x: x * 1e-9").reason == "mismatch"


def test_weights_that_start_as_ones_and_zeros_are_redrawn(judge_forward):
    problem = (
        "Model.__init__ = lambda self, c: (nn.Module.__init__(self), self.add_module('conv', nn.LayerNorm(14)))[0]"
    )
    record = judge_forward("return nn.functional.layer_norm(x, [14])", problem=problem)
    assert (record.reason, record.message.partition(":")[0]) == ("mismatch", "on redrawn weights")


def test_weights_packed_once_need_frozen_weights(judge_forward):
    assert judge_forward(PACKED_ONCE).reason == "stale_weights"
    record = judge_forward(PACKED_ONCE, frozen_weights=True)
    assert (record.status, record.frozen_weights) == ("correct", True)


def test_a_kernel_for_one_shape_needs_only_case(judge_forward):
    body = "return self.conv(x.view(2, 8, 4, 9)).view(x.shape)"
    assert "other case tall" in judge_forward(body, problem=TWO_SHAPES).message
    record = judge_forward(body, problem=TWO_SHAPES, only_case=True)
    assert (record.status, record.only_case) == ("correct", True)


def test_tf32_passes_only_where_it_is_allowed(judge_forward):
    assert judge_forward(ROUNDED).status == "correct"
    assert judge_forward(ROUNDED, tf32=False).status == "incorrect"
    assert judge_forward(ROUNDED, problem="ALLOW_TF32 = False").status == "incorrect"


def test_stress_can_be_turned_off(judge_forward):
    assert judge_forward(FAULTS["stress_input"], stress=False).status == "correct"
    assert judge_forward(FAULTS["stress_input"], problem="STRESS = False").stress_draws == 0


def test_given_tolerances_replace_the_derived_ones(judge_forward):
    record = judge_forward("return self.conv(x) + 0.05", atol=0.1, rtol=0.01)
    assert (record.status, record.atol, record.rtol) == ("correct", 0.1, 0.01)


def test_a_wrong_gradient_is_named(judge_forward):
    body = "y = self.conv(x); extra = self.conv.bias.view(-1, 1, 1); return y + (extra - extra.detach())"
    record = judge_forward(body, backward=True)
    assert (record.pass_, record.reason) == ("backward", "mismatch")
    assert "the gradient of conv.bias" in record.message


def test_seeds_are_fresh_and_can_be_replayed(judge_forward):
    first, second = (judge_forward("return -self.conv(x)") for _ in range(2))
    assert first.seed != second.seed and first.message != second.message
    assert judge_forward("return -self.conv(x)", seed=first.seed).message == first.message


def test_require_custom_rejects_a_wrapper_around_pytorch(judge):
    record = judge(require_custom=True)
    assert (record.reason, record.custom_share) == ("not_custom", 0)
