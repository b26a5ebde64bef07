"""Cheaper forms, by the compiler's estimate for HTP v73 and v81. Without them a model is as whole and as right."""

from . import arithmetic, conv, conv_padding, layout, products, rank, signals, substitution
