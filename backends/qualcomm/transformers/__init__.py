"""Models of Hugging Face's transformers: its exporter interface, and text generation on the HTP."""

import importlib.util

from ..errors import QnnPassesError

if not importlib.util.find_spec("transformers"):
    raise QnnPassesError("This needs transformers: pip install 'executorch-qnn-passes[transformers]'.")

from .exporter import QnnConfig, QnnExporter
from .generation import lower_for_generation

__all__ = ["QnnConfig", "QnnExporter", "lower_for_generation"]
