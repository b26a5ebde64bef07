"""Cheaper forms, by the compiler's estimate for HTP v73 and v81. Without them a model is as whole and as right.

These forms have no rule, as they gain little or nothing by that estimate: a projection for each head of a short
sequence in fp16, one Transpose for the keys of all heads, MatMul's own `transpose_in1`, tiles of a long sequence, the
tokens of a plain transformer in rows in fp16, a norm's affine part in the next weights, a patch embedding as a linear
layer, and two Transposes in place of MobileViT's three.
"""

from . import (
    arithmetic,
    axis_order,
    branches,
    conv,
    conv_padding,
    fused_layers,
    fused_silu,
    heads,
    layout,
    long_kernels,
    masks,
    moves,
    outputs,
    products,
    rank,
    rotary,
    signals,
    slow_kernels,
    stem,
    substitution,
    tokens,
    volumes,
)
