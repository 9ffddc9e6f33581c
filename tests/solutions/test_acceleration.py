import copy
import io
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import solutions
from harness.problem.locate import ROOT
from solutions.routing import support
from solutions.runtime import contest, kernel, selection


class Named(nn.Conv3d):
    """A subclass that keeps its forward."""


class Doubled(nn.Conv3d):
    def forward(self, x):
        return 2 * super().forward(x)


def network(device):
    return nn.Sequential(
        nn.Conv3d(2, 2, 1),
        Named(2, 2, (1, 3, 3), padding="same", groups=2),
        nn.BatchNorm3d(2),
        nn.ReLU(inplace=True),
        nn.ConvTranspose3d(2, 2, (1, 2, 2), (1, 2, 2), groups=2),
        nn.AvgPool3d((1, 2, 2)),
        nn.Conv3d(2, 2, 3, padding=1, groups=2, padding_mode="reflect"),
        Doubled(2, 2, 1, groups=2),
    ).to(device, torch.float64)


def sample(device, batch=2):
    return torch.randn(batch, 2, 2, 4, 4, dtype=torch.float64, device=device, requires_grad=True)


def step(model, x):
    y = model(x)
    return y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


def test_untimed_it_is_the_same_model_and_can_be_undone(device, launches):
    model, x, hooked = network(device), sample(device), []
    model[1].register_forward_hook(lambda *_: hooked.append(1))
    expected, parameters, keys, text = step(model, x), list(model.parameters()), list(model.state_dict()), repr(model)
    assert solutions.accelerate(solutions.accelerate(model)) is model
    torch.testing.assert_close(step(model, x), expected)
    assert {"depthwise/weight_stencil.cu", "pool/stencil.cu"} <= set(launches) and len(hooked) == 2
    assert (list(model.state_dict()), repr(model)) == (keys, text)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    report = solutions.report(model)
    assert report.startswith("5 of 6 layers") and "1 on 2x2x2x4x4 float64: ours (untimed)" in report
    assert "pointwise" in report and "7 on 2x2x2x4x4 float64: ours" in report
    launches.clear()
    torch.testing.assert_close(step(solutions.restore(model), x), expected)
    assert not launches and type(model[1]) is Named


def test_a_model_on_the_meta_device_still_runs():
    assert solutions.accelerate(network("meta"))(sample("meta")).shape == (2, 2, 2, 4, 4)


def test_on_the_cpu_nothing_moves():
    model, x = network("cpu"), sample("cpu")
    expected = step(model, x)
    with pytest.warns(UserWarning, match="timed no layer.*on the cpu") as caught:
        solutions.accelerate(model, x)
    assert caught[0].filename == __file__
    torch.testing.assert_close(step(model, x), expected, rtol=0, atol=0)
    assert solutions.report(model).startswith("0 of 6") and "its input is on the cpu" in solutions.report(model)


@pytest.mark.parametrize("route", [(True, False, False), (False, True, False), (False, False, True)])
def test_each_pass_goes_the_way_that_won(route, device, launches, winners):
    model, x = network(device)[1:2], sample(device)
    expected = step(model, x)
    winners(*route, False)  # The last race is that of both gradients in one call.
    step(solutions.accelerate(model, (x,)), x)
    launches.clear()
    torch.testing.assert_close(step(model, x), expected)
    assert launches == ["depthwise/weight_stencil.cu" if route[2] else "depthwise/stencil.cu"]


@pytest.mark.parametrize("timed", [False, True])
def test_one_kernel_for_both_gradients_is_built_ahead_and_can_win_by_itself(
    device, timed, launches, winners, force, monkeypatch
):
    model = nn.Conv2d(2, 2, 7, padding=3, groups=2, device=device, dtype=torch.bfloat16)
    x = torch.randn(8, 2, 16, 16, device=device, dtype=torch.bfloat16, requires_grad=True)
    force("box")
    winners(False, False, False, True)
    y = solutions.accelerate(model, x if timed else None)(x)
    launches.clear()
    monkeypatch.delattr(kernel, "_launcher")
    y.backward(torch.ones_like(y))
    assert set(launches) == {"depthwise/box/gradients.cu"} and (model.bias.grad == 8 * 16 * 16).all()


def test_examples_leave_statistics_and_random_states_alone(device, launches, winners):
    model, x = network(device).append(nn.Dropout()), sample(device)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    winners(True)
    solutions.accelerate(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(
        torch.get_rng_state(), random_state
    ) and "ours (GPU + host timed at 1.000 + 0.000 ms" in solutions.report(model)


def test_copies_and_saved_models_keep_their_choices_and_their_own_weights(device, launches, winners):
    model, x = network(device), sample(device)
    winners(True, False)
    expected = step(solutions.accelerate(model, x), x)
    torch.save(model, saved := io.BytesIO())
    copies = copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    nn.init.zeros_(model[1].weight)
    for other in copies:
        torch.testing.assert_close(step(other, x), expected)
        assert solutions.report(other) == solutions.report(model)


@pytest.mark.parametrize("route", [(True,), (True, False)])
def test_it_compiles_whole(route, device, launches, winners):
    model, inputs = network(device), [sample(device), sample(device, 4)]
    expected = [step(model, x) for x in inputs]
    winners(*route)
    torch.compiler.reset()
    compiled = torch.compile(solutions.accelerate(model, inputs[0]), fullgraph=True, backend="aot_eager")
    launches.clear()
    torch.testing.assert_close([step(compiled, x) for x in inputs], expected)
    assert launches


def test_it_runs_between_layers_whose_layout_inductor_chooses(launches, device):
    def lowered(model):
        with torch.autocast(device, torch.bfloat16):
            y = model(x)
        return torch.autograd.grad(y.float().square().mean(), x)[0]

    layers = nn.Conv2d(40, 8, 3), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.BatchNorm2d(8), nn.SiLU()
    model = nn.Sequential(*layers, nn.Conv2d(8, 40, 1), nn.SiLU(), nn.Conv2d(40, 8, 3)).to(device)
    x = torch.randn(2, 40, 10, 10, device=device, requires_grad=True)
    expected = lowered(model)
    torch.compiler.reset()
    solutions.accelerate(model[1:5])  # Inductor chooses the layout for the layers on either side.
    with torch._inductor.config.patch(force_layout_optimization=True, force_disable_caches=True):
        found = lowered(torch.compile(model, fullgraph=True))
    assert (found - expected).norm() < 0.03 * expected.norm() and launches


@pytest.mark.parametrize("wins", [False, True])
def test_under_the_compiler_a_layer_keeps_its_timed_route(wins, device, launches, winners):
    model = nn.Conv2d(72, 72, 1, device=device, dtype=torch.bfloat16)
    x = torch.randn(2, 72, 1, 1, device=device, dtype=torch.bfloat16, requires_grad=True)
    expected = step(model, x)
    winners(wins)
    torch.compiler.reset()
    compiled = torch.compile(solutions.accelerate(model, x), fullgraph=True, backend="aot_eager")
    step(compiled, x)
    launches.clear()
    torch.testing.assert_close(step(compiled, x), expected, rtol=0.02, atol=0.06)
    assert ("pointwise/product.cu" in launches) == wins


@pytest.mark.parametrize("dynamic", [False, True])
def test_under_the_compiler_no_general_kernel_runs(dynamic, launches):
    model, x = nn.Sequential(nn.Conv3d(2, 3, 2), nn.Conv3d(3, 3, (1, 2, 2), groups=3)).double(), sample("cpu")
    expected = step(model, x)
    torch.compiler.reset()
    compiled = torch.compile(solutions.accelerate(model), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    step(compiled, x)
    launches.clear()  # It has also seen the kernels that were only planned.
    torch.testing.assert_close(step(compiled, x), expected)
    assert launches and not any("general" in file for file in launches)
    assert "0: it has not run yet, or only under torch.compile" in solutions.report(model)
    assert "Nothing is known yet of" in solutions.report(model).splitlines()[0]


def test_second_derivatives_survive_the_eager_backend(launches):
    def second(model):
        (first,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [x, *model.parameters()])

    model, x = network("cpu")[1:2], sample("cpu")
    expected = second(model)
    torch.compiler.reset()
    torch.testing.assert_close(second(torch.compile(solutions.accelerate(model), backend="eager")), expected)
    assert launches


def test_autocast_output_size_and_weights_in_channels_last(device, launches):
    model = nn.ConvTranspose3d(4, 4, 3, 2, 1, groups=4).to(device, memory_format=torch.channels_last_3d)
    x = torch.randn(1, 4, 2, 3, 3, device=device)
    with torch.autocast(device, torch.bfloat16):
        expected = model(x, output_size=[4, 6, 5])
        found = solutions.accelerate(model)(x, output_size=[4, 6, 5])
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)
    assert launches and found.is_contiguous(memory_format=torch.channels_last_3d)


def test_an_output_size_that_the_compiler_traces(launches):
    model, x = network("cpu")[4], sample("cpu")
    sizes = [2, 8, 8], [2, 8, 9]
    expected = [model(x, size) for size in sizes]
    torch.compiler.reset()
    compiled = torch.compile(solutions.accelerate(model), fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close([compiled(x, size) for size in sizes], expected)
    assert launches


@pytest.mark.parametrize(
    ("index", "settings"),
    [
        (1, {"padding": tuple(np.arange(3).clip(max=1)), "stride": (np.int32(1),), "groups": np.int64(2)}),
        (1, {"padding": (1,), "dilation": 1}),
        (5, {"kernel_size": np.int64(2), "stride": [torch.tensor(2)], "divisor_override": np.int64(3)}),
    ],
)
def test_settings_in_any_form_that_pytorch_takes(index, settings, launches):
    model, x = network("cpu")[index], sample("cpu")
    vars(model).update(settings)
    expected = step(model, x)
    torch.testing.assert_close(step(solutions.accelerate(model), x), expected)
    assert launches
    torch.compiler.reset()
    torch.testing.assert_close(step(torch.compile(model, backend="aot_eager"), x), expected)


@pytest.mark.parametrize(("groups", "shape"), [(1, (2, 2, 3, 3)), (2, (2, 2, 1, 1))])
def test_weights_of_another_shape_than_the_settings_stay(groups, shape, launches):
    model, x = nn.Conv2d(2, 2, 1, groups=groups), torch.randn(2, 2 * groups, 4, 4, dtype=torch.bfloat16)
    model.weight = nn.Parameter(torch.randn(shape))
    expected = model.bfloat16()(x)
    assert torch.equal(solutions.accelerate(model, x)(x), expected) and "no longer fit" in solutions.report(model)


@pytest.mark.parametrize("setting", ["padding", "stride", "dilation"])
def test_a_truth_value_for_a_setting_gets_pytorchs_error(setting, launches):
    model = solutions.accelerate(nn.Conv2d(2, 2, 3, groups=2, **{setting: True}))
    with pytest.raises(TypeError, match="conv2d"):
        model(torch.randn(1, 2, 4, 4))


def test_wrong_input_and_function_transforms_go_to_pytorch(launches):
    model, x = solutions.accelerate(network("cpu")[1]), sample("cpu")
    with pytest.raises(RuntimeError, match="channels"):
        model(x[:, :1])
    gradient = torch.func.grad(lambda x: model(x).sum())(x)
    assert not launches
    torch.testing.assert_close(gradient, torch.autograd.grad(model(x).sum(), x)[0])


def test_a_dispatch_mode_sees_the_operators_that_plain_calls_skip(launches):
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            names.append(operator.name())
            return operator(*arguments, **(keywords or {}))

    model, x, names = solutions.accelerate(network("cpu")[1]), sample("cpu"), []
    with torch.autograd.profiler.profile() as profile:
        expected = step(model, x)
    scopes = {event.name for event in profile.function_events if event.name.startswith("kernelgauge::")}
    assert launches and scopes == {"kernelgauge::routed", "kernelgauge::routed_backward"}
    with Names():
        torch.testing.assert_close(step(model, x), expected, rtol=0, atol=0)
    assert {"kernelgauge::depthwise_conv", "kernelgauge::depthwise_conv_backward"} <= set(names)


def test_second_derivatives_batched_gradients_and_checkpoints(device, launches):
    def derivatives(model):
        (first,) = torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sin().sum(), x, create_graph=True)
        batched = torch.autograd.grad(model(x), x, cotangents, is_grads_batched=True)
        return batched, torch.autograd.grad(first.square().sum(), [x, *model.parameters()])

    model, x = network(device)[1], sample(device)
    cotangents = torch.stack([sample(device).detach() for _ in range(3)])
    expected = derivatives(model)
    torch.testing.assert_close(derivatives(solutions.accelerate(model)), expected)
    assert launches


def train_on_rank(rank, folder):
    support.DEVICES, selection.LEAST_ELEMENTS = ("cpu",), 1
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model, inputs = torch.load(folder / "given", weights_only=False)
    wrapped = nn.parallel.DistributedDataParallel(solutions.accelerate(model))
    wrapped(inputs[rank]).sin().sum().backward()
    torch.save(([parameter.grad for parameter in model.parameters()], solutions.report(model)), folder / str(rank))
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads can hang as they are torn down.


def test_distributed_data_parallel(tmp_path):
    model, inputs = nn.Sequential(network("cpu")[4], network("cpu")[5]), [sample("cpu") for _ in range(2)]
    torch.save((model, inputs), tmp_path / "given")
    code = f"import sys, pathlib, {__name__} as t; t.train_on_rank(int(sys.argv[1]), pathlib.Path(sys.argv[2]))"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, "-c", code, rank, tmp_path], cwd=ROOT, env=environment) for rank in "01"]
    try:
        for rank in ranks:
            rank.wait(timeout=240)
    finally:
        for rank in ranks:
            rank.kill()
    expected = [(a + b) / 2 for a, b in zip(*(step(model, x)[2:] for x in inputs), strict=True)]
    for gradients, report in (torch.load(tmp_path / rank) for rank in "01"):
        torch.testing.assert_close(gradients, expected)
        assert report.startswith("2 of 2")


@pytest.mark.gpu
def test_nothing_is_built_during_capture_and_a_warm_layer_is_captured(launches):
    model, x = network("cuda")[1], sample("cuda").detach()
    with torch.no_grad():
        expected = model(x)
        solutions.accelerate(model)
        for warm in (False, True):
            launches.clear()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = model(x)
            assert bool(launches) == warm
            graph.replay()
            torch.testing.assert_close([y, model(x)], [expected] * 2)


@pytest.mark.gpu
@pytest.mark.parametrize("examples", [False, True])
def test_both_routes_are_really_timed(examples, monkeypatch):
    monkeypatch.setattr(contest, "DEVICES", ("cuda",))
    model = nn.Conv3d(32, 32, 5, padding=2, groups=32).cuda()
    x = torch.randn(2, 32, 32, 32, 32, device="cuda", requires_grad=True)
    torch.testing.assert_close(model(x), solutions.accelerate(model, x if examples else None)(x))
    assert solutions.report(model).count("against PyTorch's") == 2  # The two gradients are one call.
