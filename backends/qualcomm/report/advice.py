"""QNN's refusals in plain words, and what to try."""

import re

from .._passes.engine.driver import KNOWN_FAULT
from .._passes.plan import REPAIRED
from ..backend.placement import Placement
from ..backend.refusals import KEPT, NO_BUILDER

_OWN_RULE = "Write that line with other operators, or give it a rule of your own (extra_rules=, --extra-rules)."
# Pattern in the reason, plain words, what to try.
_KNOWN = [
    (re.escape(KEPT), None, "Take it out of keep_on_cpu to move it back."),
    (REPAIRED, None, "Please report it: `save_reproducer` (--reproducer) writes a script with none of your weights."),
    (KNOWN_FAULT, None, "The rule's reason says what would let it apply. docs/faults.md lists the forms."),
    (re.escape(NO_BUILDER), "the HTP backend has no such operator", _OWN_RULE),
    (r"incorrect Rank (\d+)", r"the HTP does not take this operator at rank \1", "Reshape to rank 4 around it."),
    (
        r"(?i)datatype|data type",
        "the HTP does not take these element types here",
        "Compute in float32, and index with int32.",
    ),
    (r"casts the stored integers", None, "Select with torch.where instead of casting, or lower in fp16."),
    (r"no complex", None, "Pass real and imaginary parts in and out (torch.view_as_real), and use float32."),
    (r"no float64", None, "Pass float32 in and out."),
    (r"control flow", None, "Compute both branches and select with torch.where, and keep shapes static."),
    (r"depends on no input", None, "Store the value in a buffer."),
    (r"(?i)incorrect value|expected", "the HTP does not take one of its arguments", _OWN_RULE),
]


def explain_refusal(placement: Placement, declined: dict[str, str]) -> tuple[str, str]:
    """The reason and the way out. `declined` has the rules that would have helped, and why they did not."""
    reason, advice = placement.reason or "", _OWN_RULE
    for pattern, plain, way_out in _KNOWN:
        if found := re.search(pattern, reason):
            quote = reason.removeprefix("QNN refused it: ")
            reason, advice = (
                (found.expand(plain) + (f' (QNN: "{quote}")' if quote != reason else "") if plain else reason),
                way_out,
            )
            break
    if any("[u" in shape or " u" in shape for shape in placement.inputs + placement.outputs):
        reason, advice = (
            "its shape depends on the data, and the HTP needs static shapes",
            "Keep the full shape and mask with torch.where.",
        )
    return reason + "".join(f"; rule {name} declined: {why}" for name, why in declined.items()), advice
