"""The functions as registered operators."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import solutions
from solutions.ops import pool_functions, replaying
from solutions.ops.convolution import DEPTHWISE
from solutions.replay import native
from tests.solutions.oracle import arrange

# Ours, PyTorch's, the shapes of the operands, and keywords.
CALLS = {
    "depthwise": (
        solutions.depthwise_conv2d,
        functional.conv2d,
        [(2, 2, 4, 5), (2, 1, 3, 3), (2,)],
        {"padding": "same"},
    ),
    "dense": (solutions.conv2d, functional.conv2d, [(2, 2, 4, 5), (3, 2, 2, 2), (3,)], {"dilation": 2}),
    "transposed": (
        solutions.conv_transpose3d,
        functional.conv_transpose3d,
        [(2, 2, 2, 2, 3), (2, 2, 1, 2, 2), (2,)],
        {"stride": 2},
    ),
    "pool": (solutions.avg_pool3d, functional.avg_pool3d, [(2, 2, 3, 4, 5)], {"kernel_size": 2, "ceil_mode": True}),
    "adaptive": (solutions.adaptive_avg_pool2d, functional.adaptive_avg_pool2d, [(2, 2, 4, 5)], {"output_size": 3}),
    "maximum": (solutions.max_pool2d, functional.max_pool2d, [(2, 2, 4, 5)], {"kernel_size": 2, "stride": 1}),
    "sequence": (solutions.conv_transpose1d, functional.conv_transpose1d, [(2, 2, 5), (2, 3, 3), (3,)], {"stride": 2}),
}
OPERATORS = {
    "depthwise": ("depthwise_conv", [[1, 1], [], [1, 1]]),
    "dense": ("conv", [1, [1, 1], [0] * 4, [2, 2]]),
    "transposed": ("conv_transpose3d", [1, [2] * 3, [0] * 3, [0] * 3, [1] * 3]),
    "pool": ("avg_pool3d", [[2] * 3, [2] * 3, [0] * 3, True, True, None]),
    "adaptive": ("adaptive_avg_pool", [[3, 3]]),
    "maximum": ("max_pool", [[2, 2], [1, 1], [0, 0], [1, 1], False]),
    "sequence": ("conv_transpose3d", [1, [2], [0], [0], [1]]),
}
each_call = pytest.mark.parametrize("name", CALLS)


@pytest.fixture(params=["dispatched", "replayed"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(replaying, "DEVICES", ("cpu", "cuda") * (request.param == "replayed"))
    native.module()


def prepare(name, device, dtype=torch.float64):
    ours, theirs, shapes, keywords = CALLS[name]
    groups = {"groups": 2} if name == "depthwise" else {}
    operands = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    return lambda *a, **k: ours(*a, **keywords, **k), lambda *a: theirs(*a, **keywords, **groups), operands


def answers(function, operands):
    y = function(*operands)
    return y, *torch.autograd.grad(y, operands, y.detach().cos())


@each_call
@pytest.mark.parametrize("layout", ["first", "last"])
def test_opcheck(name, layout, device):
    forward, numbers = OPERATORS[name]
    operands = [(arrange(t.detach(), layout) if t.dim() > 1 else t).requires_grad_() for t in prepare(name, device)[2]]
    results = torch.library.opcheck(getattr(torch.ops.kernelgauge, forward).default, (*operands, *numbers))
    assert set(results.values()) == {"SUCCESS"}


@each_call
def test_compiles_whole_with_dynamic_shapes(name, device):
    ours, theirs, operands = prepare(name, device)
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(lambda *a: ours(*a).sin(), fullgraph=True, dynamic=True, backend=backend)
    for x in (operands[0], torch.cat([operands[0]] * 2).detach().requires_grad_()):
        given = [x, *operands[1:]]
        torch.testing.assert_close(answers(compiled, given), answers(lambda *a: theirs(*a).sin(), given))


@each_call
def test_second_derivatives(name, device, either_way):
    ours, theirs, operands = prepare(name, device)

    def penalty(function):
        first = torch.autograd.grad(function(*operands).sin().sum(), operands, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), operands)

    torch.testing.assert_close(penalty(ours), penalty(theirs))


@each_call
def test_a_warm_call_is_replayed_on_new_values_and_a_profile_names_it(name, device, launches, monkeypatch):
    ours, theirs, operands = prepare(name, device)
    answers(ours, operands)
    operands = prepare(name, device)[2]
    monkeypatch.delattr("solutions.runtime.kernel.Kernel.launch")
    with torch.autograd.profiler.profile() as profile:
        found = answers(ours, operands)
    torch.testing.assert_close(found, answers(theirs, operands))
    operator = f"kernelgauge::{OPERATORS[name][0]}"
    assert {operator, f"{operator}_backward"} <= {event.name for event in profile.function_events}


@each_call
def test_a_replayed_call_may_be_unbatched_empty_frozen_or_wrong(name, device, launches):
    ours, theirs, (x, *parameters) = prepare(name, device)
    for given in (x[0], x[:0], x):
        torch.testing.assert_close(*(answers(each, [given, *parameters]) for each in (ours, theirs)))
    frozen = [each.detach() for each in parameters]
    torch.testing.assert_close(*(answers(lambda x, f=each: f(x, *frozen), [x]) for each in (ours, theirs)))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(ours(x, *parameters), theirs(x, *parameters))
    with pytest.raises(ValueError, match="input must be float32"):
        ours(x.long(), *parameters)


def test_a_replayed_call_is_checked_again_only_if_a_setting_has_changed(launches, monkeypatch):
    native.module()
    x, checks, check = torch.randn(1, 2, 6, 6), [], pool_functions.check_input
    monkeypatch.setattr(pool_functions, "check_input", lambda *given: checks.append(check(*given)))
    size = [2, 2]
    for width in (2, 2, 3, 3, 2):
        size[1] = width
        torch.testing.assert_close(solutions.avg_pool2d(x, size), torch.nn.functional.avg_pool2d(x, size))
    assert len(checks) == 2
    torch.testing.assert_close(solutions.max_pool2d(x, size), torch.nn.functional.max_pool2d(x, size))
    for width in (2.0, "2", None, 2**64 + 2, size):
        size[1] = width
        with pytest.raises(ValueError, match="kernel_size"):
            solutions.avg_pool2d(x, size)


@pytest.mark.parametrize("name", ["pool", "adaptive", "maximum"])
def test_a_pool_does_not_keep_its_input(name, either_way):
    ours, _, (leaf,) = prepare(name, "cpu")
    y, storage = ours(x := leaf + 1), weakref.ref(x.untyped_storage())
    del x
    assert storage() is None and y.requires_grad


def test_only_a_call_that_needs_gradients_builds_the_cpp(launches, monkeypatch):
    ours, _, (x,) = prepare("pool", "cpu")
    asked = []
    monkeypatch.setattr(native, "signature", lambda *tensors: None)
    monkeypatch.setattr(native, "module", lambda: asked.append(True))
    ours(x.detach())
    assert not asked and ours(x).requires_grad and asked


@each_call
def test_checkpointing_in_deterministic_mode(name, device, either_way):
    ours, theirs, operands = prepare(name, device)
    expected = answers(theirs, operands)
    torch.use_deterministic_algorithms(True)
    try:
        found = answers(lambda *a: checkpoint(ours, *a, use_reentrant=False), operands)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(found, expected)


def test_autocast_lowers_a_convolution_and_gives_gradients_in_the_given_type(device, either_way):
    ours, theirs, operands = prepare("depthwise", device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found, expected = answers(ours, operands), answers(theirs, operands)
    assert [t.dtype for t in found] == [torch.bfloat16, *[torch.float32] * 3]
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.1)


@each_call
@pytest.mark.parametrize("layout", ["first", "sliced_last"])
def test_out_is_filled_and_returned(name, layout, device):
    ours, theirs, operands = prepare(name, device)
    with torch.no_grad():
        expected = theirs(*operands)
        out = arrange(torch.zeros_like(expected), layout)
        version = out._version
        assert ours(*operands, out=out) is out and out._version > version
    torch.testing.assert_close(out, expected)


@torch.no_grad()
def test_out_may_be_the_input_and_may_be_compiled(device):
    ours, theirs, operands = prepare("depthwise", device)
    expected = theirs(*operands)
    compiled = torch.compile(lambda out, *a: ours(*a, out=out), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(torch.zeros_like(expected), *operands), expected)
    torch.testing.assert_close(ours(*operands, out=operands[0]), expected)


def test_forward_mode_is_refused_and_a_dispatch_mode_sees_the_operator(either_way):
    ours, _, operands = prepare("pool", "cpu")
    x, seen = operands[0].detach(), []
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        ours(forward_ad.make_dual(x, x))

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            seen.append(operator.name())
            return operator(*args, **kwargs or {})

    with Listing():
        ours(*operands)
    assert seen == ["kernelgauge::avg_pool3d"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_the_cpp_a_call_that_nothing_watches_skips_the_dispatcher(mode, device, monkeypatch):
    ours, theirs, operands = prepare("depthwise", device, torch.float32)
    monkeypatch.setattr(native, "signature", lambda *tensors: None)
    monkeypatch.delattr(DEPTHWISE, "forward")
    with mode():
        torch.testing.assert_close(ours(*operands), theirs(*operands))
        with torch.autocast(device, torch.bfloat16):
            assert torch.equal(ours(*operands), ours(*[each.bfloat16() for each in operands]))


@torch.no_grad()
def test_without_the_cpp_whatever_watches_a_call_still_sees_its_operator(device, monkeypatch):
    class Listing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args, kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    (ours, theirs, (x,)), seen = prepare("pool", device), []
    monkeypatch.setattr(native, "signature", lambda *tensors: None)
    with Listing():
        ours(x)
    with torch.autograd.profiler.profile() as profile:
        ours(x)
    assert torch.ops.kernelgauge.avg_pool3d.default in seen
    assert "kernelgauge::avg_pool3d" in {event.name for event in profile.function_events}
    assert "kernelgauge.avg_pool3d" in make_fx(lambda x: ours(x))(x).code
    assert ours(x.to("meta")).shape == theirs(x).shape
    torch.testing.assert_close(ours(torch._neg_view(x)), theirs(-x))


def test_a_backward_operator_refuses_a_gradient_of_another_shape():
    x, weight, wrong = torch.ones(1, 2, 4, 4, 4), torch.ones(2, 2, 2, 2, 2), torch.ones(1, 2, 1, 1, 1)
    ones, zeros = [1] * 3, [0] * 3
    with pytest.raises(ValueError, match=r"grad must have the output's shape \(1, 2, 3, 3, 3\)"):
        torch.ops.kernelgauge.conv_backward(wrong, x, weight, [True] * 3, 1, ones, zeros, ones)
    with pytest.raises(ValueError, match=r"grad must have the output's shape \(1, 2, 3, 3, 3\)"):
        torch.ops.kernelgauge.avg_pool3d_backward(wrong, x.shape, False, [2] * 3, ones, zeros, False, True, None)


def test_a_bad_out_is_named():
    ours, _, operands = prepare("pool", "cpu")
    with pytest.raises(ValueError, match="out cannot be used while an argument requires grad"):
        ours(*operands, out=torch.zeros(1))
    with pytest.raises(ValueError, match=r"out is torch\.float32"):
        ours(operands[0].detach(), out=torch.zeros(1))
    with pytest.raises(ValueError, match=r"out must have shape \(2, 2, 2, 2, 3\)"):
        ours(operands[0].detach(), out=torch.zeros(1).double())


@each_call
@pytest.mark.gpu
def test_a_cuda_graph_replays_both_passes_on_new_values(name, either_way):
    ours, theirs, operands = prepare(name, "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        answers(ours, operands)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = answers(ours, operands)
    for operand in operands:
        operand.detach().normal_()
    graph.replay()
    torch.testing.assert_close(found, answers(theirs, operands))
