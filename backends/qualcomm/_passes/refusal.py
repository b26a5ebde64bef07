"""Why an operator stays on the CPU, and what its user can do about it."""

from typing import NamedTuple

from torch.fx import Node

from . import origin


class Refusal(NamedTuple):
    """The reason why an operator stays on the CPU, and the advice that the report gives."""

    reason: str
    advice: str = "Write that line with other operators, or give it a rule of your own (extra_rules=, --extra-rules)."


KNOWN_FAULT = Refusal(
    "the HTP gets this form wrong", "The rule's reason says what would let it apply. docs/faults.md lists the forms."
)
NO_HTP_FORM = Refusal("the HTP cannot run it as it is")
REPAIRED = Refusal(
    "repair moved it to the CPU, as no form of it was right on the HTP",
    "Please report it: `save_reproducer` (--reproducer) writes a script with none of your weights.",
)


def refusal_of(node: Node) -> Refusal | None:
    """Returns the refusal that an earlier stage wrote on the node."""
    return Refusal(*fields) if (fields := origin.record(node).refusal) else None
