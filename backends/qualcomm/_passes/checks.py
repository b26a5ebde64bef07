"""Checks that several families of rules share."""

from .call import Call
from .ops import CONVOLUTIONS, ELEMENTWISE, TRANSPOSED_CONVOLUTIONS, aten

_KEEP_LAYOUT = ELEMENTWISE | {aten.cat.default, aten.slice.Tensor, aten.pad.default, aten.flip.default, aten.mean.dim, aten.prelu.default}
_NEAR = 64  # calls looked at, which keeps a sweep linear


def is_integer(call: Call) -> bool:
    return not call.x.is_floating_point() and not call.x.is_complex()


def only_first_output(call: Call) -> bool:
    return not isinstance(call.out, list | tuple) or not any(map(call.uses_output, range(1, len(call.out))))


def is_channels_last(call: Call) -> bool:
    """Whether stock's layout pass is likely to hold this value channels-last. It decides cost, never correctness."""
    queue, seen = [call], {call.node}
    for each in queue:
        for other in [*each.producers, *each.consumers]:
            if other is None or other.node in seen or other.rank != call.rank:
                continue
            seen.add(other.node)
            if other.op in CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS or other.op is aten.group_norm.default:
                return True
            if other.op is aten.permute.default and other[1] == [0, call.rank - 1, *range(1, call.rank - 1)]:
                return True
            if other.op in _KEEP_LAYOUT and len(queue) < _NEAR:
                queue.append(other)
    return False
