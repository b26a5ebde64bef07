"""Image networks as their libraries write them, and as an app calls them: channels last, and not yet normalized."""

import timm
import torch
import transformers
from torchvision import models

NETWORKS = {
    "ResNet-18": (models.resnet18, 224),
    "GoogLeNet": (lambda: models.googlenet(aux_logits=False, init_weights=False), 224),
    "ShuffleNetV2 x0.5": (models.shufflenet_v2_x0_5, 224),
    "MobileNetV3-Large": (models.mobilenet_v3_large, 224),
    "EfficientNet-B0": (models.efficientnet_b0, 224),
    "MobileViT-S": (lambda: transformers.MobileViTForImageClassification(transformers.MobileViTConfig()), 256),
    "Swin-T": (models.swin_t, 224),
    "timm's ViT-S, two blocks": (lambda: timm.create_model("vit_small_patch16_224", depth=2), 224),
}


class Classifier(torch.nn.Module):
    def __init__(self, build, side, is_trained=False):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.inputs = build(), (torch.rand(1, side, side, 3),)
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1))
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1))
        if not is_trained:
            self.make_ordinary(torch.rand(2, side, side, 3))
        self.eval()

    @torch.no_grad()
    def make_ordinary(self, images):
        """A compiler folds away weights that are all zero or all one, and fresh statistics let values vanish."""
        for layer in self.eval().modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.reset_parameters()  # transformers draws their gains around zero
                layer.train().momentum = 1.0
        for weight in self.parameters():
            if weight.min() == weight.max():
                weight.add_(torch.randn_like(weight) * 0.02)
        self(images)

    def forward(self, image):
        result = self.model((image.permute(0, 3, 1, 2) - self.mean) / self.deviation)
        return result if torch.is_tensor(result) else result[0]
