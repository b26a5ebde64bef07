"""Every rewrite, one family to a file. Within a stage, rules are tried in the order of these imports."""

# isort: off
from . import constants, pad, complex, canonical, dtypes, movement, indexing, scatter
from . import conv, conv_padding, depthwise, transposed, pooling, resize, sampling, norm, linear, attention
from . import reduction, scan, ordering, arithmetic, logic, activation, transcendental, spectral
from . import rank, decompose, integers, cleanup
