"""Every rewrite, one family to a file. Within a stage, rules are tried in the order of these imports."""

# isort: off
from . import constants, pad, complex, canonical, dtypes, movement, indexing, scatter, conv, pooling, resize, sampling
from . import norm, linear, attention, reduction, scan, ordering, arithmetic, logic, activation, transcendental, spectral
from . import rank, decompose, integers, cleanup

__all__ = [
    *("activation", "arithmetic", "attention", "canonical", "cleanup", "complex", "constants", "conv", "decompose", "dtypes"),
    *("indexing", "integers", "linear", "logic", "movement", "norm", "ordering", "pad", "pooling", "rank", "reduction", "resize"),
    *("sampling", "scan", "scatter", "spectral", "transcendental"),
]
