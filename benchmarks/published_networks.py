"""The networks whose times on devices Qualcomm has published, under its names, with random weights."""

import functools

import timm
import torch
import transformers
from torchvision import models

from .catalogue import Classifier


def from_config(kind, family, **settings):
    return kind.from_config(transformers.AutoConfig.for_model(family, **settings))


class MaskedWord(torch.nn.Module):
    """The likeliest word at one position of 384."""

    def __init__(self, family, kind=transformers.AutoModelForMaskedLM, **settings):
        super().__init__()
        self.model = from_config(kind, family, **settings).eval()
        self.inputs = torch.randint(1000, (1, 384)), (torch.arange(384) < 300).long()[None]

    def forward(self, ids, mask):
        logits = self.model(ids, mask).logits
        return logits[:, 5].argmax(-1) if logits.dim() == 3 else logits


class SentenceEmbedding(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        self.model = from_config(transformers.AutoModel, "bert", **sizes).eval()
        self.inputs = torch.randint(1000, (1, 128)), (torch.arange(128) < 100).long()[None]

    def forward(self, ids, mask):
        weights = mask[..., None].float()
        return torch.nn.functional.normalize((self.model(ids, mask)[0] * weights).sum(1) / weights.sum(1))


class Clip(torch.nn.Module):
    def __init__(self, build):
        super().__init__()
        self.model, self.inputs = build().eval(), (torch.rand(1, 3, 16, 112, 112),)

    def forward(self, frames):
        return self.model(frames)


def image(build, side=224, /, *arguments, **settings):
    return functools.partial(Classifier, functools.partial(build, *arguments, **settings), side)


def by_transformers(family, side=224, kind=transformers.AutoModelForImageClassification, **settings):
    return image(from_config, side, kind, family, **{"num_labels": 1000} | settings)


ALBERT_BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
ELECTRA_BASE = ALBERT_BASE | {"embedding_size": 768}
LEVIT_128S = {"num_attention_heads": [4, 6, 8], "depths": [2, 3, 4], "architectures": []}
NETWORKS = {
    "albert_base_v2_hf": functools.partial(MaskedWord, "albert", **ALBERT_BASE),
    "beit": by_transformers("beit", use_relative_position_bias=True),
    "bert_base_uncased_hf": functools.partial(MaskedWord, "bert"),
    "convnext_base": image(models.convnext_base),
    "convnext_tiny": image(models.convnext_tiny),
    "convnext_v2_base": by_transformers("convnextv2", depths=[3, 3, 27, 3], hidden_sizes=[128, 256, 512, 1024]),
    "densenet121": image(models.densenet121),
    "depth_anything_v2": by_transformers("depth_anything", 518, transformers.AutoModelForDepthEstimation),
    "distil_bert_base_uncased_hf": functools.partial(MaskedWord, "distilbert"),
    "dla102x": image(timm.create_model, 224, "dla102x"),
    "efficientformer": image(timm.create_model, 224, "efficientformer_l1"),
    "efficientnet_b0": image(models.efficientnet_b0),
    "efficientnet_b4": image(models.efficientnet_b4, 380),
    "efficientnet_v2_s": image(models.efficientnet_v2_s, 384),
    "electra_bert_base_discrim_google": functools.partial(
        MaskedWord, "electra", transformers.AutoModelForPreTraining, **ELECTRA_BASE
    ),
    "googlenet": image(models.googlenet, aux_logits=False, init_weights=False),
    "inception_v3": image(models.inception_v3, 299, aux_logits=False, init_weights=False),
    "inception_v4": image(timm.create_model, 299, "inception_v4"),
    "levit": by_transformers("levit", **LEVIT_128S),
    "minilm_v2": SentenceEmbedding,
    "mnasnet05": image(models.mnasnet0_5),
    "mobile_bert_uncased_google": functools.partial(MaskedWord, "mobilebert"),
    "mobile_vit": by_transformers("mobilevit", 256),
    "mobilenet_v2": image(models.mobilenet_v2),
    "mobilenet_v3_large": image(models.mobilenet_v3_large),
    "mobilenet_v3_small": image(models.mobilenet_v3_small),
    "nasnet": image(timm.create_model, 331, "nasnetalarge"),
    "regnet": image(models.regnet_x_3_2gf),
    "regnet_y_800mf": image(models.regnet_y_800mf),
    "resnet101": image(models.resnet101),
    "resnet18": image(models.resnet18),
    "resnet50": image(models.resnet50),
    "resnet_2plus1d": functools.partial(Clip, models.video.r2plus1d_18),
    "resnet_3d": functools.partial(Clip, models.video.r3d_18),
    "resnet_mixed": functools.partial(Clip, models.video.mc3_18),
    "resnext101": image(models.resnext101_32x8d),
    "resnext50": image(models.resnext50_32x4d),
    "segformer_base": by_transformers("segformer", 512, transformers.AutoModelForSemanticSegmentation, num_labels=150),
    "shufflenet_v2": image(models.shufflenet_v2_x0_5),
    "squeezenet1_1": image(models.squeezenet1_1),
    "swin_base": image(models.swin_b),
    "swin_small": image(models.swin_s),
    "swin_tiny": image(models.swin_t),
    "swinv2_base": image(models.swin_v2_b, 256),
    "vit": image(models.vit_b_16),
    "wideresnet50": image(models.wide_resnet50_2),
}
