"""The passes that can be tuned, and a name for each offer that outlasts a change of rates or a new option."""

import dataclasses
import importlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks import layers
from harness.build.cache import digest
from solutions.geometry import Arguments, Layer, Layout, Machine, dense
from solutions.ops.binding import gradient_layers
from solutions.ops.operator import layer_of
from solutions.routing import routes
from solutions.routing.settings import arguments_of
from solutions.runtime import Family
from solutions.runtime.planner import Choice, cheapest, forms

PROBLEMS = "avg_pool3d conv_transpose3d depthwise_conv2d depthwise_conv3d dilated_conv2d dilated_conv3d"
PROBLEMS += " conv1d conv_transpose1d conv_transpose2d"
# Each layer is the shape of its input, and a module on the meta device.
LAYERS: dict[str, tuple[tuple[int, ...], nn.Module]] = {}
with torch.device("meta"):
    for _problem in (importlib.import_module(f"problems.{name}.reference") for name in PROBLEMS.split()):
        LAYERS |= {
            n: (case["input"], _problem.Model(*_problem.get_init_inputs(n))) for n, case in _problem.CASES.items()
        }
    LAYERS |= {name: (case["input"], layers.modules(case)[1]) for name, case in layers.LAYERS.items()}
    # On each of these, a small family competes with a large one.
    LAYERS |= {
        "expand_mobilenet": ((128, 24, 56, 56), nn.Conv2d(24, 144, 1, bias=False)),
        "project_efficientnet": ((128, 672, 14, 14), nn.Conv2d(672, 112, 1, bias=False)),
        "head_efficientnet": ((128, 320, 7, 7), nn.Conv2d(320, 1280, 1, bias=False)),
        "bottleneck_resnet": ((64, 512, 28, 28), nn.Conv2d(512, 256, 1, bias=False)),
        "expand_mednext": ((2, 32, 64, 64, 64), nn.Conv3d(32, 64, 1)),
        "squeeze_excite": ((128, 1152, 1, 1), nn.Conv2d(1152, 48, 1)),
        "decoder_to_rgb": ((8, 32, 16, 28, 28), nn.ConvTranspose3d(32, 3, 3, 1, 1)),
        "decoder_to_mask": ((4, 16, 32, 48, 48), nn.ConvTranspose3d(16, 2, 3, 2, 1, 1)),
        "decoder_same_size": ((8, 32, 16, 32, 32), nn.ConvTranspose3d(32, 64, 3, 1, 1)),
        "stem_of_volumes": ((4, 1, 96, 96, 96), nn.Conv3d(1, 32, 3, 2, 1)),
        "upsample_even": ((4, 32, 32, 32, 32), nn.ConvTranspose3d(32, 32, 4, 2, 1, groups=32)),
        "upsample_small": ((8, 256, 8, 8, 8), nn.ConvTranspose3d(256, 256, 3, 2, 1, groups=256)),
        "xception_down": ((32, 128, 147, 147), nn.Conv2d(128, 128, 3, 2, 1, groups=128)),
        "pool_each_plane": ((16, 256, 8, 14, 14), nn.AvgPool3d((1, 14, 14))),
        "pool_small_head": ((64, 512, 1, 7, 7), nn.AvgPool3d((1, 7, 7))),
        "pool_most_of_image": ((32, 256, 1, 14, 14), nn.AvgPool3d((1, 12, 12), 1)),
        "pool_thirds": ((64, 768, 1, 17, 17), nn.AvgPool3d((1, 5, 5), 3)),
        "pool_sequence": ((32, 64, 1, 1, 32000), nn.AvgPool3d((1, 1, 4), (1, 1, 2), (0, 0, 2))),
        "pool_smoothing": ((16, 64, 1, 1, 48000), nn.AvgPool3d((1, 1, 9), 1, (0, 0, 4))),
    }
    # These have few input channels, one long axis, or rows that are not whole sectors.
    LAYERS |= {
        "first_of_image": ((32, 8, 200, 200), nn.Conv2d(8, 64, 3)),
        "first_of_volume": ((32, 3, 20, 60, 60), nn.Conv3d(3, 16, 3)),
        "first_of_slices": ((8, 4, 100, 100, 12), nn.Conv3d(4, 64, (3, 3, 1))),
        "first_large_taps": ((4, 3, 40, 70, 70), nn.Conv3d(3, 64, (3, 5, 5))),
        "patches_overlapping": ((64, 3, 227, 227), nn.Conv2d(3, 96, 11, 4)),
        "unpadded_wide": ((8, 64, 188, 188), nn.Conv2d(64, 128, 3)),
        "unpadded_narrow": ((8, 32, 300, 300), nn.Conv2d(32, 32, 3)),
        "unpadded_volume": ((4, 48, 44, 44, 44), nn.Conv3d(48, 48, 3)),
        "sequence": ((16, 64, 1, 48000), nn.Conv2d(64, 128, (1, 3))),
        "sequence_strided": ((16, 64, 1, 96000), nn.Conv2d(64, 128, (1, 4), (1, 2))),
        "sequence_upsampled": ((16, 128, 1, 1, 8000), nn.ConvTranspose3d(128, 64, (1, 1, 8), (1, 1, 4), (0, 0, 2))),
        "grown_volume": ((4, 64, 14, 30, 30), nn.ConvTranspose3d(64, 128, 5)),
        "odd_upsampled": ((4, 64, 20, 40, 40), nn.ConvTranspose3d(64, 128, 3, 2, 1)),
        "odd_upsampled_thin": ((32, 4, 16, 30, 30), nn.ConvTranspose3d(4, 16, 3, 2, 1)),
        "odd_upsampled_image": ((32, 64, 1, 70, 70), nn.ConvTranspose3d(64, 128, (1, 4, 4), (1, 2, 2))),
        "odd_upsampled_wide": ((8, 96, 150, 150), nn.ConvTranspose2d(96, 64, 5, 2, 2)),
    }


class Row(NamedTuple):
    name: str
    dtype: str
    channels_last: bool
    pass_: str  # One of `routes.PASSES`.

    @property
    def arguments(self) -> Arguments:
        found = arguments_of(LAYERS[self.name][1])
        assert isinstance(found, Arguments), found
        return found

    def layouts(self) -> tuple[Layout, Layout, Layout | None]:
        """Returns the layouts of the input, the output and the weights."""
        size, module = LAYERS[self.name]
        weight: Any = getattr(module, "weight", None)
        y = routes.forward(self.arguments, False, torch.empty(size, device="meta"), weight, None)
        last = self.channels_last
        return dense(size, last), dense(y.shape, last), None if weight is None else dense(weight.shape, last)

    def layer(self, machine: Machine) -> Layer:
        x, y, weight = self.layouts()
        forward = layer_of(self.arguments, x, y, weight, getattr(torch, self.dtype), machine)
        bias = getattr(LAYERS[self.name][1], "bias", None) is not None
        passes = forward, *gradient_layers(forward, forward.target, forward.source, (True, True, bias))
        return passes[routes.PASSES.index(self.pass_)]


def _numbers(value: Any, path: str) -> Iterator[tuple[str, int]]:
    if isinstance(value, Layer):
        yield from _numbers((*value.view, value.merge), path)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if field.compare and (held := getattr(value, field.name)) != field.default:
                yield from _numbers(held, f"{path}.{field.name}")
    elif isinstance(value, tuple | list):
        yield from (number for index, each in enumerate(value) for number in _numbers(each, f"{path}.{index}"))
    elif isinstance(value, int):
        yield path, int(value)


def numbers_of(choice: Choice) -> set[tuple[str, int]]:
    """Returns the choices that make the offer's build, whichever variant it is, each with its field's name.

    A field at its default is left out, so that a family can gain one and still find its stored times.
    """
    copied = [bool(copy) for copy in choice.copies]
    return {*_numbers(copied, "copies"), *_numbers(next(iter(choice.offer.variants())), "offer")}


def key_of(choice: Choice) -> str:
    return f"{choice.family.name} {digest(sorted(numbers_of(choice)))[:10]}"


def choices(layer: Layer, families: Iterable[Family]) -> Iterator[Choice]:
    """Yields the best variant of every offer."""
    for family in families:
        for form, copies, copying in forms(layer, family):
            for clocks, offer in filter(None, (cheapest(form, [offer]) for offer in family.offers(form))):
                yield Choice(clocks + copying, family, offer, copies)
