"""What `fuse` and the backend promise of a whole model. All tests share one layer, and so a few builds."""

import copy
import inspect
import io
import tomllib

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import solutions
from harness import evaluate
from harness.problem.locate import ROOT
from solutions.graph import compiling, rewriting
from solutions.runtime.kernel import Kernel
from tests.solutions.small_models import RUNS, layers_in_report

STAGED = "became dense/staged/gemm.cu"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.factor = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), 2.0

    def forward(self, x, flip=False):
        y = self.norm(self.conv(x)).relu_()
        return y.flip(2) * self.factor if flip else y


@pytest.fixture
def pair(device, fusing):
    fusing("staged")
    plain = Net().to(device).eval()
    return solutions.fuse(copy.deepcopy(plain)), plain, torch.randn(2, 8, 6, 8, device=device)


def assert_alike(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-2, check_stride=True)


def test_it_keeps_the_models_parts_and_can_be_copied_saved_and_restored(pair, launches):
    model, plain, x = pair
    assert (
        solutions.fuse(model) is model and type(model) is Net and list(model.state_dict()) == list(plain.state_dict())
    )
    assert list(inspect.signature(model.forward).parameters) == ["x", "flip"]
    assert "has not run" in layers_in_report(model)
    assert_alike(model(x), plain(x))
    assert layers_in_report(model) == f"conv on 2x8x6x8 float32: convolution, add, mul, add, relu {STAGED}"
    torch.save(model, file := io.BytesIO())
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.conv.weight.zero_()
    for twin in twins:
        assert_alike(twin(x), plain(x))
    assert launches.count("dense/staged/gemm.cu") == 3
    assert_alike(solutions.restore(twins[0])(x), plain(x))
    assert launches.count("dense/staged/gemm.cu") == 3 and "forward" not in vars(twins[0])


def test_it_sees_new_weights_attributes_hooks_and_sizes(pair):
    model, plain, x = pair
    changes = (
        lambda net: net.norm.running_var.mul_(3),
        lambda net: net.conv.weight.data.neg_(),
        lambda net: setattr(net.conv, "bias", nn.Parameter(x[0, 0, 0])),
        lambda net: setattr(net, "factor", 3.0),
        lambda net: net.conv.register_forward_pre_hook(lambda layer, given: given[0] + 1),
        lambda net: net.register_forward_hook(lambda net, given, y: y + 1),
    )
    model(x, flip=True)
    for change in changes:
        change(model), change(plain)
        assert_alike(model(x, flip=True), plain(x, flip=True))
    assert_alike(model(x[:1]), plain(x[:1]))


def test_an_activation_moves_into_a_convolution_only_if_that_saves_a_pass(fusing):
    class Activated(nn.Conv2d):
        def forward(self, x, scale=None):
            return super().forward((x if scale is None else x * scale).relu())

    def fused(*given):
        graph = make_fx(Activated(8, 8, 3).requires_grad_(False), tracing_mode="fake", _allow_non_fake_inputs=True)
        return rewriting.rewrite(graph(*given).graph, "cpu").notes[0].text

    fusing("staged")
    x = torch.randn(2, 8, 6, 8)
    assert "relu, convolution" in fused(x) and "mul, relu, convolution" in fused(x, x[:, :, :1, :1])
    assert "relu" not in fused(x, x[:1, :1])


def test_results_share_memory_only_where_pytorchs_do(pair):
    class Twice(Net):
        def forward(self, x):
            return (y := super().forward(x)), y.clone(), y.flatten(2)

    pair[0].__class__ = Twice
    y, copied, view = pair[0](pair[2])
    assert y.data_ptr() == view.data_ptr() != copied.data_ptr() and torch.equal(y, copied)


def test_other_tracers_and_an_outer_fuse_see_the_plain_model(pair):
    model, plain, x = pair
    outer = nn.Sequential(model)
    for traced in (torch.fx.symbolic_trace(outer), torch.compile(outer, backend="eager", fullgraph=True)):
        assert torch.equal(traced(x), plain(x))
    assert_alike(solutions.fuse(outer)(x), plain(x))
    assert layers_in_report(outer).count(STAGED) == 1


def test_restore_undoes_it_under_another_tools_wrapper(pair, launches):
    model, plain, x = pair
    inner, model.forward = model.forward, lambda x: inner(x) + 1
    assert torch.equal(solutions.restore(model)(x), plain(x) + 1) and not launches


def test_a_deep_model_joins_its_norms_parameters_and_plays_tapes(device, fusing, launches, monkeypatch):
    fusing("staged")
    plain = nn.Sequential(*(Net() for _ in range(10))).to(device).eval()
    plain[3].norm.eps, plain[5].norm = 0.5, nn.BatchNorm2d(8, affine=False, device=device).eval()
    model, x = solutions.fuse(copy.deepcopy(plain)), torch.randn(2, 8, 6, 8, device=device)
    for _ in range(RUNS):
        model(x)
    for ours, theirs in zip(model.state_dict().values(), plain.state_dict().values(), strict=True):
        ours.copy_(theirs.uniform_(0.5, 1.5) if theirs.dim() == 1 else theirs)
    monkeypatch.delattr(Kernel, "launch")
    launches.clear()
    torch.testing.assert_close(model(x), plain(x), rtol=0, atol=2e-2)
    assert launches == ["dense/staged/gemm.cu"] * 10
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    assert [event.name for event in profile.events()].count("kernelgauge::joined") == 1


def test_running_statistics_are_updated_in_train_mode(pair):
    model, plain, x = pair
    for _ in range(2):
        assert_alike(model.train()(x), plain.train()(x))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-3)
    assert "var_mean became" in layers_in_report(model)


@torch.enable_grad()
def test_a_call_that_needs_gradients_is_fused_too(pair, launches):
    model, plain, x = pair
    for net in (model, plain):
        net(x).square().mean().backward()
    torch.testing.assert_close(model.conv.weight.grad, plain.conv.weight.grad, rtol=1e-2, atol=1e-3)
    assert launches and "conv (weights' gradient)" in layers_in_report(model)


def test_control_flow_on_values_inference_mode_and_writes_to_the_input(pair):
    class Branching(Net):
        def forward(self, x):
            y = super().forward(x)
            x += 1
            return y if y.sum() < 0 else y.nonzero().shape[0] * 0 + super().forward(y)

    model, plain, x = pair
    model.__class__ = plain.__class__ = Branching
    given = x.clone()
    with torch.inference_mode():
        assert_alike(model(given), plain(x))
    assert torch.equal(given, x) and layers_in_report(model).count(STAGED) == 2


def test_the_backend_serves_sizes_and_numbers_that_are_left_open(pair):
    _, plain, x = pair
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["torch_dynamo_backends"]
    assert points == {"kernelgauge": f"{compiling.__name__}:{compiling.backend.__name__}"}
    model = torch.compile(plain, backend=compiling.backend, dynamic=True)
    for plain.factor, given in ((2.0, x), (0.5, x), (0.5, x.repeat(2, 1, 1, 1))):
        assert_alike(model(given, True), plain(given, True))
    assert layers_in_report(plain).count(STAGED) == 1 and "left out: flip" in solutions.report(plain)


@pytest.mark.gpu
@torch.no_grad()
def test_what_is_left_is_compiled_and_a_large_output_is_never_stored():
    plain = nn.Sequential(
        nn.Conv2d(8, 64, 3), nn.GELU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Softmax(1)
    ).cuda()
    model, x = solutions.fuse(copy.deepcopy(plain)), torch.randn(32, 8, 130, 130, device="cuda")
    assert_alike(model(x), plain(x))
    torch.cuda.reset_peak_memory_stats()
    model(x)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 32 * 64 * 128 * 128 * 4 / 10


def test_a_whole_graph_that_reads_a_value_goes_to_pytorch(pair):
    _, plain, x = pair

    def function(x):
        return plain(x) * (x > 0).sum().item()

    found = torch.compile(function, backend=compiling.backend, fullgraph=True)(x)
    torch.testing.assert_close(found, function(x), rtol=1e-2, atol=1.0)


def test_cpu_tensors_run_pytorchs_code(launches):
    plain, x = Net().eval(), torch.randn(2, 8, 6, 8)
    with torch.no_grad():
        assert torch.equal(solutions.fuse(copy.deepcopy(plain))(x), plain(x)) and not launches


def test_a_bad_model_or_input_gets_an_error_that_names_it(pair):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, but is function"):
        solutions.fuse(lambda x: x)
    with pytest.raises(RuntimeError, match="channels"):
        pair[0](pair[2][:, :5])


def test_the_harness_judges_the_fused_kernels(device):
    reference = f"""import torch
from torch import nn

{inspect.getsource(Net).replace("Net", "Model")}

get_inputs, get_init_inputs = lambda: [torch.randn(2, 8, 6, 8)], list
"""
    solution = f"""{reference}
import solutions

class ModelNew(Model):
    def __init__(self):
        super().__init__()
        solutions.fuse(self)
"""
    (record,) = evaluate(reference, solution, device=device, timing=False)
    assert (record.status, record.emulated) == ("correct", device == "cpu"), record.message


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_replays_it_under_autocast():
    plain, x = Net().cuda().eval(), torch.randn(16, 8, 32, 32, device="cuda")
    model = solutions.fuse(copy.deepcopy(plain))
    with torch.autocast("cuda", torch.float16, cache_enabled=False):
        model(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = model(x)
        x.normal_()
        graph.replay()
        assert_alike(y, plain(x))
    assert " became " in layers_in_report(model)


@pytest.mark.parametrize(
    ("kind", "arguments", "shape"),
    [
        ("Conv2d", (16, 32, 3), (4, 16, 40, 40)),
        ("ConvTranspose3d", (8, 8, 3, 2), (2, 8, 9, 9, 9)),
        ("MaxPool1d", (4, 2), (4, 8, 900)),
    ],
)
def test_a_bare_layer_launches_what_its_operator_does(kind, arguments, shape, fusing, monkeypatch):
    seen, x = [], torch.empty(shape)
    monkeypatch.setattr(Kernel, "build", lambda self: None)
    monkeypatch.setattr(Kernel, "launch", lambda self, *_: seen.append((self.plan.source(), self.structs)))
    getattr(solutions, kind)(*arguments)(x)
    solutions.fuse(getattr(nn, kind)(*arguments))(x)
    by_operator, by_fuse = seen
    assert by_fuse == by_operator
