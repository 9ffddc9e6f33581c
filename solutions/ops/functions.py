"""The public functions. Each checks its arguments, and calls an operator."""

import torch

from solutions.geometry import Arguments, Padding, Sizes, checked_groups, checked_padding, per_axis
from solutions.ops.convolution import DENSE, DEPTHWISE, TRANSPOSED
from solutions.ops.norm import NORM_GELU
from solutions.ops.pooling import POOL

# The axes of each format, in the order that makes [C, M, kH, kW].
WEIGHT_FORMATS = {"hwcm": (2, 3, 0, 1), "mchw": (1, 0, 2, 3), "mhwc": (3, 0, 1, 2)}


def check_input(input: torch.Tensor, axes: int) -> None:
    if input.dim() == axes + 2 and input.numel():
        return
    if input.dim() not in (axes + 1, axes + 2):
        raise ValueError(f"input must have {axes + 1} or {axes + 2} dimensions, but has shape {tuple(input.shape)}")
    if 0 in input.shape[-axes - 1 :]:
        raise ValueError(f"input of shape {tuple(input.shape)} may be empty only along the batch")


def _checked(
    kind: str, axes: int, input: torch.Tensor, stride: Sizes, padding: Padding, dilation: Sizes, groups: int = 1
) -> Arguments:
    check_input(input, axes)
    geometry = per_axis("stride", stride, axes), checked_padding(padding, axes), per_axis("dilation", dilation, axes)
    return Arguments(kind, (), *geometry, (), checked_groups(groups))


def conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes `torch.nn.functional.conv2d`, with `padding` as in `depthwise_conv3d`. It keeps the layout."""
    return DENSE.call(_checked("dense", 2, input, stride, padding, dilation, groups), out, input, weight, bias)


def conv3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Does what `conv2d` does, in three dimensions."""
    return DENSE.call(_checked("dense", 3, input, stride, padding, dilation, groups), out, input, weight, bias)


def depthwise_conv3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes `torch.nn.functional.conv3d` with one group a channel. The output has the input's layout.

    `padding` is "valid", "same" (at any stride, with the odd element at the end), one number, or a number or a pair
    (before, after) for each axis.
    """
    return DEPTHWISE.call(_checked("depthwise", 3, input, stride, padding, dilation), out, input, weight, bias)


def depthwise_conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    weight_format: str = "torch",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Does what `depthwise_conv3d` does, in two dimensions. The bias may also be a row or a column.

    For C channels and a multiplier M, `weight_format` is "torch" for [C * M, 1, kH, kW], "hwcm" for [kH, kW, C, M],
    "mchw" for [M, C, kH, kW], or "mhwc" for [M, kH, kW, C]. Gradients come back in the forms given.
    """
    if weight_format != "torch":
        if weight_format not in WEIGHT_FORMATS:
            known = ", ".join(["torch", *WEIGHT_FORMATS])
            raise ValueError(f"weight_format must be one of {known}, but is {weight_format!r}")
        check_input(input, 2)
        if weight.dim() != 4 or weight.shape[weight_format.index("c")] != input.shape[-3]:
            raise ValueError(
                f"weight of shape {tuple(weight.shape)} does not hold the input's {input.shape[-3]} channels "
                f"in weight_format {weight_format!r}"
            )
        weight = weight.permute(WEIGHT_FORMATS[weight_format]).flatten(0, 1).unsqueeze(1)
    if bias is not None and bias.dim() == 2 and 1 in bias.shape:
        bias = bias.flatten()
    return DEPTHWISE.call(_checked("depthwise", 2, input, stride, padding, dilation), out, input, weight, bias)


def conv_transpose3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes `torch.nn.functional.conv_transpose3d`. The output is channels last if the input or weight is."""
    check_input(input, 3)
    stride, dilation = per_axis("stride", stride, 3), per_axis("dilation", dilation, 3)
    padding, extra = per_axis("padding", padding, 3, least=0), per_axis("output_padding", output_padding, 3, least=0)
    arguments = Arguments("transposed", (), stride, padding, dilation, extra, checked_groups(groups))
    return TRANSPOSED.call(arguments, out, input, weight, bias)


def avg_pool3d(
    input: torch.Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes `torch.nn.functional.avg_pool3d`. The output has the input's layout."""
    check_input(input, 3)
    if divisor_override is not None and not (isinstance(divisor_override, int) and 0 < abs(divisor_override) < 2**63):
        raise ValueError(f"divisor_override must be an integer other than 0, or None, but is {divisor_override!r}")
    kernel = per_axis("kernel_size", kernel_size, 3)
    stride = kernel if stride is None or stride in ((), []) else per_axis("stride", stride, 3)
    padding, ceil_mode, count_include_pad = per_axis("padding", padding, 3, 0), bool(ceil_mode), bool(count_include_pad)
    arguments = Arguments("pool", kernel, stride, padding, (), (), 1, ceil_mode, count_include_pad, divisor_override)
    return POOL.call(arguments, out, input)


def depthwise_conv3d_norm_gelu(
    input: torch.Tensor,
    weight: torch.Tensor,
    norm_weight: torch.Tensor,
    norm_bias: torch.Tensor,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    eps: float = 1e-5,
) -> torch.Tensor:
    """Runs a depthwise convolution, a norm of each channel and GELU, forward only. The norm would remove a bias."""
    arguments = _checked("depthwise", 3, input, stride, padding, dilation)._replace(eps=eps)
    return NORM_GELU.call(arguments, None, input, weight, norm_weight, norm_bias)
