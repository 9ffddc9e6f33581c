import random

import pytest
import torch

import solutions
from problems.depthwise_conv2d.reference import Model as Reference2d
from problems.depthwise_conv3d.reference import Model as Reference3d
from tests.solutions.oracle import DTYPES, LAYOUTS, arrange, assert_close, check, seeds


def run(shape, *arguments, multiplier=1, device="cpu", dtype=torch.float32, layout="first", x=None, **keywords):
    kinds = (solutions.DepthwiseConv2d, Reference2d) if len(shape) == 4 else (solutions.DepthwiseConv3d, Reference3d)
    ours, reference = (kind(shape[1], shape[1] * multiplier, *arguments, groups=shape[1], **keywords) for kind in kinds)
    x = torch.randn(shape) if x is None else x
    return check(ours.to(device, dtype), reference, x.to(device, dtype), layout)


@seeds(8, 64)
def test_any_arguments_on_any_tiling(device, seed, force):
    draw = random.Random(seed)
    axes = draw.choice((2, 3))
    kernel, stride, dilation = (
        [draw.choice(values) for _ in range(axes)] for values in ((1, 2, 3, 3, 5, 7), (1, 1, 1, 2, 3), (1, 1, 1, 2, 3))
    )
    padding = draw.choice(
        ["same", "valid", draw.randrange(4), [(draw.randrange(5), draw.randrange(3)) for _ in kernel]]
    )
    extents = [(k - 1) * d + draw.randint(1, 11) for k, d in zip(kernel, dilation, strict=True)]
    extents[-1] += -extents[-1] % draw.choice((1, 2, 4, 8))
    chosen = force("stencil", seed=seed)
    run(
        (draw.randint(1, 3), draw.choice((1, 3, 4, 8, 22)), *extents),
        *(kernel, stride, padding, dilation),
        multiplier=draw.choice((1, 1, 1, 2, 3, 8)),
        device=device,
        dtype=DTYPES[seed % 4],
        layout=LAYOUTS[seed % 7],
        bias=draw.random() < 0.6,
    )
    assert chosen.families("gather", "weight") == ["stencil"] * 2


@seeds(6, 36)
def test_any_arguments_on_any_boxes(device, seed, force):
    draw = random.Random(seed)
    axes = draw.choice((2, 2, 3))
    kernel = [*(draw.choice((1, 2, 3, 5)) for _ in range(axes - 1)), draw.choice((2, 3, 7, 11))]
    dilation = [draw.choice((1, 1, 2, 3)) for _ in kernel]
    spans = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
    padding = [(draw.randint(0, span), draw.randint(0, span)) for span in spans]
    extents = [span + draw.randint(2, 5 if axes == 3 else 30) for span in spans]
    extents[-1] += draw.choice((0, 0, 130)) * (axes == 2)
    extents[-1] += -extents[-1] % draw.choice((1, 2, 4, 8))
    chosen, layout = force("box", seed=seed), draw.choice(("first", "first", "sliced", "unaligned"))
    run(
        (draw.randint(1, 9 - 2 * axes), 2, *extents),
        *(kernel, 1, padding if seed % 2 else "same", dilation),
        device=device,
        dtype=DTYPES[seed % 3],
        layout=layout,
        bias=draw.random() < 0.6,
    )
    boxed = [each.offer.layer.role for each in chosen if each.family.name == "box"]
    assert boxed == ["gather", "scatter" if layout == "sliced" else "weight"]


def test_warps_share_out_the_rows_of_a_large_filter(device, force):
    chosen = force("box", where=lambda offer: offer.run == 4)
    run((2, 2, 20, 24), 31, 1, 15, device=device, dtype=torch.bfloat16)
    assert chosen.families() == ["box"] * 2 and chosen[1].offer.shares > 1


def test_float32_boxes_keep_non_finite_values_where_they_belong(device, force):
    chosen = force("box")
    x = torch.randn(2, 2, 6, 7)
    x[0, 0, 0, 0], x[1, 1, 5, 6] = torch.nan, torch.inf
    dweight = run(x.shape, 3, 1, 1, device=device, x=x)[2]
    assert dweight[0].isnan().sum() == dweight[1].isinf().sum() == 4 and chosen.families() == ["box"] * 2


@pytest.mark.parametrize("layout", ["first", "last"])
def test_filters_too_large_for_registers(device, layout, force):
    chosen = force("stencil", where=lambda offer: offer.tiling.skips and offer.tiling.w.tile == 4)
    run((1, 10, 9, 6, 8), (7, 5, 5), 1, (3, 2, 2), device=device, layout=layout)
    assert chosen.families() == ["stencil"] * 3 and all(each.offer.tiling.skips for each in chosen)


@pytest.mark.parametrize("layout", ["first", "sliced_last"])
def test_general_kernels(device, layout, force):
    chosen = force("depthwise_general")
    run(
        (2, 3, 7, 8, 9),
        (2, 3, 4),
        (1, 2, 3),
        ((0, 1), 2, (3, 0)),
        (3, 1, 2),
        multiplier=2,
        device=device,
        layout=layout,
    )
    assert chosen.families() == ["depthwise_general"] * 3


@pytest.mark.parametrize("layout", ["first", "last"])
def test_layout_is_kept_and_non_finite_values_go_where_they_belong(device, layout):
    x = torch.randn(2, 4, 5, 6, 7)
    x[0, 0, 0, 0, 0], x[1, 2, 4, 5, 6], x[1, 3, 2, 0, 3] = torch.nan, torch.inf, -torch.inf
    y, dx, dweight, _ = run(x.shape, 3, 1, 1, device=device, layout=layout, x=x)
    assert dweight[0].isnan().sum() == dweight[2].isinf().sum() == 8
    memory_format = torch.channels_last_3d if layout == "last" else torch.contiguous_format
    assert y.is_contiguous(memory_format=memory_format) and dx.is_contiguous(memory_format=memory_format)


def test_same_puts_the_odd_element_at_the_end():
    x, weight = torch.arange(1.0, 7.0).view(1, 1, 6), torch.ones(1, 1, 1, 3)
    assert solutions.depthwise_conv2d(x, weight, stride=2, padding="same").tolist() == [[[6, 12, 11]]]


def test_gradcheck(device):
    shapes = (1, 2, 3, 4, 4), (4, 1, 2, 2, 3), (4,)
    tensors = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(lambda *t: solutions.depthwise_conv3d(*t, (1, 2, 1), 1), tensors)


@pytest.mark.parametrize("wanted", range(3))
def test_only_the_gradient_asked_for_is_computed(device, wanted, chosen):
    tensors = [torch.randn(shape, device=device) for shape in ((2, 4, 6, 8), (4, 1, 3, 3), (4,))]
    wide = [tensor.cpu().double().requires_grad_() for tensor in tensors]
    torch.nn.functional.conv2d(*wide, groups=4).sum().backward()
    tensors[wanted].requires_grad_()
    y = solutions.depthwise_conv2d(*tensors)
    y.sum().backward()
    assert_close(tensors[wanted].grad, wide[wanted].grad)
    made = [
        (plan.constants.get("kWeights"), plan.constants.get("kBias"))
        for plan in (each.offer.plan() for each in chosen[1:])
    ]
    assert made == [[(None, None), (True, False), (False, True)][wanted]]


@pytest.mark.parametrize(("weight_format", "bias_shape"), [("hwcm", (1, 6)), ("mchw", (6, 1)), ("mhwc", (6,))])
def test_weight_formats(weight_format, bias_shape):
    x, weight, bias = torch.randn(2, 3, 6, 7), torch.randn(3, 2, 4, 5), torch.randn(6)
    wide = [tensor.double().requires_grad_() for tensor in (weight, bias)]
    expected = torch.nn.functional.conv2d(x.double(), wide[0].view(6, 1, 4, 5), wide[1], groups=3)
    given = [torch.einsum(f"cmhw->{weight_format}", weight).contiguous(), bias.view(bias_shape)]
    y = solutions.depthwise_conv2d(x, *(tensor.requires_grad_() for tensor in given), weight_format=weight_format)
    (y**2).sum().backward()
    (expected**2).sum().backward()
    assert_close(y.detach(), expected.detach())
    assert_close(given[0].grad, torch.einsum(f"cmhw->{weight_format}", wide[0].grad))
    assert_close(given[1].grad, wide[1].grad.view(bias_shape))


def test_an_empty_batch_gives_zero_gradients(device):
    layer = solutions.DepthwiseConv3d(2, 4, 3, groups=2, device=device)
    x = torch.randn(0, 2, 4, 5, 6, device=device, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((0, 4, 2, 3, 4), x.shape)
    assert not layer.weight.grad.any() and not layer.bias.grad.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stride": 0}, "stride .* is 0"),
        ({"stride": (1, 1, 1)}, r"stride .* is \(1, 1, 1\)"),
        ({"dilation": 1.5}, "dilation .* is 1.5"),
        ({"dilation": 9}, r"dilation \(9, 9\) does not fit"),
        ({"padding": "full"}, "padding .* is 'full'"),
        ({"padding": (1, (2, -1))}, r"padding .* is \(1, \(2, -1\)\)"),
        ({"weight": torch.ones(5, 1, 3, 3)}, r"weight .* 4 channels.*\(5, 1, 3, 3\)"),
        ({"weight": torch.ones(4, 1, 3, 3).double()}, "weight is torch.float64"),
        ({"weight_format": "hwio"}, "weight_format .* is 'hwio'"),
        ({"weight_format": "hwcm"}, r"weight of shape \(4, 1, 3, 3\) .* 'hwcm'"),
        ({"bias": torch.ones(2, 2)}, r"bias .* \(2, 2\)"),
        ({"input": torch.ones(8, 8)}, r"input .* \(8, 8\)"),
        ({"input": torch.ones(1, 4, 0, 8)}, r"input of shape \(1, 4, 0, 8\)"),
        ({"input": torch.ones(1, 4, 8, 8, dtype=torch.int32)}, "input .* is torch.int32"),
    ],
)
def test_errors_name_the_argument_and_its_value(change, message):
    with pytest.raises(ValueError, match=message):
        solutions.depthwise_conv2d(**{"input": torch.ones(1, 4, 8, 8), "weight": torch.ones(4, 1, 3, 3)} | change)


def test_a_layer_that_is_not_depthwise_is_refused():
    with pytest.raises(ValueError, match=r"groups must equal in_channels \(4\), but is 2"):
        solutions.DepthwiseConv2d(4, 4, 3, groups=2)


@pytest.mark.gpu
def test_the_current_stream_is_used():
    x, weight = torch.zeros(2, 4, 6, 8, device="cuda"), torch.ones(4, 1, 3, 3, device="cuda")
    solutions.depthwise_conv2d(x, weight).cpu()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert (solutions.depthwise_conv2d(x.add_(1), weight) == 9).all()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("extents", [(1024, 1024), (64, 128, 128)])
def test_past_two_to_the_31_elements(extents, layout):
    kind = solutions.DepthwiseConv2d if len(extents) == 2 else solutions.DepthwiseConv3d
    layer = kind(32, 32, 3, padding=1, groups=32, device="cuda", dtype=torch.bfloat16)
    x = arrange(torch.randn(66, 32, *extents, device="cuda", dtype=torch.bfloat16), layout).requires_grad_()
    y = layer(x)
    dy = torch.zeros_like(y)
    dy[-1].normal_()
    gradients = torch.autograd.grad(y, [x, *layer.parameters()], dy)
    wide = [tensor.detach().double().requires_grad_() for tensor in (x[-1:], *layer.parameters())]
    expected = (torch.conv2d if len(extents) == 2 else torch.conv3d)(*wide, 1, 1, 1, 32)
    wanted = [expected, *torch.autograd.grad(expected, wide, dy[-1:].double())]
    for actual, want in zip([y[-1:], gradients[0][-1:], *gradients[1:]], wanted, strict=True):
        assert_close(actual.detach(), want.detach().cpu())
