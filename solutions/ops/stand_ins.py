"""Has PyTorch run a layer whose kernel is not in the cache, on a machine that has no compiler to build it."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn import functional

from harness.build import NoCompiler, toolchain
from harness.build.journal import JOURNAL
from solutions.geometry import POOLS, Arguments, Window, windows_of
from solutions.runtime import Plan
from solutions.runtime.kernel import Kernel, build_all

_WARNED: list[str] = []


def warn(reason: object) -> None:
    """It does so once in a process."""
    if not _WARNED:
        _WARNED.append(text := f"kernelgauge lacks some kernels, so PyTorch runs their layers, more slowly: {reason}")
        warnings.warn(text, stacklevel=2)


def allow(missing: Exception) -> None:
    """Under the harness it raises the error, since PyTorch's time would otherwise count as ours."""
    if JOURNAL.supervised:
        raise missing
    warn(missing)


@functools.cache
def _has_compilers(with_cuda: bool) -> bool:
    try:
        return bool(toolchain.compilers(torch.version.cuda, with_cuda))
    except NoCompiler:
        return False


def lacks_compiler(x: torch.Tensor) -> bool:
    return not (JOURNAL.supervised or _has_compilers(x.is_cuda))


def build_available(plans: Iterable[Plan], progress: bool) -> None:
    """A kernel that is missing is passed over until it is launched."""
    try:
        build_all(map(Kernel, plans), progress)
    except NoCompiler:
        if JOURNAL.supervised:
            raise


def covered(big: torch.Tensor, windows: Sequence[Window], value: float = 0, undo: bool = False) -> torch.Tensor:
    """Pads or cuts the big side of a layer to exactly what its windows cover. With `undo`, it goes the other way."""
    ends = ((w.before, (w.out_extent - 1) * w.stride + w.span + 1 - w.before - w.extent) for w in reversed(windows))
    amounts = [-each if undo else each for pair in ends for each in pair]
    grown = functional.pad(big, [max(each, 0) for each in amounts], value=value)
    return functional.pad(grown, [min(each, 0) for each in amounts])


def settings_of(a: Arguments, x: Sequence[int], weight: Sequence[int]) -> tuple[tuple[Window, ...], list[Any]]:
    """Takes the sizes of a convolution's tensors. Returns its windows, and PyTorch's settings for no padding."""
    windows = windows_of(a, x[2:], weight[2:])
    strides, gaps, none = [w.stride for w in windows], [w.dilation for w in windows], [0] * len(windows)
    return windows, [strides, none, gaps, a.kind == "transposed", none, x[1] if a.kind == "depthwise" else a.groups]


def _convolved(a: Arguments, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    windows, settings = settings_of(a, x.shape, weight.shape)
    before, after = a.padding[: len(windows)], a.padding[-len(windows) :]
    if before and list(before) == list(after):  # PyTorch's own padding then does, with no copy.
        extra = a.output_padding or settings[4]
        return torch.convolution(x, weight, bias, a.stride, before, a.dilation, settings[3], extra, settings[5])
    if a.kind != "transposed":
        return torch.convolution(covered(x, windows), weight, bias, *settings)
    y = covered(torch.convolution(x, weight, None, *settings), windows, undo=True)
    return y if bias is None else y + bias.to(y.dtype).view(-1, *[1] * len(windows))


def _pooled(a: Arguments, x: torch.Tensor) -> Any:
    axes, window = x.dim() - 2, (a.kernel_size, a.stride, a.padding)
    if a.kind == "adaptive_pool":
        sizes = [count or extent for count, extent in zip(a.output_size, x.shape[2:], strict=True)]
        return getattr(functional, f"adaptive_avg_pool{axes}d")(x, sizes)
    if a.kind == "max_pool":
        return getattr(functional, f"max_pool{axes}d")(x, *window, a.dilation, a.ceil_mode, a.indices)
    counting = a.ceil_mode, a.count_include_pad, a.divisor
    if axes > 1:
        return getattr(functional, f"avg_pool{axes}d")(x, *window, *counting)
    size, stride, padding = ((first, *own) for first, own in zip((1, 1, 0), window, strict=True))
    return functional.avg_pool2d(x.unsqueeze(2), size, stride, padding, *counting).squeeze(2)


def layer(a: Arguments, *tensors: Any) -> Any:
    """Takes the input, and then a convolution's weights and bias."""
    return _pooled(a, *tensors) if a.kind in POOLS else _convolved(a, *tensors)
