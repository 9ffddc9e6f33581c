"""One Triton kernel, for the forward pass only.

A program owns a run of pixels with all their channels, so it normalises the sums without storing them. It loads each
tap anew, and leaves their reuse to the caches, which bound it.
"""

import torch
import triton
import triton.language as tl
from torch import nn

TILE = 2048  # Sums in one program: 16 for each thread of its four warps, since more would spill.


@triton.jit
def depthwise_layer_norm(
    x: tl.tensor, taps: tl.tensor, bias: tl.tensor, scale: tl.tensor, shift: tl.tensor, y: tl.tensor,
    strides: tl.tuple, pixels: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor, eps: tl.tensor,
    SIZE: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    exists = channel < channels
    wanted = (pixel < pixels) & exists
    top, left = pixel // width % height - SIZE // 2, pixel % width - SIZE // 2
    corner = x + pixel // (height * width) * strides[0] + top * strides[2] + left * strides[3]
    corner += channel.to(tl.int64) * strides[1]

    sums = tl.zeros((PIXELS, CHANNELS), tl.float32) + tl.load(bias + channel, exists, 0).to(tl.float32)
    for tap in range(SIZE * SIZE):
        down, right = tap // SIZE, tap % SIZE
        inside = (top + down >= 0) & (top + down < height) & (left + right >= 0) & (left + right < width)
        values = tl.load(corner + down * strides[2] + right * strides[3], wanted & inside, 0).to(tl.float32)
        sums += values * tl.load(taps + channel * SIZE * SIZE + tap, exists, 0).to(tl.float32)

    centred = tl.where(exists, sums - tl.sum(sums, 1, keep_dims=True) / channels, 0)
    normed = centred / tl.sqrt_rn(tl.sum(centred * centred, 1, keep_dims=True) / channels + eps)
    result = normed * tl.load(scale + channel, exists).to(tl.float32) + tl.load(shift + channel, exists).to(tl.float32)
    tl.store(y + pixel * channels + channel, result, wanted)


class ModelNew(nn.Module):
    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, but is {kernel_size}")
        self.conv = nn.Conv2d(channels, channels, kernel_size, padding=kernel_size // 2, groups=channels)
        self.norm = nn.LayerNorm(channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, channels, height, width = x.shape
        y, pixels = x.new_empty(batch, height, width, channels), batch * height * width
        padded = triton.next_power_of_2(channels)
        run = max(TILE // padded, 1)
        weights = self.conv.weight.contiguous(), self.conv.bias, self.norm.weight, self.norm.bias
        depthwise_layer_norm[(triton.cdiv(pixels, run),)](
            x, *weights, y, x.stride(), pixels, channels, height, width, self.norm.eps,
            SIZE=self.conv.kernel_size[0], PIXELS=run, CHANNELS=padded,
        )  # fmt: skip
        return y
