"""Real architectures in small configurations, with random weights.

Third-party packages are imported inside each make(); nothing is downloaded.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import nn

CASES = {}


def register(name, build, *shapes):
    def make():
        torch.manual_seed(0)
        return build().eval(), tuple(torch.randn(s) for s in shapes)

    CASES[name] = make


def model(*shapes):
    def decorate(build):
        register(build.__name__, build, *shapes)
        return build

    return decorate


class Call(nn.Module):
    """Owns `net` and computes fn(net, x): picks one method or one output tensor."""

    def __init__(self, net, fn):
        super().__init__()
        self.net, self.fn = net, fn

    def forward(self, x):
        return self.fn(self.net, x)


# ---- diffusers video VAEs -------------------------------------------------


def _vae(cls, config, encode):
    import diffusers

    vae = getattr(diffusers, cls)(**config)
    if encode:
        return Call(vae, lambda m, x: m.encode(x).latent_dist.mode())
    return Call(vae, lambda m, z: m.decode(z).sample)


def vae(name, cls, video, latent, **config):
    register(f"{name}_enc", functools.partial(_vae, cls, config, True), video)
    register(f"{name}_dec", functools.partial(_vae, cls, config, False), latent)


vae(
    "cosmos",
    "AutoencoderKLCosmos",
    (1, 3, 9, 32, 32),
    (1, 4, 3, 4, 4),
    latent_channels=4,
    encoder_block_out_channels=(8, 8, 8, 8),
    decode_block_out_channels=(8, 8, 8, 8),
    attention_resolutions=(8,),
    resolution=64,
    num_layers=1,
    patch_size=4,
    spatial_compression_ratio=8,
    temporal_compression_ratio=4,
)
vae(
    "hunyuan",
    "AutoencoderKLHunyuanVideo",
    (1, 3, 5, 16, 16),
    (1, 4, 2, 2, 2),
    latent_channels=4,
    block_out_channels=(8, 8, 8, 8),
    layers_per_block=1,
    norm_num_groups=4,
)
vae(
    "wan",
    "AutoencoderKLWan",
    (1, 3, 5, 16, 16),
    (1, 16, 2, 4, 4),
    base_dim=8,
    dim_mult=[1, 1, 1],
    num_res_blocks=1,
    temperal_downsample=[True, True],
    scale_factor_spatial=4,
)
vae(
    "cogvideox",
    "AutoencoderKLCogVideoX",
    (1, 3, 5, 16, 16),
    (1, 4, 3, 2, 2),
    latent_channels=4,
    block_out_channels=(8, 8, 8, 8),
    layers_per_block=1,
    norm_num_groups=2,
)
vae(
    "ltx",
    "AutoencoderKLLTXVideo",
    (1, 3, 5, 32, 32),
    (1, 8, 2, 4, 4),
    latent_channels=8,
    block_out_channels=(8, 8),
    decoder_block_out_channels=(8, 8),
    down_block_types=("LTXVideoDownBlock3D",) * 2,
    layers_per_block=(1, 1, 1),
    decoder_layers_per_block=(1, 1, 1),
    spatio_temporal_scaling=(True, False),
    decoder_spatio_temporal_scaling=(True, False),
    patch_size=4,
    decoder_inject_noise=(False,) * 3,
    upsample_residual=(False,) * 2,
    upsample_factor=(1, 1),
)
vae(  # LTX-2 is the LTX VAE that has the reflect-padding option
    "ltx2_reflect",
    "AutoencoderKLLTX2Video",
    (1, 3, 5, 32, 32),
    (1, 8, 2, 4, 4),
    latent_channels=8,
    block_out_channels=(16, 32),
    decoder_block_out_channels=(16, 32),
    down_block_types=("LTX2VideoDownBlock3D",) * 2,
    layers_per_block=(1, 1, 1),
    decoder_layers_per_block=(1, 1, 1),
    spatio_temporal_scaling=(True, True),
    decoder_spatio_temporal_scaling=(True, True),
    downsample_type=("spatial", "spatiotemporal"),
    patch_size=2,
    decoder_inject_noise=(False,) * 3,
    upsample_residual=(True, True),
    upsample_factor=(2, 2),
    encoder_spatial_padding_mode="reflect",
    decoder_spatial_padding_mode="reflect",
)
vae(
    "mochi",
    "AutoencoderKLMochi",
    (1, 3, 7, 16, 16),
    (1, 12, 2, 4, 4),
    encoder_block_out_channels=(32, 32),
    decoder_block_out_channels=(32, 32),
    layers_per_block=(1, 1, 1),
    temporal_expansions=(2,),
    spatial_expansions=(2,),
    add_attention_block=(False, True, True),
)

# ---- MONAI 3-D networks ---------------------------------------------------


def _monai(cls, config):
    from monai.networks import nets

    return getattr(nets, cls)(spatial_dims=3, **config)


def monai(name, cls, shape, **config):
    register(f"monai_{name}", functools.partial(_monai, cls, config), shape)


VOLUME = (1, 1, 16, 16, 16)
monai("unet", "UNet", VOLUME, in_channels=1, out_channels=2, channels=(4, 8, 16), strides=(2, 2), num_res_units=1)
monai(
    "segresnet",
    "SegResNet",
    VOLUME,
    in_channels=1,
    out_channels=2,
    init_filters=8,
    blocks_down=(1, 1, 1),
    blocks_up=(1, 1),
)
monai("basicunet", "BasicUNet", (1, 1, 32, 32, 32), in_channels=1, out_channels=2, features=(4, 4, 8, 8, 8, 4))
monai(
    "dynunet",
    "DynUNet",
    VOLUME,
    in_channels=1,
    out_channels=2,
    kernel_size=(3, 3, 3),
    strides=(1, 2, 2),
    upsample_kernel_size=(2, 2),
    filters=(4, 8, 16),
)
monai(
    "resnet3d",
    "ResNet",
    VOLUME,
    block="basic",
    layers=(1, 1, 1, 1),
    block_inplanes=(8, 8, 16, 16),
    n_input_channels=1,
    conv1_t_size=3,
    num_classes=10,
)
monai(
    "densenet3d",
    "DenseNet",
    (1, 1, 32, 32, 32),
    in_channels=1,
    out_channels=10,
    init_features=8,
    growth_rate=4,
    block_config=(2, 2),
)
monai("vnet", "VNet", VOLUME, in_channels=1, out_channels=2)
monai(
    "swinunetr",
    "SwinUNETR",
    (1, 1, 32, 32, 64),
    in_channels=1,
    out_channels=2,
    feature_size=12,
    depths=(2, 1, 1, 1),
    num_heads=(1, 1, 1, 1),
    window_size=3,
)

# ---- transformers ---------------------------------------------------------


def _static_pads(codec):
    """These codecs keep their pad sizes in tensors, which torch.export refuses: turn them into integers."""
    for layer in codec.modules():
        if hasattr(layer, "_get_extra_padding_for_conv1d"):
            for name in ("stride", "kernel_size", "padding_total", "padding_left", "padding_right"):
                if hasattr(layer, name):
                    value = int(getattr(layer, name))
                    delattr(layer, name)
                    setattr(layer, name, value)
            layer._get_extra_padding_for_conv1d = lambda h, c=layer: (
                -(h.shape[-1] - c.kernel_size + c.padding_total) % c.stride
            )
    return codec


def _encodec():
    from transformers import EncodecConfig, EncodecModel

    return _static_pads(
        EncodecModel(
            EncodecConfig(
                hidden_size=16,
                num_filters=4,
                upsampling_ratios=[4, 2],
                num_lstm_layers=1,
                codebook_size=64,
            )
        )
    )


@model((1, 1, 64))
def encodec_enc():
    return _encodec().encoder


@model((1, 16, 8))
def encodec_dec():
    return _encodec().decoder


def _mimi():
    from transformers import MimiConfig, MimiModel

    return _static_pads(
        MimiModel(
            MimiConfig(
                hidden_size=32,
                num_filters=4,
                upsampling_ratios=[4, 2],
                num_hidden_layers=1,
                intermediate_size=64,
                num_attention_heads=2,
                num_key_value_heads=2,
                head_dim=16,
                codebook_size=64,
                codebook_dim=16,
                vector_quantization_hidden_dimension=16,
                num_quantizers=2,
                upsample_groups=32,
            )
        )
    )


def _mimi_latents(m, x):
    h = m.encoder_transformer(m.encoder(x).latents.transpose(1, 2))[0]
    return m.downsample(h.transpose(1, 2))


def _mimi_audio(m, z):
    h = m.decoder_transformer(m.upsample(z).transpose(1, 2))[0]
    return m.decoder(h.transpose(1, 2))


@model((1, 1, 256))
def mimi_enc():
    return Call(_mimi(), _mimi_latents)


@model((1, 32, 8))
def mimi_dec():
    return Call(_mimi(), _mimi_audio)


@model((1, 1, 256))
def dac():
    from transformers import DacConfig, DacModel

    net = DacModel(
        DacConfig(
            encoder_hidden_size=8,
            downsampling_ratios=[2, 4],
            decoder_hidden_size=32,
            n_codebooks=2,
            codebook_size=64,
        )
    )
    return Call(net, lambda m, x: m.decoder(m.encoder(x)))


@model((1, 16, 20))
def speecht5_hifigan():
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return SpeechT5HifiGan(
        SpeechT5HifiGanConfig(
            model_in_dim=20,
            upsample_initial_channel=32,
            upsample_rates=[4, 4],
            upsample_kernel_sizes=[8, 8],
            resblock_kernel_sizes=[3, 7],
            resblock_dilation_sizes=[[1, 3, 5], [1, 3, 5]],
            initializer_range=0.1,
        )
    )


@model((1, 3, 16, 16))
def swin2sr():
    from transformers import Swin2SRConfig, Swin2SRForImageSuperResolution

    net = Swin2SRForImageSuperResolution(
        Swin2SRConfig(image_size=16, embed_dim=16, depths=[2], num_heads=[2], window_size=4)
    )
    return Call(net, lambda m, x: m(x).reconstruction)


@model((1, 4, 3, 32, 32))
def videomae():
    from transformers import VideoMAEConfig, VideoMAEForVideoClassification

    net = VideoMAEForVideoClassification(
        VideoMAEConfig(
            image_size=32,
            patch_size=8,
            num_frames=4,
            hidden_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=64,
            num_labels=10,
        )
    )
    return Call(net, lambda m, x: m(x).logits)


# ---- kornia ---------------------------------------------------------------

IMAGE = (1, 3, 32, 32)


@model(IMAGE)
def kornia_gaussian():
    from kornia.filters import GaussianBlur2d

    return GaussianBlur2d((5, 5), (1.5, 1.5))


@model(IMAGE)
def kornia_sobel():
    from kornia.filters import Sobel

    return Sobel()


@model(IMAGE)
def kornia_median():
    from kornia.filters import MedianBlur

    return MedianBlur((3, 3))


@model((1, 2, 8, 16, 16))
def kornia_filter3d():
    from kornia.filters import filter3d

    holder = nn.Module()
    holder.register_buffer("kernel", torch.rand(1, 3, 3, 3))
    return Call(holder, lambda m, x: filter3d(x, m.kernel))  # default border: replicate


# ---- architectures with no canonical package, written from their papers ---


class LogMel(nn.Module):
    """Whisper-style front end: centred STFT (reflect pad), power, triangular filters, log."""

    def __init__(self, n_fft=400, hop=160, bands=20):
        super().__init__()
        self.n_fft, self.hop = n_fft, hop
        bins = n_fft // 2 + 1
        edges = torch.expm1(torch.linspace(0, math.log1p(8000 / 700), bands + 2)) * 700 / 8000 * (bins - 1)
        f = torch.arange(bins)
        lo, mid, hi = edges[:-2, None], edges[1:-1, None], edges[2:, None]
        self.register_buffer("filters", torch.minimum((f - lo) / (mid - lo), (hi - f) / (hi - mid)).clamp(min=0))
        self.register_buffer("window", torch.hann_window(n_fft))

    def forward(self, x):
        spectrum = torch.stft(x, self.n_fft, self.hop, window=self.window, center=True, return_complex=True)
        return (self.filters @ spectrum.abs() ** 2).clamp(min=1e-5).log10()


register("logmel_400", LogMel, (1, 3200))
register("logmel_512", functools.partial(LogMel, 512, 128), (1, 2048))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@model(VOLUME)
def cyclegan3d(c=8):
    pad, conv, norm = nn.ReflectionPad3d, nn.Conv3d, nn.InstanceNorm3d
    blocks = [
        Residual(pad(1), conv(2 * c, 2 * c, 3), norm(2 * c), nn.ReLU(), pad(1), conv(2 * c, 2 * c, 3), norm(2 * c))
        for _ in range(2)
    ]
    return nn.Sequential(
        pad(3),
        conv(1, c, 7),
        norm(c),
        nn.ReLU(),
        conv(c, 2 * c, 3, 2, 1),
        norm(2 * c),
        nn.ReLU(),
        *blocks,
        nn.ConvTranspose3d(2 * c, c, 3, 2, 1, output_padding=1),
        norm(c),
        nn.ReLU(),
        pad(3),
        conv(c, 1, 7),
        nn.Tanh(),
    )


class WeatherUNet(nn.Module):
    """Lat-lon U-Net: periodic in longitude, edge-replicated at the poles."""

    def __init__(self, c=8):
        super().__init__()
        self.down, self.mid, self.up = nn.Conv2d(4, c, 3), nn.Conv2d(c, c, 3), nn.Conv2d(2 * c, 4, 3)

    @staticmethod
    def pad(x):
        return F.pad(F.pad(x, (1, 1, 0, 0), "circular"), (0, 0, 1, 1), "replicate")

    def forward(self, x):
        skip = F.gelu(self.down(self.pad(x)))
        h = F.gelu(self.mid(self.pad(F.avg_pool2d(skip, 2))))
        h = F.interpolate(h, scale_factor=2, mode="bilinear")
        return self.up(self.pad(torch.cat([skip, h], 1)))


register("weather_unet", WeatherUNet, (1, 4, 16, 32))

CLIP = (1, 3, 8, 16, 16)


@model(CLIP)
def c3d():
    return nn.Sequential(
        nn.Conv3d(3, 8, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool3d((1, 2, 2)),
        nn.Conv3d(8, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool3d(2),
        nn.Conv3d(16, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool3d(2, padding=(0, 1, 1)),
        nn.Flatten(),
        nn.Linear(16 * 2 * 3 * 3, 10),
    )


def _conv_bn(cin, cout, kernel, stride=1):
    return nn.Sequential(
        nn.Conv3d(cin, cout, kernel, stride, tuple(k // 2 for k in kernel), bias=False),
        nn.BatchNorm3d(cout),
        nn.ReLU(),
    )


@model(CLIP)
def r2plus1d():
    return nn.Sequential(
        _conv_bn(3, 12, (1, 7, 7), (1, 2, 2)),
        _conv_bn(12, 16, (3, 1, 1)),
        nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1)),
        Residual(_conv_bn(16, 24, (1, 3, 3)), _conv_bn(24, 16, (3, 1, 1))),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(16, 10),
    )


def _padded_convs(dims, mode):
    conv = getattr(nn, f"Conv{dims}d")
    return nn.Sequential(
        conv(4, 8, 3, padding=1, padding_mode=mode), nn.ReLU(), conv(8, 4, 5, padding=2, padding_mode=mode)
    )


for _dims in (1, 2, 3):
    for _mode in ("reflect", "replicate", "circular"):
        register(f"conv{_dims}d_{_mode}", functools.partial(_padded_convs, _dims, _mode), (1, 4) + (8,) * _dims)
