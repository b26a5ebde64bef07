"""The number formats of activations and weights."""

import math
import operator
from collections.abc import Iterable
from typing import Any

from pydantic_core import core_schema
from torch.fx import Node

from ..errors import unknown_name
from . import origin
from .qdq import is_dequantize, is_encoding, is_quantize

NAMES = ("fp16", "fp16a8w", "16a16w", "16a8w", "16a4w", "16a4w_block", "16a2w", "8a8w", "8a4w")
# The HTP picks its kernels by the activations, so each of these names stands for every width of integer weights.
FP16 = ("fp16", "fp16a8w")
INT16 = ("16a8w",)
INT8 = ("8a8w",)
QUANTIZED = INT16 + INT8
EVERY_PRECISION = FP16 + QUANTIZED
_BLOCK = 32  # the HTP is wrong with 16, and with 64 its simulator crashes on layers of 448 to 576 inputs


class Precision(str):
    """A name such as "fp16", "16a8w" or "fp16a8w", and what it stands for."""

    @classmethod
    def parse(cls, typed: object, others: Iterable[str] = ()) -> "Precision":
        """Reads a name in any letter case, or stock's QuantDtype. An error also suggests the names in `others`."""
        if (name := str(getattr(typed, "name", typed)).strip().lower().removeprefix("use_")) not in NAMES:
            raise unknown_name("precision", typed, [*NAMES, *others])
        return cls(name)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> Any:
        return core_schema.no_info_after_validator_function(cls.parse, core_schema.str_schema())

    @property
    def is_quantized(self) -> bool:
        """Whether activations are integers."""
        return not self.startswith("fp16")

    @property
    def has_blocks(self) -> bool:
        """Whether weights have a scale for each block of inputs."""
        return self.endswith("_block")

    @property
    def activation_bits(self) -> int | None:
        """The width of activations: None for fp16, and 0 for integers of unknown width."""
        return (int(self.partition("a")[0]) if self[:1].isdigit() else 0) if self.is_quantized else None

    @property
    def weight_bits(self) -> int | None:
        """The width of weights: None for fp16, and for integers of unknown width."""
        return None if self in (FLOAT, ANY_QUANTIZED) else int(self.partition("a")[2].partition("w")[0])

    @property
    def width(self) -> tuple[float, float]:
        """A key that sorts from the fewest bits to fp16."""
        return 0 if self == ANY_QUANTIZED else self.activation_bits or math.inf, self.weight_bits or math.inf

    def is_among(self, group: tuple[str, ...]) -> bool:
        """Whether its activations have the format of any precision in the group."""
        names = QUANTIZED if self == ANY_QUANTIZED else [self]
        return any(name.partition("a")[:2] == member.partition("a")[:2] for name in names for member in group)


FLOAT, A8W8, A16W8, A16W16 = map(Precision, ("fp16", "8a8w", "16a8w", "16a16w"))
ANY_QUANTIZED = Precision("quantized")  # integer activations of a width that is not known
by_width = operator.attrgetter("width")


def block_of(inputs: int) -> int | None:
    """How many of a layer's inputs share a scale in a precision with blocks."""
    return _BLOCK if inputs % _BLOCK == 0 and inputs > _BLOCK else None


def read_precision(nodes: Iterable[Node]) -> Precision:
    """Returns the precision that the Q and DQ nodes among `nodes` stand for."""
    activations, weights = list[int](), list[int]()
    for node in filter(is_encoding, nodes):
        bounds = [argument for argument in node.args[1:] if isinstance(argument, int)][-2:]
        if len(bounds) == 2 and (width := (bounds[1] - bounds[0]).bit_length()) <= 16:
            stored = is_dequantize(node) and node.all_input_nodes[0].op != "call_function"
            (weights if stored else activations).append(width)
    if not activations and not weights:
        return FLOAT
    width_name = (16 if max(activations) > 8 else 8) if activations else "fp16"
    return Precision(f"{width_name}a{min(weights, default=8)}w")


def encoded_precision(node: Node) -> Precision:
    """Returns the precision of one operator in a graph that is already quantized."""
    return read_precision([*filter(is_dequantize, node.all_input_nodes), *filter(is_quantize, node.users)])


def planned_precision(node: Node) -> Precision:
    """Returns the precision that the plan wrote on the node. It is empty where no plan has been applied."""
    owner = node.all_input_nodes[0] if node.target is operator.getitem else node
    return Precision(origin.record(owner).precision)
