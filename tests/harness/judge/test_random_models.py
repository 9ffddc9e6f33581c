"""A random small model is never rejected as its own solution, and never accepted with one fault planted in it."""

import os
import random

import pytest

SEEDS = range(int(os.environ.get("KERNELGAUGE_RANDOM_MODELS", 12)))

# Each layer keeps the shape (2, 4, 8, 8), and is added to its input, so that no later one can cancel its fault.
# It has a module, a right form and a faulty form, in which `m` is the module.
LAYERS = [
    ("nn.Conv2d(4, 4, 3, padding=1)", "m(x)", "F.conv2d(x, m.weight.flip(3), m.bias, padding=1)"),
    (
        "nn.Conv2d(4, 4, 3, padding=1, groups=4)",
        "m(x)",
        "F.conv2d(F.pad(x, [1] * 4, 'reflect'), m.weight, m.bias, groups=4)",
    ),
    ("nn.ConvTranspose2d(4, 4, 3, padding=1)", "m(x)", "F.conv2d(x, m.weight, m.bias, padding=1)"),
    ("nn.Linear(8, 8)", "m(x)", "x @ m.weight + m.bias"),
    ("nn.BatchNorm2d(4)", "m(x)", "x"),
    ("nn.GroupNorm(2, 4)", "m(x)", "F.group_norm(x, 2, None, m.bias)"),
    ("nn.LayerNorm(8)", "m(x)", "F.layer_norm(x, [8], m.weight)"),
    ("nn.RMSNorm(8)", "m(x)", "F.rms_norm(x, [8])"),
    ("nn.PReLU(4)", "m(-x) * 3", "(-x).relu() * 3"),
    ("nn.MaxPool2d(3, 1, 1)", "m(x)", "F.max_pool2d(x, (1, 3), 1, (0, 1))"),
    ("nn.AvgPool2d(3, 1, 1)", "m(x)", "F.avg_pool2d(x, (3, 1), 1, (1, 0))"),
    ("nn.Hardtanh(-0.5, 0.5)", "m(x)", "x.clamp(max=0)"),
    ("nn.Softmax(1)", "m(x)", "x.softmax(3)"),
    ("nn.GELU()", "m(x)", "x.tanh()"),
]
ENDINGS = [
    "x",
    "x.relu()",
    "F.max_pool2d(x, 2)",
    "x.amax(1)",
    "F.threshold(x, 0.1, -1.0)",
    "x.flatten(2).topk(9).values",
    "{'signs': x > 0, 'values': x}",
    "x + x.mul(4).round() / 8",
]


def draw(seed):
    """Returns the options, the model, and the same with a fault in one layer."""
    choose = random.Random(seed)
    layers, ending = choose.sample(LAYERS, choose.randint(2, 4)), choose.choice(ENDINGS)
    init, faulty = "; ".join(f"self.m{i} = {module}" for i, (module, _, _) in enumerate(layers)), choose.choice(layers)

    def forward(fault):
        steps = (f"m = self.m{i}; x = x / 2 + {layer[2 if layer is fault else 1]}" for i, layer in enumerate(layers))
        return "\n".join([*steps, f"return {ending}"])

    options = {
        "seed": seed,
        "dtypes": choose.choice(["float32", "float32", "bfloat16", "float16"]),
        "layouts": choose.choice(["channels_first", "channels_last"]),
        "mode": choose.choice(["eval", "train"]),
        "backward": choose.random() < 0.5,
    }
    return options, (init, forward(None)), (init, forward(faulty))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_model_is_its_own_solution_and_a_planted_fault_is_not(judge_model, seed):
    options, model, faulty = draw(seed)
    record = judge_model("torch.randn(2, 4, 8, 8)", model, **options)
    assert record.status == "correct", (model, options, record.message)
    assert judge_model("torch.randn(2, 4, 8, 8)", model, faulty, **options).status != "correct", (faulty, options)
