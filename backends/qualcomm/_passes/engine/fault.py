"""A form that stock ExecuTorch or QNN's compiler accepts and then gets wrong."""

from collections.abc import Callable
from dataclasses import dataclass

from ..hardware import ARCHITECTURES, KNOWN_QNN_VERSIONS, Hardware
from ..precision import EVERY_PRECISION
from .call import Call


@dataclass(frozen=True)
class Fault:
    """`reproducer` is Python: assignments make the inputs, and the last expression is the model.

    It fails in the first of `precisions`. `when` picks the calls that have the fault, where its rule takes more.
    """

    description: str
    reproducer: str
    precisions: tuple[str, ...] = EVERY_PRECISION
    architectures: tuple[int, ...] = ARCHITECTURES
    qnn_versions: tuple[str, ...] = KNOWN_QNN_VERSIONS
    when: Callable[[Call], object] | None = None

    def is_on(self, hardware: Hardware) -> bool:
        on_chip = not {hardware.arch, *hardware.newer}.isdisjoint(self.architectures)
        listed = on_chip and hardware.qnn_version in self.qnn_versions
        return listed or not hardware.is_known

    def affects(self, call: Call) -> bool:
        in_scope = call.precision.is_among(self.precisions) and self.is_on(call.hardware)
        return in_scope and (self.when is None or bool(self.when(call)))
