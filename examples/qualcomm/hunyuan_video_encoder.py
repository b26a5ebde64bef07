"""The HunyuanVideo VAE encoder, in a small configuration with random weights: one delegate, checked on the simulator.

Stock ExecuTorch 1.6 crashes on its replicate pads.
"""

import argparse
import sys

import torch
from diffusers import AutoencoderKLHunyuanVideo

import qnn_passes


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.vae = AutoencoderKLHunyuanVideo(
            latent_channels=4, block_out_channels=(8, 8, 8, 8), layers_per_block=1, norm_num_groups=4
        )

    def forward(self, video):
        return self.vae.encode(video).latent_dist.mode()


def make_model():
    torch.manual_seed(0)
    return Encoder().eval(), (torch.randn(1, 3, 5, 16, 16),)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="fp16")
    model, (video,) = make_model()
    precision = parser.parse_args().precision
    calibration = None if precision == "fp16" else [video, *(torch.randn_like(video) for _ in range(11))]
    lowered = qnn_passes.lower(model, video, soc="SM8650", precision=precision, calibration=calibration)
    print(lowered.report, lowered.verdict, sep="\n\n")
    sys.exit(not lowered.report.fully_delegated)
