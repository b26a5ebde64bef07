"""The first plan of a lowering, from what the user typed and from a stored plan."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch.fx import Graph

from .._passes import origin
from .._passes.plan import Plan, fingerprint, make_plan, modules_around
from .._passes.precision import A16W8, FLOAT, Precision
from .._passes.repairs import ACTIONS
from ..capture.program import Program
from ..config import Config, FileOptions
from ..errors import QnnPassesError, first_line, unknown_name
from ..support.documents import VERSION, adapter, first_problem
from .chips import Chips, hardware_of

StoredPlan = Plan | Mapping[str, Any] | str | os.PathLike[str]
AUTO = "auto"
_WAY_OUT = "Give `lowered.plan`, the text of its `to_json()`, or a file with that text."


def read_plan(given: StoredPlan) -> Plan:
    """Reads a plan from its JSON, as text, a mapping or a file."""
    if isinstance(given, Plan):
        return given
    try:
        if not isinstance(given, Mapping):
            is_text = isinstance(given, str) and given.lstrip("\ufeff \t\r\n").startswith("{")
            given = json.loads(str(given).encode() if is_text else Path(given).expanduser().read_bytes())
        data: dict[str, Any] = {**given}
        if (version := data.pop("version")) != VERSION:
            raise QnnPassesError(f"The plan has version {version!r}, and this release reads 1. Upgrade qnn_passes.")
        plan = adapter(Plan).validate_json(json.dumps(data), strict=True)
        FileOptions(**plan.options)
        return plan
    except OSError as error:
        raise QnnPassesError(f"Cannot read the plan {given}: {error.strerror}. {_WAY_OUT}") from None
    except (ValueError, TypeError, KeyError) as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else first_line(error)
        raise QnnPassesError(f"That is not a whole plan ({problem}). {_WAY_OUT}") from None


def precision_map(typed: object, default: Precision = FLOAT) -> tuple[Precision | None, dict[str, Precision]]:
    """The precision of the whole, which is None for "auto", and the exceptions by module path."""
    table = {str(path).strip(): name for path, name in (typed if isinstance(typed, Mapping) else {"": typed}).items()}
    whole = default if (whole := table.pop("", None)) is None else whole
    if any(str(name).strip().lower() == AUTO for name in table.values()):
        raise QnnPassesError("'auto' is for the whole model. Name the modules to leave: {'': 'auto', 'head': 'fp16'}.")
    modules = {path: Precision.parse(name) for path, name in table.items()}
    return None if str(whole).strip().lower() == AUTO else Precision.parse(whole, [AUTO]), modules


def is_auto(config: Config) -> bool:
    """Whether the search is to choose the precisions."""
    return precision_map(config.precision)[0] is None


def first_plan(program: Program, config: Config, stored: Plan | None) -> Plan:
    """Returns the plan to start from. What the user typed overrides the stored plan."""
    _, *others = program.methods
    plan = stored or Plan(methods=dict.fromkeys(others, Plan()))
    if plan.methods.keys() != set(others):
        raise QnnPassesError("The plan was made for other methods or shapes. Leave it out.")
    everywhere = [node for exported in program.exported.values() for node in exported.graph.nodes]
    for name, exported in program.exported.items():
        old, graph = plan.of(name), exported.graph
        if stored:
            _check_plan(old, graph)
        whole, modules = precision_map(config.precision, FLOAT if program.is_quantized else old.precision)
        kept = [*old.keep_on_cpu, *config.keep_on_cpu]
        new = make_plan(graph, whole or A16W8, {**old.modules, **modules}, kept, everywhere)
        new = replace(new, precisions=_outside(old, graph, modules), repairs=old.repairs, tuned=old.tuned)
        plan = plan.with_method(name, new)
    if not hardware_of(soc := Chips.of(config).weakest).has_fp16 and not plan.widest.is_quantized:
        raise QnnPassesError(f"The HTP of {soc} has no fp16. Quantize all of it: precision='16a8w', '8a8w' or 'auto'.")
    return replace(plan, options=config.model_dump(include=set(FileOptions.model_fields)))


def _outside(stored: Plan, graph: Graph, modules: Mapping[str, str]) -> dict[str, Precision]:
    """The stored precisions of single nodes, except in the modules that the call names."""
    inside = {origin.record(node).node for node in graph.nodes if not modules.keys().isdisjoint(modules_around(node))}
    return {name: precision for name, precision in stored.precisions.items() if name not in inside}


def _check_plan(plan: Plan, graph: Graph) -> None:
    if plan.model != fingerprint(graph):
        raise QnnPassesError("The plan was made for another model, or for other input shapes. Leave it out.")
    nodes = {origin.record(node).node for node in graph.nodes}
    for repair in plan.repairs:
        if repair.action not in ACTIONS:
            raise unknown_name("action in the plan", repair.action, ACTIONS)
    for name in [*plan.precisions, *plan.tuned, *(name for repair in plan.repairs for name in repair.nodes)]:
        if name not in nodes:
            raise unknown_name("node in the plan", name, nodes, "`report.operators` names the model's nodes.")
