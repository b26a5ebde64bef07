"""Many spellings become one, so that other rules need to know only that one. None of this is reported."""

from . import activation, arithmetic, canonical, cleanup, conv, layers, logic, written_out
