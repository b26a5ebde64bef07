"""Where a node came from in the user's model. The record lives in `meta["custom"]`, which survives retracing."""

import re
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from .internals import aten_op

_KEY = "qnn_passes"
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n(?!\s*File ")[ \t]*(.*))?')
_TORCH = str(Path(torch.__file__).parent)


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
    op = aten_op(node.target)
    return str(op) if op else getattr(node.target, "__name__", str(node.target))


def record(node: Node) -> dict[str, Any]:
    return node.meta.get("custom", {}).get(_KEY) or {"node": node.name, "op": op_name(node)}


def stamp(node: Node, /, **changes: Any) -> None:
    node.meta["custom"] = {**node.meta.get("custom", {}), _KEY: record(node) | changes}


def inherit(node: Node, old: Node, rule: str | None = None) -> None:
    """Gives a new node the provenance of the one it replaces.

    `source_fn_stack` is left behind: stock passes would take the pieces for the operator that they came from.
    """
    node.meta.update(
        {key: old.meta[key] for key in ("stack_trace", "nn_module_stack", "debug_handle", "custom") if key in old.meta}
    )
    rules = list(dict.fromkeys([*rules_of(old), *([rule] if rule else [])]))
    stamp(node, **record(old) | {"rules": rules})


def rules_of(node: Node) -> list[str]:
    return record(node).get("rules", [])


def is_kept_on_cpu(node: Node) -> bool:
    return bool(record(node).get("cpu"))


def module_paths(node: Node) -> list[str]:
    """From the outermost module to the innermost."""
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values()]


def origin_of(node: Node) -> Origin:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    libraries = _TORCH, sysconfig.get_path("stdlib") + "/contextlib", "<"
    outside_torch = [frame for frame in frames if not frame[0].startswith(libraries)]
    file, line, code = (outside_torch or [("", 0, "")])[-1]
    found = record(node)
    return Origin(found["node"], found["op"], (module_paths(node) or [""])[-1], file, int(line), code.strip())
