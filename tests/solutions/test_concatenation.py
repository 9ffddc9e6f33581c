"""The kernels that make the parts of a concatenation write them into its result."""

import copy
import functools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import solutions
from solutions.graph import building, compiling
from solutions.ops import fused
from tests.solutions.gradients import check_step, step
from tests.solutions.oracle import DTYPES, arrange, seeds
from tests.solutions.small_models import assert_alike
from tests.solutions.test_chains import Block, check
from tests.solutions.test_padding import left_of


def conv(taken, made=16, axes=2):
    return getattr(nn, f"Conv{axes}d")(taken, made, 3, padding=1)


def dense(first, *rest, activation=torch.relu):
    *layers, x = rest
    seen = [activation(first(x))]
    for layer in layers[:-1]:
        seen.append(activation(layer(torch.cat(seen, 1))))
    return seen[0] + layers[-1](torch.cat(seen, 1))


def nested(first, *rest):
    *layers, x = rest
    x = first(x)
    for layer in layers:
        x = torch.cat([x, layer(x.tanh())], 1)
    return x


def dense_block(function=dense, axes=2):
    return Block(function, *(conv(taken, axes=axes) for taken in (16, 16, 32, 48)))


def u_net(first, down, up, last, x):
    skip = first(x).relu()
    return last(torch.cat([up(down(F.max_pool2d(skip, 2))), skip], 1))


@pytest.mark.parametrize(("function", "axes", "layout"), [(dense, 2, "last"), (nested, 1, "first")])
def test_a_dense_block_has_one_buffer(device, fusing, function, axes, layout):
    model, x = dense_block(function, axes), torch.randn(2, 16, *[8 if axes == 2 else 48] * axes)
    assert check(model, x, device=device, dtype=torch.bfloat16, layout=layout).count("cat became") >= 3
    assert "cat" not in left_of(model)


def test_a_skip_connection_is_read_from_its_place(device, fusing):
    model = Block(u_net, conv(16), conv(16), nn.ConvTranspose2d(16, 16, 2, 2), conv(32))
    assert check(model, torch.randn(2, 16, 8, 8), device=device).count("cat became") == 2
    assert "cat" not in left_of(model)


def causal_step(first, second, x, cache):
    y = F.silu(first(x))
    return second(torch.cat([cache, y], 2)), y[:, :, -2:].clone()


@seeds(3, 12)
def test_a_cache_in_channels_first_is_turned_into_its_place(device, seed, fusing, as_if_large):
    draw = random.Random(seed)
    channels, space = draw.choice((16, 48, 80)), (draw.randint(2, 7), draw.randint(3, 19))
    model = Block(causal_step, conv(16, channels, 3), conv(channels, axes=3))
    inputs = torch.randn(2, 16, 3, *space), torch.randn(2, channels, 2, *space)
    report = check(model, *inputs, device=device, dtype=DTYPES[seed % 3])
    assert "cat became elementwise/walk.cu" in report and "cat" not in left_of(model)
    assert "copy became elementwise/walk.cu" in report and "clone" not in left_of(model)
    assert all(each.is_contiguous() for each in model(*(x.to(device, DTYPES[seed % 3]) for x in inputs)))


@seeds(4, 48)
def test_any_family_writes_a_part_along_any_of_the_first_axes(device, seed, fusing):
    draw, family = random.Random(seed), ("staged", "stencil", "phased", "flat", "gather", "pointwise")[seed % 6]
    axes, dim = draw.randint(1, 3), draw.choice((0, 1, 1, 2))
    kind, size = getattr(nn, f"Conv{'Transpose' * (family == 'phased')}{axes}d"), 1 if family == "pointwise" else 3
    settings = (2, 1, 1) if family == "phased" else (1, size // 2)
    layer = kind(16, 16, size, *settings, groups=16 if family == "stencil" else 1)
    x = torch.randn(2, 16, *[draw.randint(2, 5) for _ in range(axes - 1)], 16)
    stores = family == "pointwise"  # That kernel takes 16 bits alone, and always stores a whole tensor too.
    model = Block(lambda layer, x: (torch.cat([y := layer(x), y.relu(), y, y.tanh()], dim), *[-y] * stores), layer)
    dtype = (torch.bfloat16, torch.float16)[seed // 6 % 2] if stores else DTYPES[seed // 6 % 3]
    fusing(family, "elementwise", seed=seed)
    layout = "first" if family == "flat" else draw.choice(("first", "last"))
    assert "cat became" in check(model, x, device=device, dtype=dtype, layout=layout)


@pytest.mark.parametrize(
    "function",
    [
        lambda y, x: (torch.cat([y, y.exp(), x], 1), y, y.movedim(1, -1).flatten(1)),
        lambda y, x: (torch.cat([y, z := y.exp()], 1), (z * 1).as_strided((5,), (3,)).cos()),
        lambda y, x: (torch.cat([y, z := y.exp()], 1), torch.cat([z, y, y.neg()], 1), y[:, 1:3, 2:].cos()),
        lambda y, x: ((inner := torch.cat([y, y.exp()], 1)).flatten(1), torch.cat([inner, y.neg()], 1)),
        lambda y, x: torch.cat([torch.cat([y, y.exp()], 0), torch.cat([y.neg(), y.abs()], 0)], 1),
        lambda y, x: torch.cat([F.group_norm(y, 2), y, F.instance_norm(y).relu(), x[:, :8]], 1),
        lambda y, x: torch.cat([y.mT, y.exp().mT], 1),
        lambda y, x: torch.cat([y.flatten(2), y.exp().flatten(2)], 2),
        lambda y, x: torch.cat([y.bfloat16(), y.exp().bfloat16()], 1).float() + torch.cat([y.half(), y], 1),
        lambda y, x: torch.cat([y[:, :3], y.flip(1), y.exp()], 1),
    ],
)
def test_every_other_reader_gets_its_values_and_strides(device, fusing, as_if_large, function):
    model, x = Block(lambda layer, x: function(layer(x).tanh(), x), conv(16)), torch.randn(2, 16, 4, 8)
    x = arrange(x.to(device), "last")
    expected = torch.utils._pytree.tree_leaves(model.to(device)(x))
    check(model, x, device=device, layout="last", error=1e-2)
    assert [each.stride() for each in torch.utils._pytree.tree_leaves(model(x))] == [e.stride() for e in expected]


def test_a_training_step_gets_its_gradients(device, fusing):
    """On so few positions, one value that a rounding moves across ReLU's kink makes an error ten times as large."""
    model = dense_block(functools.partial(dense, activation=F.silu))
    report = check_step(model, torch.randn(2, 16, 8, 8), device, torch.bfloat16, "last", autocast=True)
    assert "cat became" in report


@pytest.mark.parametrize("compiles", [False, True])
def test_a_training_step_saves_slices_of_the_buffer_even_through_a_hook(device, fusing, compiles, monkeypatch):
    def function(first, norm, second, last, x):
        seen = [F.max_pool2d(first(x), 2)]
        seen.append(second(F.silu(norm(torch.cat(seen * 2, 1)))).tanh())
        return last(torch.cat([seen[0], *seen], 1))

    def keep(tensor):
        saved.extend([tensor] * (tensor.shape[::2] == (2, 8)))
        return tensor.clone()

    monkeypatch.setattr(compiling, "COMPILED", ("cuda", "cpu")[: 1 + compiles])
    first = nn.Conv2d(16, 16, 1, bias=False)  # On a GPU, eager PyTorch rounds before a bias, which moves some maxima.
    model, x, saved = Block(function, first, nn.GroupNorm(2, 32), conv(32), conv(48)), torch.randn(2, 16, 16, 16), []
    check_step(model, x, device, torch.bfloat16, "last")
    x = arrange(x.to(device, torch.bfloat16), "last")
    with torch.enable_grad():
        expected = step(model, x)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            torch.testing.assert_close(step(model, x), expected, rtol=0, atol=0)
    slices = [each for each in saved if each.stride(3) == 48]
    assert {each.shape[1] for each in slices} == {16, 32, 48}
    assert len({each.untyped_storage().data_ptr() for each in slices}) == 1


def test_a_returned_concatenation_may_be_written_to_before_the_backward_pass(device, fusing, monkeypatch):
    monkeypatch.setattr(
        torch.backends.cudnn, "allow_tf32", False
    )  # Two answers in TF32 differ by more than is allowed.
    plain = Block(lambda a, b, x: torch.cat([y := a(x).tanh(), b(y).tanh()], 1), conv(16), conv(16)).to(device)
    model, x = solutions.fuse(copy.deepcopy(plain)), arrange(torch.randn(2, 16, 8, 8, device=device), "last")
    with torch.enable_grad():
        assert_alike(*(torch.autograd.grad(each(x).mul_(2).sum(), [*each.parameters()]) for each in (model, plain)))


def test_an_open_size_needs_no_further_graph(device, fusing):
    plain = dense_block().to(device, torch.bfloat16)
    model = torch.compile(plain, backend=compiling.backend, dynamic=True)
    for size in (2, 16, 8, 12), (3, 16, 9, 11):
        x = arrange(torch.randn(size).to(device, torch.bfloat16), "last")
        torch.testing.assert_close(model(x), plain(x), rtol=0, atol=3e-2)


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.buffers = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator is torch.ops.kernelgauge.fused_into.default:
            self.buffers.add(arguments[4][0].untyped_storage())
        return operator(*arguments, **keywords or {})


def test_inductor_keeps_the_one_buffer_and_tapes_fill_it(device, fusing, launches, monkeypatch):
    runs, compiled = [], building._compiled
    monkeypatch.setattr(compiling, "COMPILED", ("cuda", "cpu"))
    monkeypatch.setattr(building, "LEAST_REPLAYED", 1)
    monkeypatch.setattr(building, "_compiled", lambda *given: _watched(compiled(*given), runs))
    check(dense_block(), torch.randn(2, 16, 8, 8), device=device, dtype=torch.bfloat16, layout="last")
    run, values = runs[-1]
    with Allocations() as seen:
        run(values)
    assert len(seen.buffers) == 1 and launches


def _watched(run, runs):
    return lambda values: runs.append((run, list(values))) or run(values)


def normed_u_net(first, down, norm, last, x):
    skip = first(x) + 3
    return last(F.silu(norm(torch.cat([down(skip).tanh(), skip], 1))))


NORMS = functools.partial(nn.GroupNorm, 4), functools.partial(nn.GroupNorm, 1), nn.BatchNorm2d, nn.InstanceNorm2d


@pytest.mark.parametrize("norm", NORMS, ids=("groups across parts", "one group", "batch", "instance"))
def test_the_parts_take_the_moments_of_their_concatenation(device, fusing, as_if_large, norm):
    model = Block(normed_u_net, conv(16), conv(16, 32), norm(48), conv(48))
    trained = copy.deepcopy(model)
    report = check(model, torch.randn(2, 16, 8, 8), device=device, dtype=torch.bfloat16, layout="last")
    assert [("var_mean" in line) for line in report.splitlines() if "dense/" in line] == [True, True, False]
    check_step(trained, torch.randn(2, 16, 8, 8), device, layout="last")


def test_a_concatenation_gets_a_buffer_if_half_of_it_is_copied(device, fusing, as_if_large):
    def function(first, second, last, x):
        kept, changed = first(x).chunk(2, 1)
        return last(torch.cat([kept, second(changed).relu()], 1))

    model = Block(function, conv(16, 32), conv(16), conv(32))
    assert "relu, cat became dense/" in check(model, torch.randn(2, 16, 6, 8), device=device, layout="last")
    assert "cat" not in left_of(model)


def test_the_stride_of_a_single_sample_does_not_change_the_layout_of_a_concatenation(device, fusing, as_if_large):
    """Frames that have been a batch of images have such a stride, for which PyTorch makes the result contiguous."""
    plain = Block(causal_step, conv(16, axes=3), conv(16, axes=3)).to(device)
    model, x = solutions.fuse(copy.deepcopy(plain)), torch.randn(1, 16, 3, 4, 6, device=device)
    cache = torch.randn(2, 4, 6, 16, device=device).movedim(-1, 0).unsqueeze(0)
    assert cache.stride(0) == 16
    assert_alike(model(x, cache), plain(x, cache))
    assert "silu, cat became dense/" in solutions.report(model) and "cat" not in left_of(model)


@pytest.mark.parametrize("returned", [True, False])
def test_a_copy_of_a_part_neither_holds_its_buffer_nor_has_that_copied(
    device, fusing, as_if_large, monkeypatch, returned
):
    """The last frames of one video are dense, so Inductor would take the slice in the place of its copy."""

    def function(first, second, x, cache):
        y = F.silu(first(x)).contiguous(memory_format=torch.channels_last_3d)
        kept = y[:, :, -2:].clone()
        y = second(torch.cat([cache, y], 2))
        return y, kept if returned else kept + y[:, :, :2]

    runs, compiled = [], building._compiled
    monkeypatch.setattr(compiling, "COMPILED", ("cuda", "cpu"))
    monkeypatch.setattr(building, "_compiled", lambda *given: _watched(compiled(*given), runs))
    model = Block(function, conv(16, axes=3), conv(16, axes=3)).to(memory_format=torch.channels_last_3d)
    check(model, torch.randn(1, 16, 3, 4, 6), torch.randn(1, 16, 2, 4, 6), device=device, layout="last")
    run, values = runs[-1]
    with Allocations() as seen:
        results = run(values)
    assert len(seen.buffers) == 1 and all(each.untyped_storage().nbytes() == each.nbytes for each in results)


def test_no_pass_spreads_an_operand_out_to_write_a_part(device, fusing, as_if_large):
    model = Block(lambda a, b, last, x: last(torch.cat([a(x).softmax(-1), b(x)], 1)), conv(16), conv(16), conv(32))
    check(model, torch.randn(2, 16, 6, 8), device=device, layout="last")
    assert "div, cat became" not in solutions.report(model)
    assert not any(each.is_large for own in fused.BLOCKS.values() for each in own.block.operands)
