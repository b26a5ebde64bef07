"""Places where a .pte runs: the simulator, ONNX Runtime, a phone on adb, or Qualcomm AI Hub."""

from ..errors import QnnPassesError, unknown_name
from .adb import Adb
from .ai_hub import AiHub
from .onnx_runtime import OnnxRuntime
from .reference import REFERENCE
from .simulator import Simulator
from .target import Target


def is_reference(target: str | Target) -> bool:
    """Whether the target is "reference", which runs the rewritten model in PyTorch."""
    return isinstance(target, str) and target.strip().lower() == REFERENCE


def resolve(target: str | Target, timeout: float = Simulator.timeout, verbose: bool = False) -> Target:
    """Returns the Target for "simulator", "onnxruntime", "adb", "adb:SERIAL" or "aihub:DEVICE".

    `timeout` and `verbose` apply to the first two.
    """
    if isinstance(target, Target):
        return target
    kind, _, detail = (part.strip() for part in str(target).partition(":"))
    if kind.lower() == "simulator" and not detail:
        return Simulator(timeout, verbose)
    if kind.lower().replace(" ", "") == OnnxRuntime.name and not detail:
        return OnnxRuntime(timeout, verbose)
    if kind.lower() == "adb":
        return Adb(detail or None)
    if kind.lower() == "aihub" and detail:
        return AiHub(detail)
    if is_reference(target):
        raise QnnPassesError("A .pte does not hold the model in PyTorch. Only the result of `lower` has that target.")
    raise unknown_name(
        "target", target, ["simulator", REFERENCE, OnnxRuntime.name, "adb", "adb:SERIAL", "aihub:DEVICE"]
    )
