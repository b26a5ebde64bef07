"""The one table of cases. It drives the simulator and device tests, and the README's op-support table.

A row is a PyTorch name and its forms. Each form is a function or a layer with its inputs, where a tuple is the shape of
a random tensor. The forms of a row are lowered together, so a cell is "yes" only if all of them pass.
"""

import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.nn.utils.parametrizations import weight_norm

LINE, IMAGE, VOLUME, RANK_6 = (1, 4, 16), (1, 4, 8, 9), (1, 4, 4, 8, 9), (2, 4, 3, 2, 5, 6)
# Distinct and evenly spaced, so that no precision reorders them.
RANKED = tensor([[1.0, 4, 2, 3, 0], [8, 5, 7, 6, 9], [12, 10, 14, 11, 13]])
FRACTIONS = tensor([0.25, 1.75, -1.75, 2.25, -0.25])


def pads(mode, **options):
    """1-D to 3-D, batched or not, with uneven and negative amounts."""
    amounts = (2, 1, 1, 3, 1, 2)
    forms = [(shape, amounts[: 2 * n]) for n, shape in enumerate((LINE, IMAGE, VOLUME), 1)]
    forms += [(VOLUME[1:], amounts), (IMAGE, (-1, 2, 1, 3))]
    return [(lambda x, pad=pad: F.pad(x, pad, mode, **options), shape) for shape, pad in forms]


def applied_to(functions, *inputs):
    return [(function, *inputs) for function in functions]


def with_random_state(layer):
    for value in layer.state_dict().values():
        value.copy_(torch.rand(value.shape) + 0.5)
    return layer


def assign(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def spectrum(x):
    return torch.stft(x, 32, 8, window=torch.hann_window(32), return_complex=True)


ROWS = {
    "nn.ReflectionPad3d": lambda: [(nn.ReflectionPad3d(2), VOLUME), (nn.ReflectionPad3d((8, 8, 7, 7, 3, 3)), VOLUME)],
    "F.pad, reflect": lambda: pads("reflect"),
    "F.pad, replicate": lambda: pads("replicate"),
    "F.pad, circular": lambda: pads("circular"),
    "F.pad, constant": lambda: [
        *pads("constant"),
        *pads("constant", value=7.5)[2:],
        (lambda x: F.pad(x, (1, 2, 0, 1)), RANK_6),
    ],
    "nn.Conv1d": lambda: [
        (nn.Conv1d(4, 4, 7, padding=3), LINE),
        (weight_norm(nn.Conv1d(4, 4, 3, padding="same", dilation=2)), LINE),
    ],
    "nn.Conv2d": lambda: [(nn.Conv2d(4, 8, 3, 2, 1), IMAGE), (nn.Conv2d(4, 4, 3, padding=1, groups=4), IMAGE)],
    "nn.Conv3d": lambda: [
        (nn.Conv3d(4, 4, 3, padding=1, padding_mode="replicate"), VOLUME),
        (nn.Conv3d(4, 4, 3, padding=1, groups=4), VOLUME),
        (nn.Conv3d(4, 4, 3, padding=2, dilation=2), VOLUME),
        (nn.Conv3d(4, 4, (3, 7, 7), 2, (1, 3, 3)), VOLUME),
        (nn.Sequential(nn.ZeroPad3d((1, 1, 0, 1, 2, 0)), nn.Conv3d(4, 4, 3, (1, 2, 1))), VOLUME),
    ],
    "nn.ConvTranspose1d, 2d, 3d": lambda: [
        (nn.ConvTranspose1d(4, 4, 4, 3, 1, 2, groups=2, dilation=4), LINE),
        (nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=4), IMAGE),
        (nn.ConvTranspose3d(4, 2, 3, 2, 1, 1), VOLUME),
    ],
    "nn.BatchNorm1d, 2d, 3d": lambda: [
        (with_random_state(nn.BatchNorm1d(4, eps=0.5)), LINE),
        (nn.Sequential(nn.Conv2d(4, 4, 1), with_random_state(nn.BatchNorm2d(4))), IMAGE),
        (nn.BatchNorm3d(4), VOLUME),
    ],
    "nn.GroupNorm, nn.InstanceNorm3d": lambda: [
        (with_random_state(nn.GroupNorm(2, 4)), VOLUME),
        (nn.GroupNorm(2, 4), (2, 4, 6)),
        (nn.InstanceNorm3d(4, eps=0.5), VOLUME),
    ],
    "nn.LayerNorm, nn.RMSNorm, F.normalize": lambda: applied_to(
        [nn.LayerNorm((8, 9)), nn.RMSNorm(9), F.normalize], VOLUME
    ),
    "F.max_pool1d, 2d, 3d": lambda: [
        (nn.MaxPool1d(2, ceil_mode=True), (1, 4, 9)),
        (nn.MaxPool2d(3, 1, 1, 2), IMAGE),
        (nn.MaxPool3d(3, 2, 1), (2, *VOLUME[1:])),
        (nn.MaxPool2d(2, return_indices=True), RANKED[None, None]),
    ],
    "F.avg_pool1d, 2d, 3d": lambda: [
        (nn.AvgPool1d(2, ceil_mode=True), (1, 4, 9)),
        (nn.AvgPool2d(2, 2, 1, count_include_pad=False), IMAGE),
        (nn.AvgPool3d(3, 1, 1), VOLUME),
    ],
    "adaptive pooling": lambda: [
        (nn.AdaptiveAvgPool2d(3), IMAGE),
        *applied_to([nn.AdaptiveAvgPool3d(1), nn.AdaptiveMaxPool3d(3)], VOLUME),
    ],
    "F.interpolate, nearest": lambda: [
        (nn.Upsample((12, 5)), IMAGE),
        (nn.Upsample(scale_factor=1.5, mode="nearest-exact"), LINE),
        (nn.Upsample(scale_factor=2), VOLUME),
    ],
    "F.interpolate, linear and cubic": lambda: [
        (nn.Upsample(scale_factor=2, mode="linear"), LINE),
        *applied_to([nn.Upsample(scale_factor=1.7, mode=mode) for mode in ("bilinear", "bicubic")], IMAGE),
        (nn.Upsample(scale_factor=2, mode="trilinear"), VOLUME),
        (lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True), IMAGE),
    ],
    "F.fold, F.unfold, Tensor.unfold": lambda: [
        (nn.Fold((4, 4), 3, padding=1), (1, 18, 16)),
        *applied_to([nn.Unfold(2, dilation=2), lambda x: x.unfold(3, 4, 2)], IMAGE),
    ],
    "activations at rank 5": lambda: applied_to(
        [F.elu, F.selu, F.gelu, F.hardswish, F.softplus, F.mish, torch.tanh, nn.PReLU(4)], VOLUME
    ),
    "erf, asinh, log1p, pow": lambda: applied_to(
        [torch.erf, torch.asinh, lambda x: (x * x).log1p(), lambda x: 1.5**x], IMAGE
    ),
    "permute, softmax, matmul above rank 5": lambda: [
        (lambda x: x.view(1, 4, 2, 2, 4, 2, 3, 3).permute(0, 2, 4, 6, 1, 3, 5, 7).reshape(24, 48), VOLUME),
        (lambda x: x.softmax(1).mean((2, 4)), RANK_6),
        (lambda x, y: (x @ y).flatten(0, 3), RANK_6, (*RANK_6[:-2], 6, 3)),
    ],
    "repeat, roll, tril, stack": lambda: applied_to(
        [
            lambda x: x.repeat(1, 1, 2, 1, 1),
            lambda x: x.roll(3, 3),
            torch.tril,
            lambda x: torch.stack([x, -x], -1).flatten(-2),
        ],
        VOLUME,
    ),
    "indexing and assignment": lambda: [
        (lambda x, i, j: x[:, :, i, j], IMAGE, tensor([0, -1, 3]), tensor([5, 1, 1])),
        (lambda x, row: assign(x, (slice(None), 1), row * 3), (3, 4, 5), (3, 5)),
        (lambda x, i, rows: assign(x, i, rows * 3), (4, 5), tensor([2, -1]), (2, 5)),
    ],
    "scatter_add, index_add": lambda: [
        (lambda x, i, y: x.scatter_add(1, i, y), (2, 4), tensor([[0, 0, 3], [2, 1, 2]]), (2, 3)),
        (lambda x, i, y: x.index_add(0, i, y), (4, 3), tensor([1, 1, 3]), (3, 3)),
    ],
    "sum, std, norm, logsumexp": lambda: applied_to(
        [lambda x: x.abs().sum(), lambda x: x.std(-1), lambda x: x.norm(dim=1), lambda x: x.logsumexp(1)], IMAGE
    ),
    "sort, topk, median, cummax": lambda: applied_to(
        [lambda x: x.sort(0), lambda x: x.topk(2), lambda x: x.median(1), lambda x: x.cummax(1)], RANKED
    ),
    "masks and logic": lambda: applied_to(
        [lambda x: x.masked_fill(~(x > 6.5), 0.0), lambda x: (x > 6.5).any(1), lambda x: x.argmin(1) + 1], RANKED
    ),
    "casts between float and integer": lambda: applied_to(
        [lambda x: x.long().float(), lambda x: x - x.long()], FRACTIONS
    ),
    "F.scaled_dot_product_attention": lambda: [
        (lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), IMAGE)
    ],
    "stft, istft, fft": lambda: [
        (lambda x: spectrum(x).abs() ** 2, (1, 128)),
        (lambda x: torch.istft(spectrum(x) * 0.5, 32, 8, window=torch.hann_window(32)), (1, 128)),
        (lambda x: torch.view_as_real(torch.fft.rfft2(x)), (2, 5, 6)),
    ],
}
# The HTP casts a quantized tensor's stored integers, so these casts run on the CPU.
