"""Forms that the HTP takes and gets wrong. Each rule can go once its faults are gone upstream."""

from . import (
    activation,
    arithmetic,
    broadcast,
    cleanup,
    conv_padding,
    depthwise,
    dtypes,
    group_norm,
    infinity,
    large_kernels,
    linear,
    movement,
    norm,
    operand_order,
    pad,
    sums,
    transposed,
    views,
    windows,
)
