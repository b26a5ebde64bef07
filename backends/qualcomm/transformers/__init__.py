"""Models of Hugging Face's libraries: by their names, for text generation, and through transformers' exporters."""

import importlib.util

from ..errors import QnnPassesError
from ..support.native_log import capture_logs

if not importlib.util.find_spec("transformers"):
    raise QnnPassesError("This needs transformers: pip install 'executorch-qnn-passes[transformers]'.")

with capture_logs():  # torchao warns when transformers imports it
    from .generation import lower_for_generation
    from .pretrained import lower_pretrained

try:
    from .exporter import QnnConfig, QnnExporter
except ImportError as error:  # the rest works without that young interface
    _why = f"This transformers lacks the exporter interface that is needed ({error}). Install transformers 5.27."

    def __getattr__(name: str) -> None:
        raise QnnPassesError(_why) if name in __all__ else AttributeError(name)


__all__ = ["QnnConfig", "QnnExporter", "lower_for_generation", "lower_pretrained"]
