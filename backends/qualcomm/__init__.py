"""Whole PyTorch models on the Snapdragon NPU: a plugin for ExecuTorch's Qualcomm backend."""

from typing import TYPE_CHECKING, Any

from . import sdk
from .errors import QnnPassesError
from .support.host import root_logger_kept
from .support.native_log import capture_logs

with root_logger_kept(), capture_logs():  # torch and QNN greet on import, and stock sets up logging
    _has_sdk = isinstance(sdk.activate(), sdk.Sdk)

    from ._passes.decompose_pad import DecomposePad
    from ._passes.engine.rule import Decline, rule
    from ._passes.rewriting import rewrite
    from .capture.prefix import up_to

    if _has_sdk or TYPE_CHECKING:
        from .api import check, lower, verify
        from .backend.partitioner import Partitioner
        from .lowered import Lowered
        from .quantization.quantizer import Quantizer
        from .runtime import Adb, AiHub
        from .runtime.session import load

if not _has_sdk and not TYPE_CHECKING:

    class _NeedsSdk:
        """Stands in for each name that needs QNN, so that importing it works and using it says what is missing."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            sdk.require()

    Adb = AiHub = Lowered = Partitioner = Quantizer = check = load = lower = verify = _NeedsSdk

__all__ = ["Decline", "DecomposePad", "QnnPassesError", "capture_logs", "rewrite", "rule", "up_to"]
__all__ += ["Adb", "AiHub", "Lowered", "Partitioner", "Quantizer", "check", "load", "lower", "verify"]  # need QNN
