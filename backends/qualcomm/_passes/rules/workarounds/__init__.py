"""Forms that the HTP takes and gets wrong. Each rule can go once its faults are gone upstream."""

from . import (
    activation,
    arithmetic,
    cleanup,
    conv_padding,
    depthwise,
    dtypes,
    infinity,
    linear,
    movement,
    norm,
    pad,
    sums,
    transposed,
    views,
    windows,
)
