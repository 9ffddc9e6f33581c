"""A routed layer's later calls are played from tapes, and must notice whatever has changed since the first."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import solutions
from harness.build import BuildError, loader
from solutions.replay import cast, native, recording
from solutions.routing import modules, routes
from solutions.runtime.kernel import Kernel
from tests.solutions.oracle import arrange

ROUGH = {"rtol": 0.02, "atol": 0.06}  # Both sides round to bfloat16.


def pair(device, bias=True):
    theirs = nn.Conv2d(5, 3, 1, bias=bias, device=device)
    return solutions.accelerate(copy.deepcopy(theirs)), theirs


def sample(device):
    return torch.randn(2, 5, 3, 3, device=device, requires_grad=True)


def lower(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return model(x)


def step(model, x, dy):
    y = lower(model, x)
    return y, *torch.autograd.grad(y, [t for t in (x, *model.parameters()) if t.requires_grad], dy)


def cotangent(device):
    return torch.randn(2, 3, 3, 3, device=device, dtype=torch.bfloat16)


@pytest.mark.parametrize("bias", [True, False])
def test_a_warm_step_runs_no_python_of_ours_and_sees_new_values(bias, device, launches, monkeypatch):
    ours, theirs = pair(device, bias)
    step(ours, sample(device), cotangent(device))
    for name in ("forward", "routed_gradients"):
        monkeypatch.delattr(routes, name)
    monkeypatch.delattr(modules, "arguments_of")
    monkeypatch.delattr(Kernel, "launch")
    theirs.reset_parameters()
    ours.load_state_dict(theirs.state_dict())
    launches.clear()
    given = sample(device), cotangent(device)
    torch.testing.assert_close(step(ours, *given), step(theirs, *given), **ROUGH)
    assert launches == ["replay/cast.cu", *["pointwise/product.cu"] * 3, "replay/cast.cu"]


def test_layouts_and_the_gradients_wanted_may_change(device, launches):
    models = pair(device)
    for layout in ("first", "unaligned", "sliced_last", "first"):
        for frozen in ("", "weight", "bias", "input"):
            for name, parameter in (each for model in models for each in model.named_parameters()):
                parameter.requires_grad_(name != frozen)
            given = sample(device).requires_grad_(frozen != "input"), arrange(cotangent(device), layout)
            torch.testing.assert_close(*(step(model, *given) for model in models), **ROUGH)
    assert launches


def test_settings_autocast_and_inference_mode_may_change(device, launches):
    models, x = pair(device), sample(device)
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad) * 2:
        with mode():
            found, expected = (lower(model, x) for model in models)
            torch.testing.assert_close(found, expected, **ROUGH)
            assert found.requires_grad == expected.requires_grad
            torch.testing.assert_close(*(model(x) for model in models))
    for stride in ((2, 2), [2, 1], (1, 1)):
        models[0].stride = models[1].stride = stride
        torch.testing.assert_close(*(lower(model, x) for model in models), **ROUGH)


def test_one_tap_in_channels_last_gives_pytorchs_layout(device, launches):
    models, x = [model.to(memory_format=torch.channels_last) for model in pair(device)], sample(device)
    found, expected = (step(model, x, cotangent(device).fill_(1)) for model in models)
    torch.testing.assert_close(found, expected, **ROUGH)
    assert launches and found[0].stride() == expected[0].stride() and found[2].stride() == models[0].weight.stride()


def test_a_second_derivative_reaches_the_weights_through_their_cast(device, launches):
    def penalty(model):
        y = lower(model, x)
        (first,) = torch.autograd.grad(y.float().square().sum() / 8, x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [x, *model.parameters()])

    x = sample(device)
    torch.testing.assert_close(*map(penalty, pair(device)), rtol=0.03, atol=0.02)
    assert launches


def compiled_backward(y, dy):
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: y.backward(dy), backend="aot_eager")()


def test_compiled_autograd_plays_each_layers_own_tapes(launches):
    def gradients(model):
        y = lower(model, x := given.detach().requires_grad_())
        compiled_backward(y, dy)
        return x.grad, model.weight.grad, model.bias.grad

    given, dy = sample("cpu"), cotangent("cpu")
    torch.compiler.reset()
    for _ in range(2):
        step((models := pair("cpu"))[0], given, dy)
        launches.clear()
        torch.testing.assert_close(*map(gradients, models), **ROUGH)
        assert launches.count("pointwise/product.cu") == 3


def test_compiled_autograd_takes_a_pool_with_indices_and_frozen_weights(launches):
    def gradient(library, layer):
        x = given.detach().requires_grad_()
        y, indices = library.max_pool2d(lower(layer.requires_grad_(False), x).float(), 2, return_indices=True)
        assert not indices.requires_grad
        compiled_backward(y, torch.ones_like(y))
        return x.grad

    given, (ours, theirs) = sample("cpu"), pair("cpu", bias=False)
    torch.compiler.reset()
    gradient(solutions, ours)
    torch.testing.assert_close(gradient(solutions, ours), gradient(nn.functional, theirs), **ROUGH)


def test_a_node_is_named_and_freed_and_its_output_may_change_in_place(device, launches):
    def gradients(model):
        y = lower(model, x).mul_(2)
        found = torch.autograd.grad(y, [x, *model.parameters()], dy)
        with pytest.raises(RuntimeError, match="a second time"):
            y.backward(dy)
        return found

    models, x, dy = pair(device), sample(device), cotangent(device)
    torch.testing.assert_close(*map(gradients, models), **ROUGH)
    assert lower(models[0], x).grad_fn.name() == "kernelgauge::routed_backward"
    assert lower(models[0].requires_grad_(False), x.detach()).grad_fn is None


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "node_creation_hook"), reason="this torch has no such hook")
def test_a_hook_hears_of_a_new_node(launches):
    model, x, nodes = pair("cpu")[0], sample("cpu"), []
    lower(model, x)
    with torch.autograd.graph.node_creation_hook(nodes.append):
        y = lower(model, x)
    assert nodes.count(y.grad_fn) == 1


def test_autograds_checks_and_a_hooks_error_come_through(launches):
    def refuse(tensor):
        raise KeyError("full")

    model, x = pair("cpu")[0], sample("cpu").bfloat16()
    y = lower(model, x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()
    with torch.autograd.graph.saved_tensors_hooks(refuse, refuse), pytest.raises(KeyError, match="full"):
        lower(model, x)


def test_a_graph_outlives_its_layer_and_no_tensor_outlives_the_graph(launches):
    model, x = pair("cpu")[0], sample("cpu").detach().bfloat16()
    y, weight, storage = lower(model, x), model.weight, weakref.ref(x.untyped_storage())
    del model, x
    gc.collect()
    y.sum().backward()
    assert weight.grad.any() and storage() is None


def test_a_tape_keeps_apart_operands_that_were_one_tensor_and_frees_as_it_goes():
    def function(operands, number):
        return [(operands[0] - operands[1]).mul(number), None]

    tapes, (a, b) = recording.tapes(function), torch.randn(2, 4)
    assert not tapes([a, a], 3)[0].any()
    torch.testing.assert_close([tapes([a, b], 3), tapes([a, b], 2)], [function([a, b], n) for n in (3, 2)])
    assert [step.frees for step in recording._record(function, [a, b], 3).steps] == [[0, 1], [2]]
    assert tapes([a, torch._neg_view(b)], 3) is None


def test_two_threads_that_record_build_side_by_side(launches, monkeypatch):
    def build(kernel):
        if not kernel.launcher:
            both.wait(timeout=60)
        return usual(kernel)

    inputs, both, usual = [torch.randn(n, 2, 8) for n in (1, 2)], threading.Barrier(2), Kernel.build
    native.module()
    monkeypatch.setattr(Kernel, "build", build)
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda x: solutions.avg_pool1d(x, 2), inputs))
    torch.testing.assert_close(found, [torch.avg_pool1d(x, 2) for x in inputs])


@pytest.mark.parametrize("count", [1, 1024, 2500])
def test_casts_round_as_pytorch_does(count, device):
    weight, bias = torch.randn(count, device=device), torch.tensor([torch.nan, -torch.inf, 1e-40], device=device)
    narrow = cast.cast(weight, bias, torch.bfloat16)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(narrow, [weight.bfloat16(), bias.bfloat16()], **exactly)
    torch.testing.assert_close(cast.cast(None, narrow[0], torch.float32), [None, narrow[0].float()], **exactly)


def test_without_the_cpp_layers_still_move(launches, monkeypatch):
    def refuse(*arguments, **keywords):
        raise BuildError("Python.h: No such file")

    native.module()
    monkeypatch.setattr(loader, "load", refuse)
    with pytest.warns(UserWarning, match=r"cost the host more.*Python\.h"):
        assert native._load() is None
    monkeypatch.setattr(native, "module", lambda: None)
    given = sample("cpu"), cotangent("cpu")
    torch.testing.assert_close(*(step(model, *given) for model in pair("cpu")), **ROUGH)
    assert "pointwise/product.cu" in launches


@pytest.mark.gpu
def test_a_whole_step_is_captured_in_a_graph(launches):
    (ours, theirs), given = pair("cuda"), (sample("cuda"), cotangent("cuda"))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step(ours, *given)
    launches.clear()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        found = step(ours, *given)
    assert len(launches) == 5
    given[0].data.normal_()
    graph.replay()
    torch.testing.assert_close(found, step(theirs, *given), **ROUGH)
