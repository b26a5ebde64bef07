"""What is known of a node: where it came from in the user's model, and what the stages have decided for it."""

import re
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .internals import aten_op

_KEY = "qnn_passes"
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n(?!\s*File ")[ \t]*(.*))?')
_PROVENANCE = "stack_trace", "nn_module_stack", "debug_handle", "custom"
_TORCH = str(Path(torch.__file__).parent)
# The models of torchvision are not among them.
_LIBRARIES = f"{_TORCH}/", f"{_TORCH}ao/", f"{_TORCH}vision/ops/", sysconfig.get_path("stdlib") + "/contextlib", "<"


@dataclass(frozen=True)
class Origin:
    """An operator of the user's model, before any rule."""

    node: str
    op: str
    module: str
    file: str
    line: int
    code: str

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        return f"{self.op}{module}" + (f" at {self.file}:{self.line}" if self.file else "")


def op_name(node: Node) -> str:
    """Returns the name of the node's operator, such as "aten.add.Tensor", in either dialect."""
    op = aten_op(node.target)
    return str(op) if op else getattr(node.target, "__name__", str(node.target))


class NodeRecord(NamedTuple):
    """Everything that the stages write on a node.

    It lives in `meta["custom"]`, which survives retracing, as plain data, which `torch.export.save` can write.
    """

    node: str  # the name of the user's operator that it stands for
    op: str
    rules: Sequence[str] = ()  # that made it
    precision: str = ""
    repairs: Sequence[str] = ()  # the actions that the plan names for it
    tuned: Mapping[str, bool] = MappingProxyType({})  # whether to apply a tuning rule, where the plan says so
    cpu: bool = False
    refusal: Sequence[str] = ()  # the reason for the CPU, and the advice
    searched: bool = False  # for patterns, which must not meet the pieces that rules make
    rewritten_for: Sequence[int] = ()  # HTP architectures, once the Quantizer has applied all rules
    kept_whole: str = ""  # its name in edge dialect, if ExecuTorch did not decompose it
    widens_index: bool = False
    adds_half_step: bool = False  # to the result of a kernel that rounds down
    has_other_basis: bool = False  # quantization has scaled or turned its channels
    has_added_tokens: bool = False  # after those of the user's operator
    delegated: bool = False


def record(node: Node) -> NodeRecord:
    """Returns the node's record, or a fresh one if it has none."""
    stored = node.meta.get("custom", {}).get(_KEY)
    return NodeRecord(**stored) if stored else NodeRecord(node.name, op_name(node))


def stamp(node: Node, /, **changes: Any) -> None:
    """Changes fields of the node's record."""
    _store(node, record(node)._replace(**changes))


def _store(node: Node, entry: NodeRecord) -> None:
    defaults = NodeRecord._field_defaults
    fields = {name: value for name, value in entry._asdict().items() if name not in defaults or value != defaults[name]}
    node.meta["custom"] = {**node.meta.get("custom", {}), _KEY: fields}


def inherit(node: Node, old: Node, rule: str | None = None) -> None:
    """Gives a new node the provenance of the one it replaces.

    `source_fn_stack` is left behind: stock passes would take the pieces for the operator that they came from.
    """
    node.meta.update({key: old.meta[key] for key in _PROVENANCE if key in old.meta})
    entry = record(old)
    _store(node, entry._replace(rules=[*entry.rules, rule]) if rule and rule not in entry.rules else entry)


def rules_of(node: Node) -> Sequence[str]:
    """Returns the names of the rules that made the node."""
    return record(node).rules


def is_kept_on_cpu(node: Node) -> bool:
    """Whether the user, a rule or repair has placed the node on the CPU."""
    return record(node).cpu


def module_paths(node: Node) -> list[str]:
    """Returns the paths of the modules around the node, from the outermost to the innermost."""
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values()]


def is_of_torch(file: str) -> bool:
    """Whether a file holds PyTorch's operators and layers, and so is no place to send a user to."""
    return file.startswith(_LIBRARIES)


def origin_of(node: Node) -> Origin:
    """Returns the operator of the user's model that the node stands for, with its source line."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside_torch = [frame for frame in frames if not is_of_torch(frame[0])]
    file, line, code = (outside_torch or [("", 0, "")])[-1]
    found = record(node)
    return Origin(found.node, found.op, (module_paths(node) or [""])[-1], file, int(line), code.strip())
