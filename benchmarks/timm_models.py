"""One member of each of timm's families, at its real widths and depth, with random weights."""

import timm
import torch

NAMES = """
efficientnet_b0 tf_efficientnetv2_b0 mobilenetv3_large_100 mobilenetv4_conv_small mixnet_s ghostnet_100 regnety_004
resnest14d nf_regnet_b0 convnext_atto convnextv2_atto inception_next_atto edgenext_xx_small poolformer_s12
mobilevit_xxs efficientvit_b0 levit_128s pvt_v2_b0 vit_tiny_patch16_224 swin_tiny_patch4_window7_224
""".split()


def make(name, batch=1, side=128):
    """Fresh layers hide faults: zero scales mute whole blocks, and default statistics let values grow or vanish."""
    model = timm.create_model(name)
    side = model.pretrained_cfg["input_size"][-1] if model.pretrained_cfg.get("fixed_input_size") else side
    with torch.no_grad():
        for weight in model.parameters():
            if weight.squeeze().dim() <= 1 and weight.abs().max() < 1e-3:
                weight.normal_(0, 0.1)
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        model.train()(torch.randn(8, 3, side, side))
    return model.eval(), (torch.randn(batch, 3, side, side),)
