"""A call that needs gradients is fused in both passes, and works with what a training loop does around it."""

import copy
import re

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import solutions
from solutions.graph import building
from solutions.runtime.kernel import Kernel
from tests.solutions.gradients import check_step, step
from tests.solutions.small_models import RUNS, assert_alike, image, layers_in_report
from tests.solutions.test_chains import Block
from tests.solutions.test_gradient_chains import recomputing  # noqa: F401

SLOPE_AND_SUMS = "(input's gradient) on 2x8x6x8 float32: convolution, mul, mul, sum, sum became"


@pytest.fixture(autouse=True)
def training(fusing):
    with torch.enable_grad():
        yield


def unit(conv=lambda layer: layer):
    """All tests here have these layers, and so share their builds. They have no kink for a rounding to cross."""
    return nn.Sequential(conv(nn.Conv2d(8, 8, 3, padding=1, bias=False)), nn.BatchNorm2d(8), nn.SiLU())


def pair(function=lambda first, second, x: second(first(x)), conv=lambda layer: layer):
    return Block(function, unit(conv), unit(conv))


def both(model, device):
    return solutions.fuse(copy.deepcopy(model.to(device))), model


def assert_steps_alike(fused, plain, x):
    found, expected = step(fused, x), step(plain, x)
    for name, want in expected.items():
        assert (found[name] - want).double().norm() <= 0.005 * want.double().norm(), name


def test_the_report_shows_each_layers_three_passes(device):
    report = check_step(model := pair(), image("cpu"), device)
    roles = [line.partition(" on ")[0] for line in report.splitlines() if "became" in line]
    passes = "", " (input's gradient)", " (weights' gradient)"
    assert sorted(roles) == sorted(f"layers.{layer}.0{each}" for layer in (0, 1) for each in passes)
    assert "convolution, var_mean became" in report and SLOPE_AND_SUMS in report
    assert solutions.report(model).startswith("2 of 2 convolutions and 4 of their 4 backward passes run our kernels.")


@pytest.mark.parametrize(
    "layer",
    [nn.Conv1d(16, 24, 3), nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(16, 16, 3, groups=16), nn.Conv3d(16, 16, 1)],
    ids=["dense", "transposed", "depthwise", "pointwise"],
)
def test_the_kernel_for_the_weights_makes_the_gradient_of_the_bias(device, layer):
    x = torch.randn(2, 16, *{3: [64], 4: [8, 16], 5: [2, 4, 8]}[layer.weight.dim()])
    report = check_step(nn.Sequential(copy.deepcopy(layer), nn.Tanh()), x, device, torch.bfloat16, "last")
    assert "convolution_backward, sum became" in report and "totals.cu" not in report


def saved_images(model, x):
    """Counts the tensors of the input's size and type that a call keeps for its backward pass."""
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add((t.data_ptr(), t.nbytes)) or t, lambda t: t):
        y = model(x)
    return len({place for place, nbytes in saved if nbytes == x.nbytes} - {y.data_ptr(), x.data_ptr()})


@pytest.mark.usefixtures("recomputing")
def test_an_activation_that_both_kernels_can_make_is_not_saved(device):
    if device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper's kernel for the weights has a prologue")
    report = check_step(model := pair(), image("cpu"), device)
    assert "silu, convolution, var_mean became" in report and "silu, convolution_backward became" in report
    assert saved_images(model, image(device).requires_grad_()) == 2  # The outputs of the two convolutions.


def test_a_frozen_layer_has_no_pass_for_its_weights_and_the_first_none_for_its_input(device):
    fused, plain = both(pair(), device)
    for model in (fused, plain):
        model.layers[1][0].requires_grad_(False)
        model(image(device) * 0 + torch.arange(8, device=device)).square().sum().backward()
    assert fused.layers[1][0].weight.grad is None
    roles = {line.partition(" on ")[0] for line in layers_in_report(fused).splitlines() if "gradient" in line}
    assert roles == {"layers.1.0 (input's gradient)", "layers.0.0 (weights' gradient)"}
    assert_steps_alike(fused, plain, image(device))


def test_gradients_accumulate_and_a_kept_graph_serves_twice(device):
    (fused, _), x = both(pair(), device), image(device)
    fused(x).square().sum().backward()
    once = [each.grad.clone() for each in fused.parameters()]
    loss = fused(x).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close([each.grad for each in fused.parameters()], [each * 3 for each in once])


def test_switches_between_train_and_eval_and_a_smaller_last_batch(device):
    fused, plain = both(pair(), device)
    for trains, samples in ((True, 4), (False, 4), (True, 3), (True, 4), (True, 2)):
        assert_steps_alike(fused.train(trains), plain.train(trains), torch.randn(samples, 8, 6, 8, device=device))
    report = layers_in_report(fused)
    assert "(weights' gradient) on 3*x8x6x8" in report and "left to" not in report and " 2*x" not in report


def test_a_strided_layer_takes_any_length(device):
    fused, plain = both(nn.Sequential(nn.Conv1d(8, 8, 3, 2), nn.Tanh()), device)
    for length in (20, 23, 24):
        assert_steps_alike(fused, plain, torch.randn(2, 8, length, device=device))
    assert "(input's gradient) on 2x8x11* float32: left to PyTorch (no one transposed" in layers_in_report(fused)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_save_no_more_than_their_inputs(device, reentrant):
    def function(first, second, x):
        return checkpoint(lambda x: second[0](first[0](x).tanh()), x, use_reentrant=reentrant)

    model = pair(function)
    for each in model.layers:
        each[1].requires_grad_(False)
    fused, plain = both(model, device)
    x = image(device).requires_grad_()
    for each in (fused, plain):
        each(x).square().sum().backward()
    assert_alike(*([each.grad for each in model.parameters()] for model in (fused, plain)))
    assert "(checkpoint) on" in layers_in_report(fused) and saved_images(fused, x) == 0


@pytest.mark.parametrize("norm", [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_weights_that_are_made_of_other_parameters(device, norm):
    assert f"layers.1.0 {SLOPE_AND_SUMS}" in check_step(pair(conv=norm), image("cpu"), device)


def test_dropout_and_stochastic_depth_give_the_gradients_of_what_they_drew(device):
    def function(first, second, x):
        kept = F.dropout(torch.ones_like(x), 0.3)
        deep = x.new_empty(len(x), 1, 1, 1).bernoulli_(0.8)
        return x + second(first(x) * kept) * deep, kept, deep

    (fused, plain), x = both(pair(function), device), image(device)
    y, kept, deep = fused(x)
    expected = x + plain.layers[1](plain.layers[0](x) * kept) * deep
    gradients = (
        torch.autograd.grad(z.square().mean(), list(m.parameters())) for z, m in ((y, fused), (expected, plain))
    )
    assert_alike((y, next(gradients)), (expected, next(gradients)))
    assert "(input's gradient)" in layers_in_report(fused) and not torch.equal(fused(x)[1], kept)


def test_a_checkpoint_that_draws_is_left_to_pytorch(device):
    def function(first, second, x):
        return checkpoint(lambda x: F.dropout(first[0](x)).sin(), x, use_reentrant=False)

    fused, _ = both(pair(function), device)
    fused(image(device)).sum().backward()
    assert "left to PyTorch (it needs the gradient of a graph with" in layers_in_report(fused)


@pytest.mark.parametrize(("scale", "overflows"), [(1.0, False), (2.0**24, True)])
def test_a_gradient_scaler_sees_an_overflow(device, scale, overflows):
    fused, _ = both(pair(), device)
    optimizer, scaler = torch.optim.SGD(fused.parameters(), 0.1), torch.amp.GradScaler(device, scale)
    before = copy.deepcopy(list(fused.parameters()))
    with torch.autocast(device, torch.float16):
        loss = fused(image(device)).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert all(map(torch.equal, before, fused.parameters())) == overflows == (scaler.get_scale() < scale)
    assert "(weights' gradient) on 2x8x6x8 float16" in layers_in_report(fused)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_maximum_passes_its_gradient_to_the_place_that_holds_it(device, dtype):
    model = pair(lambda first, second, x: F.gelu(first[0](x) * 1.7).amax((2, 3))).requires_grad_(False)
    model.layers[0][0].requires_grad_()
    assert "amax became" in check_step(model, image("cpu"), device, dtype)


def test_the_backward_pass_goes_by_the_setting_of_tf32_that_holds_then(device, monkeypatch):
    (fused, plain), x = both(pair(), device), image(device)
    losses = [model(x).square().mean() for model in (fused, plain)]
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_alike(*(torch.autograd.grad(z, list(m.parameters())) for z, m in zip(losses, (fused, plain), strict=True)))


def digits_after_training(model, device):
    """Returns the loss and the accuracy on scikit-learn's handwritten digits that training has not seen."""
    data, order = load_digits(), torch.randperm(1797, generator=torch.Generator().manual_seed(0))
    images = torch.tensor(data.images, dtype=torch.float32)[order, None].to(device) / 16
    labels, optimizer = torch.tensor(data.target)[order].to(device), torch.optim.Adam(model.parameters(), 3e-3)
    for first in range(0, 1440, 32):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            F.cross_entropy(model(images[first : first + 32]), labels[first : first + 32]).backward()
        optimizer.step()
    with torch.no_grad():
        found = solutions.restore(copy.deepcopy(model)).eval()(images[1440:])
    return F.cross_entropy(found, labels[1440:]).item(), (found.argmax(1) == labels[1440:]).float().mean().item()


def test_a_residual_network_learns_digits_as_under_eager_pytorch(device):
    def normed(sources):
        return nn.Conv2d(sources, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)

    block = Block(lambda inner, x: (x + inner(x)).relu(), nn.Sequential(*normed(8), nn.ReLU(), *normed(8)))
    fused, plain = both(nn.Sequential(*normed(1), nn.ReLU(), block, nn.Flatten(), nn.Linear(512, 10)), device)
    (loss, accuracy), expected = digits_after_training(fused, device), digits_after_training(plain, device)
    assert loss < 1.1 * expected[0] and accuracy > max(expected[1] - 0.015, 0.9)
    assert solutions.report(fused).startswith("3 of 3 convolutions and 5 of their 5 backward passes")


@pytest.mark.parametrize("read", [lambda shift: shift, lambda shift: shift[None].clone()])
@pytest.mark.usefixtures("recomputing")
def test_nothing_is_recomputed_from_a_buffer_that_the_forward_pass_has_changed(device, read):
    def function(first, second, x):
        y = second[0](F.silu(first[0](x) + read(first[1].running_mean)[..., None, None]))
        first[1].running_mean.add_(1)
        return y

    model = pair(function).requires_grad_(False)
    model.layers[1][0].requires_grad_()
    check_step(model, image("cpu"), device)


def test_both_passes_play_tapes(device, launches, monkeypatch):
    monkeypatch.setattr(building, "LEAST_REPLAYED", 1)
    (fused, plain), x = both(pair(), device), image(device)
    for _ in range(RUNS):
        assert_steps_alike(fused, plain, x)
    launches.clear()
    monkeypatch.delattr(Kernel, "launch")
    assert_steps_alike(fused, plain, -x)
    assert sum("weights" in name for name in launches) == 2


def test_no_chain_stores_a_mask(device):
    model = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())
    report = check_step(model, image("cpu"), device)
    assert ", le" not in report and "convolution, where became" in report
    assert report.count("convolution_backward, sum became") == 2


def test_an_accelerated_model_can_be_fused_for_training(device, launches):
    model = nn.Sequential(nn.Conv2d(8, 8, 1, 2), nn.Tanh(), *unit())
    fused, plain = both(model, device)
    assert_steps_alike(solutions.accelerate(fused), plain, image(device))
    report = solutions.report(fused)
    assert "convolution_backward, sum became" in report and re.search(r"^0 on .*, tanh became", report, re.MULTILINE)


@pytest.mark.usefixtures("recomputing")
def test_a_flat_image_gives_a_norm_no_gradient_of_its_scale(device):
    layers = nn.Conv2d(8, 8, 1), nn.InstanceNorm2d(8, affine=True), nn.SiLU(), nn.Conv2d(8, 8, 3, padding=1)
    fused, _ = both(nn.Sequential(*layers).bfloat16(), device)
    found = step(fused, torch.randn(2, 8, 1, 1).repeat(1, 1, 6, 8).to(device, torch.bfloat16))
    assert not found["1.weight"].any() and not found["3.weight"].any() and found["1.bias"].all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.usefixtures("recomputing")
def test_what_is_not_finite_reaches_the_gradients_that_it_does_in_pytorch(device, value):
    fused, plain = both(nn.Sequential(nn.LeakyReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()), device)
    (x := image(device))[1, 3, 0, 7] = value
    found, expected = step(fused, x), step(plain.cpu(), x.cpu())
    assert all(torch.equal(found[name].isfinite().cpu(), want.isfinite()) for name, want in expected.items())
    assert "leaky_relu, convolution" in layers_in_report(fused)


def test_a_sum_of_truth_values_that_is_recomputed_stays_a_truth_value(device):
    def function(first, second, x):
        return second[0](checkpoint(lambda x: x * ((x > 0) + (x > 1)), x, use_reentrant=False))

    model = pair(function).requires_grad_(False)
    assert "(input's gradient)" in check_step(model, image("cpu"), device)
