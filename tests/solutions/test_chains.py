"""Random chains around random convolutions give what PyTorch gives in float64."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from solutions.epilogue import totals
from solutions.graph.candidates import regions
from solutions.graph.choice import alternatives, ranking
from solutions.graph.nodes.lowering import LOWERINGS
from solutions.runtime import planner
from tests.solutions.oracle import DTYPES, arrange, seeds
from tests.solutions.small_models import layers_in_report


class Block(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def listed(result):
    return list(result) if isinstance(result, tuple) else [result]


def check(model, *inputs, device, dtype=torch.float32, layout="first", error=None):
    """Compares the outputs, their types and the buffers, calls the model twice, and returns its report."""
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5)
    eager, inputs = (
        copy.deepcopy(model.to(device, dtype)).to("meta"),
        [arrange(x.to(device, dtype), layout) for x in inputs],
    )
    wide = copy.deepcopy(model).to("cpu", torch.float64)
    found = listed(solutions.fuse(model)(*inputs))
    expected = listed(wide(*(x.cpu().double() for x in inputs)))
    error = error or (3e-2 if dtype == torch.bfloat16 else 4e-3)
    for actual, want in zip([*found, *model.buffers()], [*expected, *wide.buffers()], strict=True):
        scale = want.double().nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(actual.cpu().double(), want.double(), rtol=0, atol=error * scale, equal_nan=True)
    assert [each.dtype for each in found] == [each.dtype for each in listed(eager(*(x.to("meta") for x in inputs)))]
    torch.testing.assert_close(listed(model(*inputs)), found, rtol=0, atol=0, equal_nan=True)
    return layers_in_report(model)


class Operand(nn.Module):
    """Joins its input with a tensor that varies along some of the input's axes."""

    def __init__(self, draw, shape):
        super().__init__()
        size = draw.choice([[1], [shape[1], *[1] * len(shape[2:])], shape, [draw.choice((1, n)) for n in shape]])
        last = draw.random() < 0.5 and len(size) > 2
        self.tensor = nn.Parameter(arrange(torch.randn(size), "last" if last else "first"))
        self.join = draw.choice((torch.add, torch.mul, torch.maximum, torch.rsub))

    def forward(self, x):
        return self.join(x, self.tensor)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


SMOOTH = F.relu, F.gelu, F.silu, F.mish, torch.tanh, F.hardswish, F.elu, lambda x: x * torch.sigmoid(x + 1) - x / 3
ACROSS = (
    lambda x: x.softmax(1),
    lambda x: x.log_softmax(1) + x,
    lambda x: F.layer_norm(x.movedim(1, -1), x.shape[1:2], eps=0.1).movedim(-1, 1),
    lambda x: x - x.min(1, keepdim=True)[0],
)
ENDS = (
    lambda x: x.logsumexp(1),
    lambda x: x.flatten(2).mean(2),
    lambda x: (x, x.flatten(1).amax(1)),
    lambda x: (x.tanh(), x.sum(1, keepdim=True), x * 2),
    lambda x: x.flatten(2).var(2),
    lambda x: x.amin(2),
    lambda x: x,
)


def random_step(draw, shape, kinds):
    kind, axes, channels = draw.choice(kinds), len(shape) - 2, shape[1]
    if kind == "operand":
        return Operand(draw, shape)
    if kind == "norm" and shape[2:].numel() > 8:
        norms = [
            getattr(nn, f"{name}Norm{axes}d")(channels, 0.1, affine=True) for name in ("Batch", "Batch", "Instance")
        ]
        return draw.choice([norms[0].eval(), *norms[1:], nn.GroupNorm(2 - channels % 2, channels, 0.1)])
    if kind == "pool" and min(shape[2:]) >= 3:
        size, stride, padding = draw.choice(((2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 2, 0), (3, 3, 0), (2, 1, 0)))
        kind = getattr(nn, f"{draw.choice(('Max', 'Avg'))}Pool{axes}d")
        return kind(size, stride, padding, ceil_mode=shape[-1] % 3 == 0)
    return Function(draw.choice(ACROSS if kind == "across" else SMOOTH))


def random_model(draw, family, kinds):
    axes, transposed = draw.randint(1, 3), family in ("phased", "cells") or draw.random() < 0.3
    channels, filters = draw.choice((3, 8, 20)), draw.choice((5, 16, 24, 40))
    stride = 2 if family in ("phased", "cells") else 1 if transposed and family == "staged" else draw.choice((1, 1, 2))
    groups, filters = (channels, channels) if family in ("stencil", "cells") else (1, filters)
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")
    model = nn.Sequential(kind(channels, filters, draw.randint(2, 3), stride, draw.randint(0, 1), groups=groups))
    x = torch.randn(draw.randint(1, 3), channels, *(draw.randint(5, (200, 16, 7)[axes - 1]) for _ in range(axes)))
    for _ in range(draw.randint(1, 4)):
        model.append(random_step(draw, copy.deepcopy(model)(x).shape, kinds))
    if draw.random() < 0.3:
        model.insert(0, Function(lambda x: F.leaky_relu(x, 0.2)))
    return model.append(Function(draw.choice(ENDS))), x


FAMILIES = "flat", "staged", "phased", "stencil", "flat", "staged", "flat", "gather"


@seeds(8, 48)
def test_any_chain_around_any_convolution(device, seed, fusing, monkeypatch):
    draw, family = random.Random(seed), FAMILIES[seed % len(FAMILIES)]
    model, x = random_model(draw, family, ("smooth", "operand", "operand", "across", "norm", "pool"))
    fusing(family, seed=seed)
    monkeypatch.setattr(ranking, "VALUES_PER_CLOCK", draw.choice((1e-9, 100)))
    layout, filters = draw.choice(("first", "last")), len(next(each.bias for each in model if hasattr(each, "bias")))
    if family == "flat" and filters % 8 == 0:  # It leaves whole vectors of channels last to other families.
        layout = "first"
    report = check(model, x, device=device, dtype=DTYPES[seed % 3], layout=layout)
    assert " became " in report and (f"{family}/" in report or f"/{family}" in report)


def identity(channels, axes=1):
    """A depthwise layer, which is exact in float32."""
    layer = getattr(nn, f"Conv{axes}d")(channels, channels, 1, groups=channels, bias=False)
    layer.weight.data.fill_(1)
    return layer


FUNCTIONS = [
    *(torch.neg, torch.abs, torch.floor, torch.ceil, torch.round, torch.trunc, torch.reciprocal, torch.rsqrt),
    *(torch.sqrt, torch.exp, torch.expm1, torch.sigmoid, torch.tanh, torch.log, torch.log1p, torch.erf, torch.sin),
    *(torch.cos, torch.sign, F.relu, F.relu6, F.leaky_relu, F.hardsigmoid, F.hardswish, F.silu, F.mish, F.gelu),
    *(F.elu, F.selu, F.celu, F.softplus, F.logsigmoid, F.softsign, F.hardshrink, torch.square),
    *(torch.exp2, torch.log2, torch.log10, torch.tan, torch.atanh, torch.frac, torch.sgn),
    *(torch.asin, torch.acos, torch.atan, torch.sinh, torch.cosh, torch.asinh, torch.acosh, torch.erfc, torch.sinc),
    *(torch.lgamma, torch.deg2rad, torch.rad2deg, F.rrelu),
    lambda x: torch.atan2(x, 2 - x) + torch.hypot(x, x.relu()),
    lambda x: x.copysign(1 - x) + x.signbit() + x.isposinf() * x.clamp(max=1) + x.isneginf(),
    lambda x: x.fmod(0.75) + x % -0.75,
    lambda x: 7 % x,
    lambda x: x // -0.375,
    lambda x: torch.div(x.sign(), x.floor(), rounding_mode="floor"),
    lambda x: torch.div(x, 0.375, rounding_mode="trunc"),
    lambda x: x.round(decimals=1) + x.round(decimals=-1),
    lambda x: torch.logaddexp(x, x.abs()) + torch.logaddexp2(x.relu(), x * 2),
    lambda x: torch.xlogy(x.floor(), x) + torch.special.xlog1py(2, x),
    lambda x: torch.heaviside(x, x + 3) + torch.ldexp(x, x.sign()),
    lambda x: torch.fmax(x, x.sqrt()) + torch.fmin(x.sqrt(), x),
    lambda x: x * ((x > 1) ^ (x > 3).logical_xor(x.floor())),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: torch.ops.aten.gelu_backward(x, x),
    lambda x: torch.ops.aten.gelu_backward(x, x, approximate="tanh"),
    lambda x: F.softplus(x, 3, 5),
    lambda x: F.threshold(x, 0.5, -2),
    lambda x: F.prelu(x, x.new_tensor([0.25, -1])),
    lambda x: torch.where((x > 1) & ~(x >= 3) | x.isnan(), 2 - x, x / 0),
    lambda x: x.masked_fill((x <= 0.25).logical_and(x != 0).logical_or((x == 5).logical_not() < x), 7),
    lambda x: torch.add(x, x.clamp_min(1), alpha=2) / torch.maximum(x.clamp_max(2), x.clamp(min=3)),
    lambda x: x * x.abs() ** 1.5 + 2**x + x**3,
    lambda x: torch.min(x, torch.tensor(0.5)) + (x < 2),
]


def test_each_function_is_accurate_and_keeps_infinities_and_nan(device, fusing, monkeypatch):
    lowered = set()
    for kind, lower in dict(LOWERINGS).items():
        monkeypatch.setitem(
            LOWERINGS, kind, lambda *a, kind=kind, lower=lower, **k: lowered.add(kind) or lower(*a, **k)
        )
    monkeypatch.setattr(regions, "MOST_INSTRUCTIONS", 4000)
    fusing("depthwise_general")
    sizes = torch.cat([torch.logspace(-12, 1.9, 300), torch.tensor([0, 0.5, 1, 3, 5, torch.inf, torch.nan])])
    x = torch.stack([sizes, 0 - sizes])[None]
    model = solutions.fuse(Block(lambda layer, x: (y := layer(x), *(f(y) for f in FUNCTIONS)), identity(2)).to(device))
    for index, (actual, function) in enumerate(zip(model(x.to(device))[1:], FUNCTIONS, strict=True)):
        # Where PyTorch's own formula cancels or overflows in float32, either answer will do.
        exact, usual = function(x.double()), function(x).double()
        errors = [
            (actual.cpu() - want).abs() <= 1e-5 * want.abs() + 3e-7 * x.abs().clamp(max=10) for want in (exact, usual)
        ]
        same = [(actual.cpu() == want) | (actual.cpu().isnan() & want.isnan()) for want in (exact, usual)]
        assert x[~(errors[0] & exact.isfinite() | errors[1] & usual.isfinite() | same[0] | same[1])].tolist() == [], (
            index
        )
    assert "left" not in layers_in_report(model) and lowered == set(LOWERINGS)


def test_sines_are_right_for_any_float(device, fusing):
    fusing("depthwise_general")
    sizes = torch.ldexp(1 + torch.rand(32, 168), torch.arange(-40, 128)).flatten().clamp(max=torch.finfo().max)
    x = torch.stack([sizes, -sizes])[None]
    model = solutions.fuse(Block(lambda layer, x: ((y := layer(x)).sin(), y.cos()), identity(2)).to(device))
    found = [each.cpu().double() for each in model(x.to(device))]
    torch.testing.assert_close(found, [x.double().sin(), x.double().cos()], rtol=0, atol=1e-6)
    assert "sin, cos became" in layers_in_report(model)


@pytest.mark.parametrize("family", ["flat", "stencil"])
def test_a_norm_is_right_where_the_mean_is_far_larger_than_the_spread(device, family, fusing):
    fusing(family)
    layer = nn.Conv2d(8, 8, 3, groups=8 if family == "stencil" else 1)
    model = Block(lambda layer, x: (layer(x) + 1e4).var((2, 3)), layer)
    assert "var became" in check(model, torch.randn(2, 8, 21, 30), device=device)


@pytest.mark.parametrize("family", ["flat", "staged", "gather"])
@pytest.mark.parametrize(
    "measure", [F.instance_norm, lambda y: y - y.mean(3, keepdim=True), lambda y: F.max_pool2d(y, 3, 2).var((2, 3))]
)
def test_a_bias_that_a_later_step_removes_is_rounded_into_the_sums_once(device, family, measure, fusing):
    fusing(family)
    layer, x = nn.Conv2d(64, 16, 3), 1e-5 * torch.randn(2, 64, 9, 12)
    layer.bias.data.uniform_(1.1, 1.9)
    exact = copy.deepcopy(layer).double()(x.double())
    model = solutions.fuse(Block(lambda layer, x: (y := layer(x), measure(y)), layer).to(device))
    assert (model(x.to(device))[0].cpu() - exact).abs().max() <= torch.finfo(torch.float32).eps
    assert f"{family}/" in layers_in_report(model)


def test_partial_results_are_joined_in_two_launches_where_they_are_many(device, fusing, launches, monkeypatch):
    monkeypatch.setattr(totals, "LEAST_OWN_PARTS", 1)
    fusing("flat")
    check(Block(lambda layer, x: layer(x).amax(2), nn.Conv1d(2, 16, 1)), torch.rand(1, 2, 9000), device=device)
    assert launches[:3] == ["dense/flat/gemm.cu", *["epilogue/totals.cu"] * 2]


def test_a_softmax_over_space_may_run_the_convolution_for_each_of_its_totals(device, fusing, monkeypatch):
    monkeypatch.setattr(alternatives, "rerun_seems_quicker", lambda chosen: bool(chosen.candidate.region.totals))
    fusing("staged")
    model = Block(lambda layer, x: layer(x).softmax(2), nn.Conv1d(8, 8, 3))
    largest, summed, last = check(model, torch.randn(2, 8, 40), device=device).splitlines()
    assert "amax became" in largest and "exp, sum became" in summed and last.endswith("div became dense/staged/gemm.cu")


def test_a_chain_that_ends_in_a_pool_never_stores_the_convolutions_output(device, fusing):
    fusing("flat")
    model = nn.Sequential(nn.ConvTranspose3d(3, 8, 3, 2, 1), nn.Softmax(1), nn.MaxPool3d(2), nn.MaxPool3d((1, 2, 3)))
    report = check(model, torch.randn(2, 3, 4, 6, 8), device=device)
    assert report.endswith("max_pool3d_with_indices became dense/flat/gemm.cu") and "\n" not in report


@seeds(3, 12)
def test_the_staged_kernel_pools_windows_that_lie_apart(device, seed, fusing):
    def function(layer, x, residual, gate):
        pooled = pool((layer(x) + residual).tanh(), window) * gate
        return (pooled, pooled.var((2, 3)), pooled.softmax(1))[: 1 + seed % 3]

    draw, window = random.Random(seed), ((2, 2), (1, 2), (2, 4), (2, 1))[seed % 4]
    pool, size = draw.choice((F.max_pool2d, F.avg_pool2d)), (draw.randint(4, 30), draw.randint(8, 40))
    layer = draw.choice((nn.Conv2d, nn.ConvTranspose2d))(16, draw.choice((13, 32)), 3, padding=1)
    inputs = torch.randn(3, 16, *size), (y := torch.randn(3, layer.out_channels, *size)), pool(y, window)
    fusing("staged", seed=seed)
    layout = draw.choice(("first", "last"))
    report = check(Block(function, layer), *inputs, device=device, dtype=DTYPES[seed % 3], layout=layout)
    assert "pool2d" in report.partition(" became dense/staged/gemm.cu")[0] and "left out" not in report


@seeds(2, 8)
def test_the_pointwise_kernel_reads_operands_of_every_shape(device, seed, fusing):
    draw = random.Random(seed)
    layer, x = nn.Conv2d(24, draw.choice((35, 70)), 1), torch.randn(3, 24, 7, draw.choice((9, 10)))
    shape, layout = layer(x).shape, ("first", "last")[seed % 2]
    operands = nn.Sequential(*(Operand(draw, shape) for _ in range(3)))
    model = Block(lambda layer, operands, x, y: ((z := operands(layer(x)) + y).relu(), z.tanh()), layer, operands)
    fusing("pointwise")
    report = check(model, x, torch.randn(shape), device=device, dtype=torch.bfloat16, layout=layout)
    assert report.endswith("add, relu, tanh became pointwise/product.cu")


def test_residual_blocks_views_and_truth_values(device, fusing):
    def function(first, second, x):
        y = (first(x).permute(0, 2, 3, 1) * x[0, 0, 0, :, None]).permute(0, 3, 1, 2)
        z = (y + second(x)).relu_()
        return z.transpose(1, 2).reshape(2, -1), z[:, 1:] * 2, y.half().float(), (y * 0 + x[:, :1] > 0).flatten(1)

    fusing("staged")
    report = check(
        Block(function, nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)), torch.randn(2, 8, 5, 6), device=device
    )
    assert "add, relu" in report and "slice (no chain can hold that operator)" in report


def test_a_truth_value_stays_0_or_1(device, fusing):
    fusing("depthwise_general")
    model = Block(lambda layer, x: (layer(x) > 0).masked_fill(x < -1, 5) * x, identity(2))
    assert "gt became" in check(model, torch.randn(1, 2, 40), device=device)


@seeds(6, 24)
def test_the_staged_kernel_pools_any_other_windows_across_the_block(device, seed, fusing):
    def function(layer, x, residual, gate):
        pooled = pool((layer(x) + residual).tanh() - 2) * gate
        return (pooled, pooled.flatten(2).var(2), pooled.softmax(1))[: 1 + seed % 3]

    draw, axes = random.Random(seed), (2, 3, 2, 1)[seed % 4]
    window = ((3, 2, 1), (3, 2, 0), (3, 3, 0), (2, 1, 1), (4, 4, 2), (1, 2, 0), (5, 3, 1))[seed % 7]
    pool = getattr(nn, f"{draw.choice(('Max', 'Avg'))}Pool{axes}d")(*window)
    kind, dilation = getattr(nn, f"Conv{draw.choice(('', 'Transpose'))}{axes}d"), draw.randint(1, 2)
    layer = kind(8, draw.choice((5, 13, 32)), 3, padding=dilation, dilation=dilation)
    size = [draw.randint(9, (900, 50, 13)[axes - 1]) for _ in range(axes)]
    inputs = torch.randn(2, 8, *size), (y := torch.randn(2, layer.out_channels, *size)), pool(y)
    fusing("staged", seed=seed)
    layout = draw.choice(("first", "last"))
    report = check(Block(function, layer), *inputs, device=device, dtype=DTYPES[seed % 3], layout=layout)
    assert "_pool" in report.partition(" became dense/staged/gemm.cu")[0] and "left out" not in report


@pytest.mark.parametrize(
    ("family", "pool"),
    [
        ("staged", nn.MaxPool2d(2, ceil_mode=True)),
        ("staged", nn.MaxPool2d(3, 2, ceil_mode=True)),
        ("flat", nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
        ("staged", nn.AvgPool2d((9, 7), (6, 8))),
        ("staged", nn.MaxPool2d(2, 2, dilation=2)),
        ("staged", nn.MaxPool2d((3, 2), (2, 4), 1, (2, 3), ceil_mode=True)),
        ("staged", Function(lambda x: x.amax(3))),
        ("staged", Function(lambda x: x.sum(2))),
    ],
)
def test_windows_fuse_that_are_cut_short_large_or_dilated(device, family, pool, fusing):
    fusing(family)
    model = nn.Sequential(nn.Conv2d(8, 12, 3), Function(lambda x: x.tanh() - 2), pool)
    report = check(model, torch.randn(2, 8, 23, 38), device=device)
    assert report.endswith(f"became dense/{family}/gemm.cu") and "\n" not in report


def test_the_first_of_two_pools_fuses_where_no_kernel_takes_both(device, fusing):
    fusing("staged")
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), nn.MaxPool2d(24))
    report = check(model, torch.randn(1, 3, 100, 60), device=device)
    assert "convolution, max_pool2d_with_indices became dense/staged/gemm.cu; left out: MaxPool2d" in report


@seeds(4, 16)
def test_channels_that_no_tile_holds_are_reduced_in_parts(device, seed, fusing):
    def function(layer, x):
        y = pool(layer(x).tanh() - 2)
        return y.amax(1), (y * y).mean(1, keepdim=True).sqrt(), *torch.var_mean(y, 1), y.min(1)[0]

    draw, family = random.Random(seed), ("staged", "flat", "phased", "gather")[seed % 4]
    groups, filters = draw.choice(((1, 270), (1, 520), (2, 48)))
    layer = (nn.ConvTranspose2d if family == "phased" else nn.Conv2d)(32, filters, 3, 2, groups=groups)
    pool = nn.MaxPool2d(2) if family == "staged" else nn.Identity()
    fusing(family, seed=seed)
    layout = "first" if family == "flat" else draw.choice(("first", "last"))
    report = check(
        Block(function, layer), torch.randn(2, 32, 9, 12), device=device, dtype=DTYPES[seed % 3], layout=layout
    )
    assert (
        f"amin became dense/{family}/gemm.cu" in report.replace("dense/repack.cu and ", "")
        and "var_mean, amin" in report
        and "left out: amax" not in report
    )


@pytest.mark.parametrize(("layout", "joined"), [("first", True), ("last", False)])
def test_a_norm_of_many_adjacent_channels_is_left_whole_to_the_pass_that_follows(device, fusing, layout, joined):
    fusing("staged")
    model = Block(lambda layer, x: F.normalize(layer(x)), nn.Conv2d(8, 272, 3))
    assert ("totals.cu" in check(model, torch.randn(2, 8, 6, 6), device=device, layout=layout)) == joined


def test_a_variance_across_many_channels_is_right_where_the_mean_is_far_larger(device, fusing):
    fusing("staged")
    model = Block(lambda layer, x: (layer(x) + 1e3).var(1), nn.Conv1d(8, 300, 3))
    assert "var became dense/staged/gemm.cu and epilogue/totals.cu" in check(
        model, torch.randn(2, 8, 40), device=device
    )


def test_a_logsumexp_across_many_channels_may_run_the_convolution_twice(device, fusing, monkeypatch):
    monkeypatch.setattr(
        alternatives, "rerun_seems_quicker", lambda chosen: set(chosen.candidate.left.values()) == {regions.WAITS}
    )
    fusing("staged")
    model = Block(lambda layer, x: layer(x).logsumexp(1), nn.Conv1d(8, 300, 3))
    largest, summed = check(model, torch.randn(2, 8, 40), device=device).splitlines()
    assert "amax became" in largest and "exp, sum became" in summed


@pytest.mark.parametrize(
    "pool",
    [
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AvgPool2d(2, ceil_mode=True),
        nn.AvgPool2d(3, 3, ceil_mode=True, divisor_override=5),
        Function(lambda y: F.avg_pool3d(y.unsqueeze(2), (1, 3, 3), (1, 2, 2), (0, 1, 1), True, False)),
    ],
)
def test_averages_fuse_whose_divisors_differ(device, pool, fusing):
    fusing("staged")
    report = check(nn.Sequential(nn.Conv2d(8, 12, 3), nn.Tanh(), pool), torch.randn(2, 8, 21, 24), device=device)
    assert "avg_pool" in report.partition(" became dense/staged/gemm.cu")[0] and "left out" not in report


@seeds(9, 36)
def test_a_chain_and_a_pool_run_on_a_packed_copy_of_the_input(device, seed, fusing, monkeypatch):
    draw, family, forms = random.Random(seed), ("staged", "phased", "gather")[seed % 3], planner.forms
    monkeypatch.setattr(planner, "forms", lambda *given: [*forms(*given)][-1:])
    kind, channels = nn.ConvTranspose2d if family == "phased" else nn.Conv2d, draw.choice((3, 6, 20))
    first = (nn.Identity(), nn.Softplus(), nn.GroupNorm(1, channels))[seed // 3 % 3]
    pool = nn.MaxPool2d(draw.choice((2, 3)), 2)
    model = nn.Sequential(first, kind(channels, 24, 3, 2), nn.ReLU(), pool)
    fusing(family, seed=seed)
    report = check(model, torch.randn(2, channels, 15, 19), device=device, dtype=draw.choice(DTYPES[:3]))
    assert "repack.cu" in report and (family != "staged" or "max_pool2d_with_indices became dense" in report)
