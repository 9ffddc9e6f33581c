"""Times wide layers with a bias and a ReLU under `fuse`, against cuDNN's fused convolution. Needs a GPU.

python -m benchmarks.wide

They are in bfloat16 and channels last. The last columns add a norm's scale and shift with a ReLU before the layer, and
a mean over space after it, while cuDNN's time stays that of the layer alone.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn

import solutions
from benchmarks.stopwatch import milliseconds
from harness.cli.markdown import table

# The input's shape, the output's channels, and the filter's width.
LAYERS = (
    ((4, 512, 128, 128), 512, 3),
    ((4, 256, 256, 256), 256, 3),
    ((4, 128, 512, 512), 128, 3),
    ((128, 256, 14, 14), 256, 3),
    ((128, 512, 7, 7), 512, 3),
    ((128, 256, 14, 14), 1024, 1),
)
REPEATS = 21


class Chained(nn.Module):
    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.layer = layer
        self.scale, self.shift = (nn.Parameter(torch.rand(layer.in_channels, 1, 1)) for _ in range(2))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        y = self.layer((x * self.scale + self.shift).relu()).relu()
        return y, y.mean((2, 3))


def models_of(channels: int, made: int, width: int) -> tuple[Any, ...]:
    """Returns the layer, and two models around copies of it."""
    layer: Any = nn.Conv2d(channels, made, width, padding=width // 2)
    layer.to(memory_format=torch.channels_last)
    return layer, nn.Sequential(copy.deepcopy(layer), nn.ReLU()), Chained(copy.deepcopy(layer))


@torch.no_grad()
def row_of(shape: tuple[int, ...], made: int, width: int) -> dict[str, str]:
    layer, *models = (each.to("cuda", torch.bfloat16) for each in models_of(shape[1], made, width))
    x = torch.randn(shape, device="cuda", dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    cudnn = partial(torch.cudnn_convolution_relu, x, layer.weight, layer.bias, (1, 1), layer.padding, (1, 1), 1)
    cudnn()
    theirs = milliseconds(cudnn, REPEATS)
    row = {"Layer": f"{'x'.join(map(str, shape))} to {made}, {width}x{width}", "cuDNN ms": f"{theirs:.3f}"}
    for title, model in zip(("Plain", "Chained"), models, strict=True):
        expected = model(x)
        torch.testing.assert_close(solutions.fuse(model)(x), expected, rtol=0.02, atol=0.05)
        ours = milliseconds(partial(model, x), REPEATS)
        kernel = "ours" if solutions.report(model).startswith("1 of 1") else "cuDNN's"
        row |= {f"{title} ms": f"{ours:.3f}", f"{title} speed-up": f"{theirs / ours:.2f}x", f"{title} kernel": kernel}
    return row


def main() -> None:
    torch.backends.cudnn.benchmark = True
    rows = [row_of(*each) for each in LAYERS]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{table(rows, 1)}")


if __name__ == "__main__":
    main()
