"""Pads between convolutions, at the feature-map sizes of real models.

A pad measured alone ranks its lowerings differently.
"""

from torch import nn, randn

#   name: (shape, pad on each side, mode)
PADS = {
    "video_vae_stem": ((1, 32, 5, 64, 64), 1, "replicate"),
    "video_vae_mid": ((1, 128, 3, 32, 32), 1, "replicate"),
    "video_vae_deep": ((1, 256, 3, 16, 16), 1, "replicate"),
    "video_vae_latent": ((1, 256, 2, 8, 8), 1, "replicate"),
    "video_vae_wide": ((1, 64, 4, 30, 52), 1, "replicate"),
    "video_vae_tiny": ((1, 128, 3, 4, 6), 1, "reflect"),
    "video_vae_22x40": ((1, 96, 3, 22, 40), 1, "reflect"),
    "clip_28": ((1, 64, 8, 28, 28), 1, "reflect"),
    "clip_14": ((1, 128, 4, 14, 14), 1, "replicate"),
    "clip_7": ((1, 256, 2, 7, 7), 1, "replicate"),
    "volume_32": ((1, 16, 32, 32, 32), 1, "reflect"),
    "volume_24": ((1, 32, 12, 24, 24), 2, "reflect"),
    "volume_stem": ((1, 8, 16, 16, 16), 3, "reflect"),
    "volume_periodic": ((1, 32, 16, 16, 16), 1, "circular"),
    "volume_odd": ((1, 24, 5, 30, 45), 2, "circular"),
    "cyclegan_stem": ((1, 32, 128, 128), 3, "reflect"),
    "cyclegan_block": ((1, 256, 64, 64), 1, "reflect"),
    "style_transfer": ((1, 128, 56, 56), 1, "reflect"),
    "style_transfer_stem": ((1, 32, 112, 112), 4, "reflect"),
    "depth_decoder": ((1, 64, 48, 160), 1, "reflect"),
    "depth_bottleneck": ((1, 256, 6, 20), 1, "reflect"),
    "inpainting": ((1, 128, 32, 32), 1, "reflect"),
    "video_frame": ((1, 32, 90, 160), 2, "reflect"),
    "super_resolution": ((1, 64, 135, 120), 1, "replicate"),
    "stereo": ((1, 32, 60, 80), 1, "replicate"),
    "image_batch": ((4, 64, 28, 28), 1, "replicate"),
    "weather": ((1, 64, 32, 64), 1, "circular"),
    "weather_fine": ((1, 48, 121, 240), 2, "circular"),
    "panorama": ((1, 96, 16, 32), 3, "circular"),
    "codec_early": ((1, 32, 8000), 3, "reflect"),
    "codec_late": ((1, 256, 600), 1, "reflect"),
    "vocoder": ((1, 128, 1024), 3, "replicate"),
}


#   name: (input shape, Conv3d's output channels, kernel, stride)
STEMS = {
    "video_resnet": ((1, 3, 8, 112, 112), 64, (3, 7, 7), (1, 2, 2)),
    "medical_resnet": ((1, 1, 32, 64, 64), 64, (7, 7, 7), (2, 2, 2)),
    "video_patches": ((1, 3, 8, 112, 112), 96, (3, 7, 7), (2, 4, 4)),
}


def stem(shape, channels, kernel, stride):
    return nn.Conv3d(shape[1], channels, kernel, stride, [size // 2 for size in kernel]).eval(), (randn(shape),)


def padded(shape, pad, mode):
    """Convolution, pad, convolution. With mode "zeros" it is the floor."""
    conv, channels = getattr(nn, f"Conv{len(shape) - 2}d"), shape[1]
    layers = [
        conv(channels, channels, 3, padding=1),
        conv(channels, channels, 2 * pad + 1, padding=pad, padding_mode=mode),
    ]
    return nn.Sequential(*layers).eval(), (randn(shape),)


def blocks(shape, norm):
    """Three blocks of a video VAE: norm, SiLU, replicate pad, Conv3d.

    With no norm it is the floor, padded with zeros.
    """
    channels = shape[1]
    make = {
        "group_norm": lambda: nn.GroupNorm(8, channels),
        "instance_norm": lambda: nn.InstanceNorm3d(channels, affine=True),
        None: nn.Identity,
    }[norm]
    layers = [nn.Conv3d(channels, channels, 3, padding=1)]
    for _ in range(3):
        layers += [
            make(),
            nn.SiLU(),
            nn.Conv3d(channels, channels, 3, padding=1, padding_mode="replicate" if norm else "zeros"),
        ]
    return nn.Sequential(*layers).eval(), (randn(shape),)
