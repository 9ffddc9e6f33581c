"""Compares a fused training step with the same step in float64, and holds it to eager PyTorch's error."""

import copy
import statistics

import torch

import solutions
from tests.solutions.oracle import arrange
from tests.solutions.small_models import layers_in_report

# Two errors of one size differ by chance, most of all on a tensor of a few elements.
MOST_OF_EAGERS = 2


def step(model, x, autocast=None):
    """Returns the output, the gradients and the buffers, after a backward pass from a fixed gradient of the output."""
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, autocast, enabled=bool(autocast)):
        y = model(x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    wanted = {"input": x, **{name: each for name, each in model.named_parameters() if each.requires_grad}}
    gradients = torch.autograd.grad(y, list(wanted.values()), torch.empty_like(y).copy_(dy))
    buffers = {name: each.clone() for name, each in model.named_buffers()}
    return {"output": y.detach(), **dict(zip(wanted, gradients, strict=True)), **buffers}


def errors(steps, expected):
    """Takes the median over some inputs. On any one, a rounding may move a value across a kink, as ReLU has."""
    pairs = list(zip(steps, expected, strict=True))
    return {n: statistics.median((a[n].cpu().double() - b[n]).norm().item() for a, b in pairs) for n in expected[0]}


def assert_as_close(found, eager, expected, dtype):
    """A result may also be off by its own rounding, or by that of its terms if they cancel, as in a norm's bias."""
    sizes = {name: each.double().norm().item() for name, each in expected[0].items()}
    largest, ours, theirs = max(sizes.values()), errors(found, expected), errors(eager, expected)
    for name, size in sizes.items():
        floor = torch.finfo(dtype).eps * (size if size > 1e-9 * largest else largest)
        assert ours[name] <= MOST_OF_EAGERS * theirs[name] + floor, name


def check_step(model, x, device, dtype=torch.float32, layout="first", autocast=False):
    """Returns the report. PyTorch uses no TF32 on a CPU or on small layers, so float16 stands for it there."""
    model, lower = model.to(dtype).to(device, torch.float32 if autocast else dtype), dtype if autocast else None
    inputs = [arrange(each.to(device, dtype), layout) for each in (x, -x, x.flip(-1))]

    def steps(model, cast=lambda each: each, autocast=None):
        with torch.enable_grad():
            return [step(model, cast(each), autocast) for each in inputs]

    expected = steps(copy.deepcopy(model).to("cpu", torch.float64), lambda each: each.cpu().double())
    eager = control = steps(copy.deepcopy(model), autocast=lower)
    if dtype == torch.float32 and torch.backends.cudnn.allow_tf32:
        control = steps(copy.deepcopy(model).half(), torch.Tensor.half)
    state = copy.deepcopy(model.state_dict())
    found = steps(solutions.fuse(model), autocast=lower)
    model.load_state_dict(state)
    torch.testing.assert_close(steps(model, autocast=lower), found, rtol=0, atol=0)
    assert [each.dtype for each in found[0].values()] == [each.dtype for each in eager[0].values()]
    assert_as_close(found, control, expected, dtype)
    return layers_in_report(model)
