"""Ranks, types and constants, brought to those that the HTP takes."""

from . import (
    attention,
    axes,
    blocks,
    complex,
    constants,
    dtypes,
    fast_memory,
    float_islands,
    integers,
    logic,
    periodic,
    rank,
    routing,
    segment_sums,
    state,
    storage_types,
    whole_numbers,
)
