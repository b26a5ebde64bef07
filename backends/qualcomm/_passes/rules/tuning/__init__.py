"""Cheaper forms, by the compiler's estimate for HTP v73 and v81. Without them a model is as whole and as right."""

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
    masks,
    moves,
    outputs,
    products,
    rank,
    signals,
    slow_kernels,
    stem,
    substitution,
    tokens,
    volumes,
)
