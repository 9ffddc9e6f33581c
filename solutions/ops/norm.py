"""The operator that fuses a depthwise 3-D convolution, a GroupNorm with one group a channel, and GELU."""

from torch import Tensor
from torch.nn import functional

from solutions.geometry import Arguments, Layout, dense, machine_of
from solutions.kernels.depthwise import norm
from solutions.ops.checks import check_alike
from solutions.ops.convolution import DEPTHWISE, describe
from solutions.ops.operator import Launch, Operator, Tensors, layer_of
from solutions.runtime import Operands
from solutions.runtime.kernel import Kernel

IDENTITY = Arguments("depthwise", stride=(1,) * 3, padding=(0,) * 3, dilation=(1,) * 3)


class NormGelu(Operator):
    tensors = "Tensor input, Tensor weight, Tensor norm_weight, Tensor norm_bias"

    def describe(self, arguments: Arguments, tensors: Tensors) -> Layout:
        x, weight, scale, offset = tensors
        check_alike(x, norm_weight=scale, norm_bias=offset)
        if scale.shape != weight.shape[:1] or offset.shape != weight.shape[:1]:
            shapes = tuple(scale.shape), tuple(offset.shape)
            raise ValueError(f"norm_weight and norm_bias must have {len(weight)} elements, but have shapes {shapes}")
        return describe(arguments, x, weight, None)

    def by_pytorch(self, arguments: Arguments, *tensors: Tensor) -> Tensor:
        x, weight, scale, offset = tensors
        y = super().by_pytorch(arguments, x, weight, None)
        return functional.gelu(functional.group_norm(y, len(weight), scale, offset, arguments.eps))

    def bind(self, arguments: Arguments, tensors: Tensors, y: Layout) -> Launch:
        """A filter that fits no stencil runs first, and the norm is fused with one that changes nothing."""
        x, weight, *_ = tensors
        where, one_tap = (x.dtype, machine_of(x.device)), dense((len(weight), 1, 1, 1, 1), False)
        whole = norm.plan(layer_of(arguments, Layout.of(x), y, Layout.of(weight), *where), arguments.eps)
        if not (plan := whole or norm.plan(layer_of(IDENTITY, y, y, one_tap, *where), arguments.eps)):
            raise ValueError(f"input of shape {tuple(x.shape)} is too long along one axis")
        kernel = Kernel(plan)

        def launch(y: Tensor, x: Tensor, weight: Tensor, scale: Tensor, offset: Tensor) -> None:
            if not whole:
                x, weight = DEPTHWISE.run(x, weight, None, *DEPTHWISE.values(arguments)), x.new_ones(one_tap.size)
            kernel.launch(Operands(x, y, weight.contiguous(), offset.contiguous(), scale.contiguous()))

        return launch


NORM_GELU = NormGelu("depthwise_conv3d_norm_gelu", "depthwise", lambda a: (a.eps, a.stride, a.padding, a.dilation))
