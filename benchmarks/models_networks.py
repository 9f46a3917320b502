"""Other people's networks, unchanged from their own packages, with real weights where those exist.

pip install timm transformers monai diffusers torchvision dynamic-network-architectures
"""

import torch
from torch import nn


def _nnunet():
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    return PlainConvUNet(
        input_channels=1,
        n_stages=5,
        features_per_stage=(32, 64, 128, 256, 320),
        conv_op=nn.Conv3d,
        kernel_sizes=3,
        strides=(1, 2, 2, 2, 2),
        n_conv_per_stage=2,
        num_classes=3,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"eps": 1e-5, "affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


def _monai_unet():
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2)


def _segresnet():
    from monai.networks.nets import SegResNet

    return SegResNet(init_filters=16, in_channels=4, out_channels=3)


def _r3d_18():
    from torchvision.models.video import r3d_18

    return r3d_18()


def _timm(name, pretrained=False):
    def make():
        import timm

        return timm.create_model(name, pretrained=pretrained)

    return make


def _hf_resnet50():
    from transformers import ResNetForImageClassification

    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50", return_dict=True)


def _vae_decoder():
    """Stable Diffusion's configuration."""
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    ).decoder


def _wan_decoder():
    """Wan 2.1's causal video decoder, as it runs without the frames of an earlier chunk."""
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan().decoder


def _wav2vec2():
    from transformers import Wav2Vec2Model

    return Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h").feature_extractor


PICTURE = 1, 3, 224, 224
NETWORKS = {  # by name: its class, how to make it, and its input's shape
    "nnunet": ("volume", _nnunet, (1, 1, 96, 96, 96)),
    "monai_unet": ("volume", _monai_unet, (1, 1, 96, 96, 96)),
    "segresnet": ("volume", _segresnet, (1, 4, 96, 96, 96)),
    "r3d_18": ("volume", _r3d_18, (1, 3, 16, 112, 112)),
    "wan_decoder": ("video", _wan_decoder, (1, 16, 2, 30, 52)),
    "resnet18": ("image", _timm("resnet18.a1_in1k", pretrained=True), PICTURE),
    "resnet50": ("image", _timm("resnet50.a1_in1k", pretrained=True), PICTURE),
    "hf_resnet50": ("image", _hf_resnet50, PICTURE),
    "vae_decoder": ("image", _vae_decoder, (1, 4, 32, 32)),
    "mobilenetv3": ("mobile", _timm("mobilenetv3_small_100"), PICTURE),
    "convnext": ("mobile", _timm("convnext_tiny"), PICTURE),
    "wav2vec2": ("audio", _wav2vec2, (1, 80_000)),
}


def network(name):
    """The model in eval mode, and an input. Any other name is taken for one of timm's."""
    torch.manual_seed(0)
    _, make, shape = NETWORKS.get(name, ("", _timm(name), PICTURE))
    return make().eval(), torch.randn(shape)
