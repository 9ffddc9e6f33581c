"""The networks, each from its own library and with random weights, and the suite's blocks of training."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from harness.problem.locate import ROOT
from problems.dense_upscaler import reference as upscaler
from solutions.geometry import last_format


def _mednext(kernel_size: int) -> nn.Module:
    from monai.networks.nets import MedNeXt

    return MedNeXt(in_channels=1, out_channels=3, kernel_size=kernel_size)


def _dynunet() -> nn.Module:
    from monai.networks.nets import DynUNet

    return DynUNet(3, 1, 3, kernel_size=[3] * 5, strides=[1, 2, 2, 2, 2], upsample_kernel_size=[2] * 4)


def _segresnet() -> nn.Module:
    from monai.networks.nets import SegResNet

    return SegResNet(init_filters=16, in_channels=4, out_channels=3)


def _hifigan() -> nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return SpeechT5HifiGan(SpeechT5HifiGanConfig())


def _hifigan_weight_norm() -> nn.Module:
    (model := _hifigan()).apply_weight_norm()  # type: ignore[operator]
    return model


def _unet_resnet34() -> nn.Module:
    from segmentation_models_pytorch import Unet

    return Unet("resnet34", encoder_weights=None, classes=4)


class _Denoiser(nn.Module):
    """A diffusion U-Net at one step of its schedule."""

    def __init__(self) -> None:
        from diffusers import UNet2DModel

        super().__init__()
        down, up = ["DownBlock2D"] * 3 + ["AttnDownBlock2D"], ["AttnUpBlock2D"] + ["UpBlock2D"] * 3
        widths = 128, 128, 256, 256
        self.unet = UNet2DModel(
            down_block_types=down, up_block_types=up, block_out_channels=widths, attention_head_dim=64
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.unet(x, torch.full(x.shape[:1], 500, device=x.device)).sample


def _dac_decoder() -> nn.Module:
    from transformers import DacConfig, DacModel

    return DacModel(DacConfig()).decoder


class _Decoding(nn.Module):
    """Goes through an autoencoder's own `decode`, which for a video takes one latent frame at a time."""

    def __init__(self, autoencoder: Any) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        return self.autoencoder.decode(latents).sample


def _image_vae(latent_channels: int, **settings: Any) -> Any:
    from diffusers import AutoencoderKL

    settings |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    widths = 128, 256, 512, 512
    return AutoencoderKL(block_out_channels=widths, layers_per_block=2, latent_channels=latent_channels, **settings)


def _video_vae() -> Any:
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan()


def _torchvision(name: str) -> nn.Module:
    from torchvision.models import get_model

    return get_model(name, weights=None)


class Network(NamedTuple):
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]

    def prepared(self, channels_last: bool) -> tuple[Any, torch.Tensor]:
        """Returns the model and an input, in float32 on the GPU. A sequence has no format for channels last."""
        torch.manual_seed(0)
        model: Any = self.make().cuda()
        x = torch.randn(self.shape, device="cuda")
        # A video model has filters of both ranks, which `Module.to` refuses.
        for each in (x, *model.parameters()) if channels_last else ():
            each.data = each.data.to(memory_format=last_format(each)) if each.dim() in (4, 5) else each.data
        return model, x


def _blocks() -> Iterator[tuple[str, Network]]:
    """Yields each scored case of the suite's problems of training."""
    for folder in sorted(ROOT.glob("problems/train_*")):
        reference = importlib.import_module(f"problems.{folder.name}.reference")
        for case, settings in reference.CASES.items():
            yield case, Network(partial(reference.Model, *reference.get_init_inputs(case)), settings["input"])


BLOCKS = dict(_blocks())
IMAGES = (128, 3, 224, 224)
NETWORKS = {
    "mednext_k5": Network(lambda: _mednext(5), (2, 1, 96, 96, 96)),
    "mednext_k3": Network(lambda: _mednext(3), (2, 1, 96, 96, 96)),
    "resnet50": Network(lambda: _torchvision("resnet50"), IMAGES),
    "resnet50_one_image": Network(lambda: _torchvision("resnet50"), (1, *IMAGES[1:])),
    "efficientnet_b0": Network(lambda: _torchvision("efficientnet_b0"), IMAGES),
    "mobilenet_v3_large": Network(lambda: _torchvision("mobilenet_v3_large"), IMAGES),
    "convnext_tiny": Network(lambda: _torchvision("convnext_tiny"), IMAGES),
    "vgg16_bn": Network(lambda: _torchvision("vgg16_bn"), (64, *IMAGES[1:])),
    "resnext50": Network(lambda: _torchvision("resnext50_32x4d"), IMAGES),
    "regnet_y_800mf": Network(lambda: _torchvision("regnet_y_800mf"), IMAGES),
    "shufflenet": Network(lambda: _torchvision("shufflenet_v2_x1_0"), IMAGES),
    "r2plus1d_18": Network(lambda: _torchvision("r2plus1d_18"), (16, 3, 16, 112, 112)),
    "segresnet": Network(_segresnet, (2, 4, 128, 128, 128)),
    "mvit_v2_s": Network(lambda: _torchvision("mvit_v2_s"), (8, 3, 16, 224, 224)),
    "dynunet": Network(_dynunet, (2, 1, 128, 128, 128)),
    "hifigan": Network(_hifigan, (16, 512, 80)),
    "hifigan_weight_norm": Network(_hifigan_weight_norm, (16, 512, 80)),
    "dac_decoder": Network(_dac_decoder, (4, 1024, 430)),
    "unet_resnet34": Network(_unet_resnet34, (16, 3, 512, 512)),
    "diffusion_unet": Network(_Denoiser, (32, 3, 128, 128)),
    "densenet121": Network(lambda: _torchvision("densenet121"), (64, *IMAGES[1:])),
    "upscaler": Network(lambda: upscaler.Model(*upscaler.get_init_inputs()), (4, 3, 256, 256)),
    "image_vae_decoder": Network(lambda: _image_vae(4).decoder, (4, 4, 64, 64)),
    "video_vae_decoder": Network(lambda: _video_vae().decoder, (1, 16, 4, 30, 52)),
    "flux_decode": Network(lambda: _Decoding(_image_vae(16, use_post_quant_conv=False)), (1, 16, 128, 128)),
    "wan_decode": Network(lambda: _Decoding(_video_vae()), (1, 16, 21, 60, 104)),
    **BLOCKS,
}
