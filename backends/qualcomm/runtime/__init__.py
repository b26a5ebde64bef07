"""Places where a .pte runs: the simulator, a phone on adb, or Qualcomm AI Hub."""

from ..errors import unknown_name
from .adb import Adb
from .ai_hub import AiHub
from .simulator import Simulator
from .target import Target


def resolve(target: str | Target) -> Target:
    """From "simulator", "adb", "adb:SERIAL" or "aihub:DEVICE"."""
    if isinstance(target, Target):
        return target
    kind, _, detail = (each.strip() for each in str(target).partition(":"))
    if kind.lower() == "simulator" and not detail:
        return Simulator()
    if kind.lower() == "adb":
        return Adb(detail or None)
    if kind.lower() == "aihub" and detail:
        return AiHub(detail)
    raise unknown_name("target", target, ["simulator", "adb", "adb:SERIAL", "aihub:DEVICE"])
