"""The public functions for convolutions. Each checks its arguments, and calls an operator."""

import torch

from solutions.geometry import Arguments, Padding, Sizes, checked_groups, checked_padding, per_axis
from solutions.ops.checks import check_input
from solutions.ops.convolution import DENSE, DEPTHWISE, TRANSPOSED
from solutions.ops.norm import NORM_GELU

# The axes of each format, in the order that makes [C, M, kH, kW].
WEIGHT_FORMATS = {"hwcm": (2, 3, 0, 1), "mchw": (1, 0, 2, 3), "mhwc": (3, 0, 1, 2)}


def _checked(
    input: torch.Tensor, kind: str, axes: int, stride: Sizes, padding: Padding, dilation: Sizes, groups: int = 1
) -> Arguments:
    check_input(input, axes)
    geometry = per_axis("stride", stride, axes), checked_padding(padding, axes), per_axis("dilation", dilation, axes)
    return Arguments(kind, (), *geometry, (), checked_groups(groups))


def conv1d(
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
    """Does what `conv2d` does, in one dimension."""
    return DENSE.call(_checked, ("dense", 1, stride, padding, dilation, groups), out, input, weight, bias)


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
    return DENSE.call(_checked, ("dense", 2, stride, padding, dilation, groups), out, input, weight, bias)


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
    return DENSE.call(_checked, ("dense", 3, stride, padding, dilation, groups), out, input, weight, bias)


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
    return DEPTHWISE.call(_checked, ("depthwise", 3, stride, padding, dilation), out, input, weight, bias)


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
        if not isinstance(weight_format, str) or weight_format not in WEIGHT_FORMATS:
            known = ", ".join(["torch", *WEIGHT_FORMATS])
            raise ValueError(f"weight_format must be one of {known}, but is {weight_format!r}")
        DEPTHWISE.check_tensors(input, weight, bias)
        check_input(input, 2)
        if weight.dim() != 4 or weight.shape[weight_format.index("c")] != input.shape[-3]:
            raise ValueError(
                f"weight of shape {tuple(weight.shape)} does not hold the input's {input.shape[-3]} channels "
                f"in weight_format {weight_format!r}"
            )
        weight = weight.permute(WEIGHT_FORMATS[weight_format]).flatten(0, 1).unsqueeze(1)
    if isinstance(bias, torch.Tensor) and bias.dim() == 2 and 1 in bias.shape:
        bias = bias.flatten()
    return DEPTHWISE.call(_checked, ("depthwise", 2, stride, padding, dilation), out, input, weight, bias)


def _transposed(
    input: torch.Tensor, axes: int, stride: Sizes, padding: Sizes, output_padding: Sizes, groups: int, dilation: Sizes
) -> Arguments:
    check_input(input, axes)
    geometry = (
        per_axis("stride", stride, axes),
        per_axis("padding", padding, axes, least=0),
        per_axis("dilation", dilation, axes),
    )
    extra = per_axis("output_padding", output_padding, axes, least=0)
    return Arguments("transposed", (), *geometry, extra, checked_groups(groups))


def conv_transpose1d(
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
    """Does what `conv_transpose3d` does, in one dimension."""
    settings = 1, stride, padding, output_padding, groups, dilation
    return TRANSPOSED.call(_transposed, settings, out, input, weight, bias)


def conv_transpose2d(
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
    """Does what `conv_transpose3d` does, in two dimensions."""
    settings = 2, stride, padding, output_padding, groups, dilation
    return TRANSPOSED.call(_transposed, settings, out, input, weight, bias)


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
    settings = 3, stride, padding, output_padding, groups, dilation
    return TRANSPOSED.call(_transposed, settings, out, input, weight, bias)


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
    if not isinstance(eps, int | float):
        raise ValueError(f"eps must be a number, but is {eps!r}")
    arguments = _checked(input, "depthwise", 3, stride, padding, dilation)._replace(eps=eps)
    return NORM_GELU.call_checked(arguments, None, input, weight, norm_weight, norm_bias)
