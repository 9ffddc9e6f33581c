"""Checks and times one small layer for each pass of each family of kernels, on the device at hand."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from harness.build import BuildError
from solutions.geometry import Arguments, Layer, Layout, dense, machine_of, windows_of
from solutions.ops import binding, stand_ins
from solutions.ops.families import FAMILIES
from solutions.ops.operator import layer_of
from solutions.runtime import Family, clock, planner
from solutions.runtime.kernel import build_all, kernels_of

PASSES = "forward", "input's gradient", "weights' gradient"
TOLERANCE = 2**-7  # Of the largest value. It is twice the rounding of bfloat16.
TITLES = "Family", "Pass", "Layer", "Kernel", "Verdict", "Error", "Our ms", "PyTorch's ms"


class Sample(NamedTuple):
    name: str
    arguments: Arguments
    channels: int
    weight: tuple[int, ...]  # A pool has none.
    last: bool


def _convolution(kind: str, stride: int, padding: int, groups: int = 1) -> Arguments:
    return Arguments(kind, (), (stride,) * 2, (padding,) * 2, (1, 1), (0, 0), groups)


SAMPLES = (
    Sample("3x3", _convolution("dense", 1, 1), 64, (64, 64, 3, 3), True),
    Sample("3x3, channels first", _convolution("dense", 1, 1), 16, (16, 16, 3, 3), False),
    Sample("1x1", _convolution("dense", 1, 0), 64, (128, 64, 1, 1), True),
    Sample("transposed 4x4", _convolution("transposed", 2, 1), 32, (32, 32, 4, 4), True),
    Sample("transposed 4x4 to 3 channels", _convolution("transposed", 2, 1), 32, (32, 3, 4, 4), False),
    Sample("depthwise 3x3", _convolution("depthwise", 1, 1), 64, (64, 1, 3, 3), True),
    Sample("depthwise 7x7", _convolution("depthwise", 1, 3), 64, (64, 1, 7, 7), False),
    Sample("depthwise 3x3, stride 2", _convolution("depthwise", 2, 1), 32, (32, 1, 3, 3), False),
    Sample("average 3x3", Arguments("pool", (3, 3), (2, 2), (1, 1)), 64, (), True),
    Sample("average 2x2", Arguments("pool", (2, 2), (2, 2), (0, 0)), 32, (), False),
    Sample("global average", Arguments("adaptive_pool", output_size=(1, 1)), 64, (), True),
    Sample("global average, channels first", Arguments("adaptive_pool", output_size=(1, 1)), 64, (), False),
    Sample("maximum 3x3", Arguments("max_pool", (3, 3), (2, 2), (1, 1), (1, 1)), 64, (), True),
)


class Case(NamedTuple):
    sample: Sample
    place: int  # Among PASSES.
    sides: tuple[Layout, Layout]  # The layer's input and output.
    choice: planner.Choice


def _sides(sample: Sample, device: torch.device) -> tuple[Layout, Layout]:
    batch, extent = (32, 56) if device.type == "cuda" else (2, 8)
    a, transposed = sample.arguments, sample.arguments.kind == "transposed"
    space = (w.extent if transposed else w.out_extent for w in windows_of(a, (extent, extent), sample.weight[2:]))
    channels = sample.weight[transposed] if sample.weight else sample.channels
    return dense((batch, sample.channels, extent, extent), sample.last), dense((batch, channels, *space), sample.last)


def _passes(sample: Sample, device: torch.device) -> Sequence[Layer]:
    weight = dense(sample.weight, False) if sample.weight else None
    forward = layer_of(sample.arguments, *_sides(sample, device), weight, torch.bfloat16, machine_of(device))
    gradients = binding.gradient_layers(forward, forward.target, forward.source, (False, True, False))
    return (forward, *gradients)[: 3 if weight else 1 if sample.arguments.kind == "max_pool" else 2]


def cases_of(family: Family, device: torch.device) -> Iterator[Case]:
    """Yields the first sample that the family takes as it lies, for each pass."""
    taken = set()
    for sample in SAMPLES:
        for place, layer in enumerate(_passes(sample, device)):
            plain = (each for each in planner.choices(layer, [family]) if not any(each.copies))
            if place not in taken and (choice := next(plain, None)):
                taken.add(place)
                yield Case(sample, place, _sides(sample, device), choice)


def _calls(case: Case, device: torch.device) -> tuple[Callable[[], torch.Tensor], Callable[..., Any]]:
    """Returns our call, and PyTorch's in any type. Values are drawn from a generator of their own."""
    a, generator, bound = case.sample.arguments, torch.Generator().manual_seed(0), binding.Pass(case.choice)
    layouts = [*case.sides, *[dense(case.sample.weight, False)] * bool(case.sample.weight)]
    like = torch.empty(0, dtype=torch.bfloat16, device=device)
    x, dy, *weight = (each.empty(like).copy_(torch.randn(each.size, generator=generator)) for each in layouts)

    def ours() -> torch.Tensor:
        result = layouts[(1, 0, 2)[case.place]].empty(like)
        if case.place < 2:
            bound.convolve(result, dy if case.place else x, *weight)
        else:
            bound.correlate(*((dy, x) if a.kind == "transposed" else (x, dy)), None, result, None, None)
        return result

    def theirs(dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        # In channels last on a GPU, torch 2.11 forgets the padding in the gradient of an average.
        order = torch.contiguous_format if dtype == torch.float64 else torch.preserve_format
        given = [each.detach().to(dtype, memory_format=order) for each in (x, *weight)]
        forward = functools.partial(stand_ins.layer, a, *given, *[None] * len(weight))
        if not case.place:
            return forward
        wanted = given[case.place - 1].requires_grad_()
        y, gradient = forward(), dy.to(dtype)
        return lambda: torch.autograd.grad(y, wanted, gradient, retain_graph=True)[0]

    return ours, theirs


def _row(case: Case, device: torch.device) -> list[str]:
    names = [case.choice.family.name, PASSES[case.place], case.sample.name, case.choice.offer.plan().name]
    ours, theirs = _calls(case, device)
    try:
        exact = theirs(torch.float64)()
        error = ((ours() - exact).abs().max() / exact.abs().max()).item()
        calls = (ours, theirs(torch.bfloat16)) if device.type == "cuda" else ()
        times = [f"{clock.cost(each, device).device * 1e3:.3f}" for each in calls] or ["-", "-"]
    except RuntimeError as fault:
        return [*names, f"FAILED: {str(fault).strip().splitlines()[0]}".replace("|", "/"), "-", "-", "-"]
    return [*names, "ok" if error <= TOLERANCE else "WRONG", f"{error:.1e}", *times]


def check_kernels(families: Sequence[Family] = FAMILIES) -> bool:
    """Prints a table in Markdown, and says whether every kernel was right."""
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    machine, cases = machine_of(device), [case for family in families for case in cases_of(family, device)]
    with contextlib.suppress(BuildError):  # Its row says so.
        build_all((kernel for case in cases for kernel in kernels_of(_calls(case, device)[0])), progress=True)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "The emulator"
    print(f"\n{name}, sm_{machine.capability[0]}{machine.capability[1]}, torch {torch.__version__}, bfloat16\n")
    print(f"| {' | '.join(TITLES)} |\n|{' --- |' * 5}{' ---: |' * 3}")
    right = True
    for case in cases:
        print(f"| {' | '.join(row := _row(case, device))} |", flush=True)
        right &= row[4] == "ok"
    return right
