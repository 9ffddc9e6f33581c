"""The oracle is the reference's own function, for outputs of any type and inputs of either sign."""

import pytest

SMALL = "torch.randn(8, 64) / 1000"
COMPLEX = "torch.randn(8, 16, dtype=torch.complex64)"

# The inputs, and the results of the reference, of a right solution and of a wrong one.
KINDS = {
    "default_epsilon": (
        SMALL,
        "F.rms_norm(x, [64])",
        "x * (x.square().mean(1, True) + 2**-23).rsqrt()",
        "x * x.square().mean(1, True).rsqrt()",
    ),
    "limits_of_the_type": (
        SMALL,
        "(x * x + torch.finfo(x.dtype).eps).log()",
        "(x * x + 2**-23).log()",
        "(x * x + 2**-52).log()",
    ),
    "conjugate_view": (COMPLEX, "(x * 2).conj()", "x.conj_physical() * 2", "x * 2"),
    "float8": (
        "torch.randn(8, 64)",
        "(x * 3).to(torch.float8_e4m3fn)",
        "(x + x + x).to(torch.float8_e4m3fn)",
        "(x * 2).to(torch.float8_e4m3fn)",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_right_solution_passes_against_float64_and_a_wrong_one_fails(judge_model, kind):
    inputs, reference, right, wrong = KINDS[kind]
    record = judge_model(inputs, ("", f"return {reference}"), ("", f"return {right}"))
    assert (record.status, record.oracle) == ("correct", "float64"), record.message
    assert judge_model(inputs, ("", f"return {reference}"), ("", f"return {wrong}")).reason == "mismatch"


@pytest.mark.parametrize(
    ("extreme", "start", "words"), [("amax", "min", "only negative signs"), ("amin", "max", "only positive signs")]
)
def test_an_extreme_that_starts_at_zero(judge_model, extreme, start, words):
    reference = f"return x.{extreme}(1)"
    record = judge_model("torch.randn(8, 256)", ("", reference), ("", f"{reference}.clamp({start}=0)"))
    assert record.reason == "stress_input" and words in record.message
