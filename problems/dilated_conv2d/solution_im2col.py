"""The usual fallback, in plain PyTorch: im2col, then a matrix product for each sample and group."""

import torch
from torch import nn

from solutions.geometry import checked_padding, convolution_windows
from solutions.ops.padding import AnyPadding


class ModelNew(AnyPadding, nn.Conv2d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # TF32 is as fair for this product as it is for the reference's convolution.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32
        x, padding = input if input.dim() == 4 else input[None], checked_padding(self.padding, 2)
        h, w = convolution_windows(x.shape[2:], self.kernel_size, self.stride, padding, self.dilation)
        after = [(a.out_extent - 1) * a.stride + (a.size - 1) * a.dilation + 1 - a.extent - a.before for a in (h, w)]
        if after[0] > h.before or after[1] > w.before:
            x = nn.functional.pad(x, [0, max(after[1] - w.before, 0), 0, max(after[0] - h.before, 0)])
        columns = nn.functional.unfold(x, self.kernel_size, self.dilation, (h.before, w.before), self.stride)
        filters = self.weight.reshape(self.groups, self.out_channels // self.groups, -1)
        y = (filters @ columns.unflatten(1, (self.groups, -1))).flatten(1, 2)
        width = (x.shape[3] + 2 * w.before - (w.size - 1) * w.dilation - 1) // self.stride[1] + 1
        y = y.unflatten(2, (-1, width))[:, :, : h.out_extent, : w.out_extent]
        y = y if self.bias is None else y + self.bias[:, None, None]
        return y if input.dim() == 4 else y[0]
