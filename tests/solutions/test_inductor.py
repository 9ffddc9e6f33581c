"""What is left of a graph really goes to Inductor here, on the CPU too, and still does what eager PyTorch does."""

import copy

import pytest
import torch
from torch import nn
from torch._inductor.graph import GraphLowering
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

import solutions
from solutions.graph import compiling
from solutions.graph.canonical import decompositions
from solutions.graph.capture import meetings
from solutions.graph.splice import grouping
from solutions.ops import replaying
from solutions.runtime import inductor_private
from solutions.runtime.kernel import Kernel
from tests.solutions.gradients import check_step, step
from tests.solutions.small_models import FUSED, Net, assert_alike, compare, image
from tests.solutions.test_chains import Block, identity

ROUTINE = {"layout_optimization", *grouping.AS_ORDERED}


@pytest.fixture(autouse=True)
def inductor(fusing, monkeypatch):
    """Lists the options of each graph that Inductor gets."""
    found, compile_ = [], inductor_private.compile_with_inductor
    monkeypatch.setattr(compiling, "COMPILED", ("cuda", "cpu"))
    monkeypatch.setattr(
        inductor_private,
        "compile_with_inductor",
        lambda *given, **options: (
            found.append({k: options[k] for k in options.keys() - ROUTINE}) or compile_(*given, **options)
        ),
    )
    torch.compiler.reset()
    return found


def test_results_share_memory_with_each_other_and_the_inputs_as_in_eager_pytorch(device, inductor):
    def function(net, x):
        y, rest = net.block(x), x.flip(1).exp()
        copied = y.clone()
        shared = y, y.detach(), y.flatten(1)[0], F.dropout(y, training=False), copied, copied.mT, *rest.chunk(2, 1)
        apart = y.clone(), x * 1, x + 0, x.clone(), x.sin(), x.sin(), torch.cat([x])
        return *shared, *apart, x.detach(), x[0], net.conv.bias.detach()

    assert FUSED in compare(function, device) and len(inductor) == 1


def test_a_view_of_a_result_is_a_tensor_of_its_own(device):
    model = solutions.fuse(Net(lambda net, x: ((y := net.block(x)), y.detach())).to(device))
    y, detached = model(image(device))
    assert y.unsqueeze_(0).dim() == detached.dim() + 1 and y.data_ptr() == detached.data_ptr()


def shifted(x, call):
    """The input lies at another offset in each call, and other values surround it."""
    memory = torch.arange(x.numel() + 16.0, device=x.device)
    return (memory[4 * call :][: x.numel()].view_as(x).copy_(x),)


def strided(x, *offset):
    return x.as_strided((5,), (3,), *offset)


@pytest.mark.parametrize(
    ("function", "line"),
    [
        (lambda x: (strided(x[1:]).exp(), strided(x.mT[1], 2).exp()), "the rest uncompiled"),
        (lambda x: strided(x, 1).exp(), "the rest uncompiled"),
        (lambda x: strided(x[1:].clone()).exp(), "the rest uncompiled"),
        (lambda x: torch.as_strided_copy(x[1:], (5,), (3,)).exp(), "the rest uncompiled"),
        (lambda x: x[1:].as_strided_scatter(x[0, 0, 0, :5], (5,), (3,)).exp(), "the rest uncompiled"),
        (lambda x: strided(x[1:]), "left to eager PyTorch"),
    ],
)
def test_as_strided_of_an_input_keeps_its_offset(device, function, line, inductor):
    assert line in compare(lambda net, x: (net.block(x), function(x)), device, shifted, calls=3) and not inductor


def test_so_it_does_in_a_call_that_needs_gradients(device, inductor):
    with torch.enable_grad():
        report = compare(lambda net, x: (net.block(x), strided(x[1:]).exp()), device, shifted)
    assert "left to eager PyTorch (the call needs gradients" in report and not inductor


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inputs_may_come_to_overlap_while_one_is_written(device, mode):
    def function(net, written, read):
        written.add_(1)
        return net.block(read)

    with mode():
        report = compare(function, device, lambda x, call: (x[1:] if call else x.clone()[1:], x))
    assert FUSED in report and "shares memory with another" in report


def test_an_input_that_is_written_may_be_a_view_of_a_buffer(device):
    model = solutions.fuse(Net(lambda net, x, count: (count.add_(1), net.block(x), net.count.neg())).to(device))
    assert [model(image(device), model.count[None])[2].item() for _ in range(2)] == [-1, -2]


def test_the_as_strided_of_a_global_pool_in_channels_last_is_compiled(device, inductor):
    def function(net, x):
        return F.adaptive_avg_pool2d(net.block(x).flip(1), 1).sigmoid_().flip(1)

    report = compare(function, device, lambda x, call: (x.contiguous(memory_format=torch.channels_last),))
    assert "uncompiled" not in report and inductor == [{}]


def test_operators_with_effects_are_compiled_and_keep_them(device, inductor, capfd):
    def function(net, x, square):
        torch.ops.aten._print("an effect")
        return net.block(x), torch.inverse(square)

    model = solutions.fuse(Net(function).to(device))
    x, square = image(device), torch.eye(3, device=device)
    assert_alike(model(x, square * 2), (Net.block(model, x), square / 2))
    assert capfd.readouterr().out.count("an effect") == 1
    if torch.__version__ >= "2.13":  # The tracer of torch 2.11 drops the check of an inverse.
        with pytest.raises(torch.linalg.LinAlgError):
            model(x, square * 0)
    assert FUSED in solutions.report(model) and len(inductor) == 1


@pytest.mark.parametrize("backend", [compiling.backend, "inductor"])
def test_options_reach_inductor(device, backend, inductor):
    def wrap(model):
        return torch.compile(model, backend=backend, options={"epilogue_fusion": False, "triton.cudagraphs": True})

    for function in (lambda net, x: net.block(x).flip(1), lambda net, x: net.block(x).flip(-3)):
        report = compare(function, device, wrap=wrap)
        assert FUSED in report and ("without the CUDA graphs" in report) == (device == "cpu")
    assert inductor == [{"epilogue_fusion": False}] * 2


def test_a_value_that_inductor_works_out_equals_its_own_maximum(device, inductor):
    def function(net, x, other):
        z = other.flip(1) * 1.7 + other
        return net.block(x), z, z == z.amax((2, 3), keepdim=True), (z - z.amin((2, 3), keepdim=True)).sqrt()

    _, z, peaks, roots = solutions.fuse(Net(function).to(device))(image(device), image(device).bfloat16())
    assert torch.equal(peaks, z == z.amax((2, 3), keepdim=True)) and not roots.isnan().any()
    assert torch.equal(roots == 0, z == z.amin((2, 3), keepdim=True)) and inductor == [meetings.AS_EAGER]


@pytest.mark.parametrize(
    ("function", "meets"),
    [
        (lambda z: z == F.max_pool2d(z, 3, 1, 1), True),
        (lambda z: z.float() >= 0.5 * z.flatten(2).max(2)[0][..., None, None], True),
        (lambda z: z / z.amax(3, True).amax(2, True), True),
        (lambda z: z - z.mean(), True),
        (lambda z: z * z.mean((2, 3), True).sigmoid(), False),
        (lambda z: z.softmax(1) + nn.InstanceNorm2d(8)(z), False),
    ],
)
def test_only_a_value_that_meets_its_total_has_each_step_rounded(function, meets):
    trace = make_fx(lambda x: function(x.sin()), decompositions.table(), tracing_mode="fake")
    assert meetings.meets_own_total(trace(image("cpu")).graph) == meets


def residual_network():
    def normed(sources, targets):
        return nn.Conv2d(sources, targets, 3, padding=1, bias=False), nn.BatchNorm2d(targets)

    block = Block(lambda inner, x: (x + inner(x)).relu(), nn.Sequential(*normed(8, 8), nn.ReLU(), *normed(8, 8)))
    return nn.Sequential(*normed(8, 8), nn.ReLU(), block, nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_both_passes_of_a_training_step_are_compiled(device, inductor):
    report = check_step(residual_network(), image("cpu"), device, torch.bfloat16, "last", autocast=True)
    assert report.count("gradient) on") == 6 and "uncompiled" not in report and inductor == [meetings.AS_EAGER] * 2


def test_what_is_saved_keeps_its_strides_where_those_are_open(device):
    def function(layer, x, other):
        return layer(x), F.avg_pool2d(other, 3, 2, ceil_mode=True).flip(3).exp()

    plain, found = Block(function, identity(8, 2)).to(device), []
    other = torch.randn(2, 4, 9, 12, device=device, requires_grad=True)
    torch._dynamo.mark_dynamic(other, 3)
    for model in torch.compile(plain, backend=compiling.backend), plain:
        with torch.enable_grad():
            y = model(image(device), other)[1]
        found.append((y, *torch.autograd.grad(y, other, y.detach())))
    torch.testing.assert_close(*found, check_stride=True)


def test_a_backward_pass_frees_what_was_saved_as_it_goes(device, monkeypatch):
    def launch(kernel, *tensors):
        alive.append(sum(not each.expired() for each in saved))
        return usual(kernel, *tensors)

    def keep(tensor):
        saved.extend([StorageWeakRef(tensor.untyped_storage())] * (tensor.shape == x.shape))
        return tensor

    monkeypatch.setattr(replaying, "DEVICES", ())  # A tape would launch unseen.
    model, x = solutions.fuse(residual_network().to(device)), image(device)
    saved, alive, usual = [], [], Kernel.launch
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = model(x).sum()
    monkeypatch.setattr(Kernel, "launch", launch)
    loss.backward()
    assert len(saved) > 3 and alive[-1] == 1  # The caller holds the input.


@pytest.mark.parametrize(
    ("function", "mode", "why"),
    [
        (lambda net, x: x.flip(1) * net.conv.bias, None, "has no convolution"),
        (Net.block, "reduce-overhead", "needs gradients and CUDA graphs"),
    ],
)
def test_a_step_that_we_do_not_take_goes_to_inductor_whole(device, function, mode, why, inductor):
    with torch.enable_grad():
        assert why in compare(function, device, wrap=lambda model: solutions.fuse(model, mode)) and len(inductor) == 1


def test_a_product_of_two_layouts_is_summed_as_it_was_stored(device):
    """Inductor of torch 2.11 would pad the product for the view, and then store it unpadded in channels last."""

    def function(net, x, first, last):
        product = (first * last.sin() * last.cos() * last.exp() * last.tanh()).sigmoid()
        return net.block(x), product.view(2, 24, 49).sum(2), product.view(2, 4, 6, 49).amax(3)

    def inputs(x, call):
        first = torch.linspace(-1, 1, 2352, device=device).view(2, 24, 7, 7)
        return x, first, first.flip(1).contiguous(memory_format=torch.channels_last)

    with torch._inductor.config.patch(disable_padding_cpu=False):
        assert FUSED in compare(function, device, inputs)


def test_the_running_statistics_of_many_norms_are_written_together(device, monkeypatch):
    def function(conv, shared, *rest):
        *norms, x = rest
        x = shared(shared(conv(x)).sin())
        return sum(norm(x * scale) for scale, norm in enumerate(norms, 1))

    norms = nn.BatchNorm2d(8), nn.BatchNorm2d(8), nn.BatchNorm2d(8, momentum=0.5), nn.BatchNorm2d(8, affine=False)
    written, copy_to_each = [], compiling.torch_private.copy_to_each
    monkeypatch.setattr(
        compiling.torch_private, "copy_to_each", lambda old, new: written.append(len(old)) or copy_to_each(old, new)
    )
    with torch.enable_grad():
        check_step(Block(function, nn.Conv2d(8, 8, 3, padding=1, bias=False), *norms), image("cpu"), device)
    assert set(written) == {9}  # All means and variances, and the one count that goes up by two.


@pytest.mark.parametrize("trains", [False, True])
def test_each_size_gets_a_graph_where_inductor_fails_on_open_sizes(device, trains, monkeypatch):
    """It does on some views whose strides it cannot order."""

    def run(lowering, *values):
        assert not any(isinstance(each, torch.SymInt) for each in values)
        return usual(lowering, *values)

    def function(net, x):
        net.count += 1
        return net.conv(x).tanh().cumsum(3) / 8

    usual, plain = GraphLowering.run, Net(function).to(device)
    monkeypatch.setattr(GraphLowering, "run", run)
    model = solutions.fuse(copy.deepcopy(plain))
    with torch.set_grad_enabled(trains), torch._inductor.config.patch(fx_graph_cache=False):
        for batch in (2, 3, 2):
            x = torch.randn(batch, 8, 6, 8, device=device) / 8
            found, expected = ((step(each, x) if trains else (each(x), each.count)) for each in (model, plain))
            assert_alike(found, expected)
    assert "compiles each size by itself" in (report := solutions.report(model))
    assert "on 3x8x6x8 float32: convolution, tanh" in report


def test_saved_tensors_may_come_back_contiguous(device):
    """One has channels last, one has gaps and one repeats its values. The second size is open."""

    def function(first, second, third, x):
        y = first(x).tanh()
        return second(y).tanh() * third(y[:, :8]) + third(x[:1].sin().expand_as(x))

    model = Block(function, nn.Conv2d(8, 16, 1), nn.Conv2d(16, 8, 1), nn.Conv2d(8, 8, 1)).to(device)
    solutions.fuse(model)
    for shape in (2, 8, 6, 8), (3, 8, 6, 10):
        with torch.enable_grad():
            expected = step(model, x := torch.randn(shape, device=device))
            with torch.autograd.graph.save_on_cpu(pin_memory=True):
                torch.testing.assert_close(step(model, x), expected, rtol=0, atol=0)
    assert "on 3*x8x6x10* float32: convolution, tanh became" in solutions.report(model)
