"""Makes the plan of each method, from what the user typed and from a stored plan."""

import json
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.fx import Graph

from .._passes import origin
from .._passes.plan import FORMAT_VERSION, Plan, Repair, fingerprint, make_plan, modules_around
from .._passes.repairs import ACTIONS
from ..capture.methods import Methods
from ..errors import QnnPassesError, first_line, unknown_name
from .options import precision_name

StoredPlan = Plan | Mapping[str, Any] | str | os.PathLike[str]
_OPTIONS = {"soc", "rules", "skip", "strategy", "htp_options", "vtcm_mb", "shared_buffer", "share_weights", "contexts"}
_OPTIONS |= {"input_format", "output_format"}
_WAY_OUT = "Give `lowered.plan`, the text of its `to_json()`, or a file with that text."


def read_plan(given: StoredPlan) -> Plan:
    if isinstance(given, Plan):
        return given
    try:
        if not isinstance(given, Mapping):
            is_text = isinstance(given, str) and given.lstrip().startswith("{")
            given = json.loads(str(given) if is_text else Path(given).expanduser().read_bytes())
        data: dict[str, Any] = {**given}
        if (version := data.pop("version")) != FORMAT_VERSION:
            raise QnnPassesError(
                f"The plan has version {version!r}, and this release reads {FORMAT_VERSION}. Upgrade qnn_passes."
            )
        repairs = [
            Repair(**each | {key: _names(each.get(key, [])) for key in ("nodes", "region")})
            for each in data.pop("repairs", [])
        ]
        methods = {name: read_plan({**each, "version": version}) for name, each in data.pop("methods", {}).items()}
        plan = Plan(methods=methods, repairs=tuple(repairs), keep_on_cpu=_names(data.pop("keep_on_cpu", [])), **data)
        if unknown := set(plan.options.keys()) - _OPTIONS:
            raise KeyError(unknown.pop())
        precisions, modules = (
            {name: precision_name(each) for name, each in table.items()} for table in (plan.precisions, plan.modules)
        )
        if not all(type(each) is bool for own in plan.tuned.values() for each in own.values()):
            raise TypeError("`tuned` holds other values than true and false")
        held_out = tuple(map(operator.index, plan.held_out))
    except OSError as error:
        raise QnnPassesError(f"Cannot read the plan {given}: {error.strerror}. {_WAY_OUT}") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise QnnPassesError(f"That is not a whole plan ({first_line(error)}). {_WAY_OUT}") from None
    return replace(
        plan, precision=precision_name(plan.precision), precisions=precisions, modules=modules, held_out=held_out
    )


def _names(values: Any) -> tuple[str, ...]:
    if not isinstance(values, list | tuple) or not all(isinstance(each, str) for each in values):
        raise TypeError(f"{values!r} is not a list of names")
    return tuple(values)


def make_plans(
    methods: Methods,
    stored: Plan | None,
    precision: str,
    modules: Mapping[str, str],
    keep_on_cpu: Sequence[str],
    options: Mapping[str, Any],
) -> list[Plan]:
    given = {next(iter(methods)): stored, **stored.methods} if stored else dict.fromkeys(methods, Plan())
    if given.keys() != methods.keys():
        raise QnnPassesError("The plan was made for other methods or shapes. Leave it out.")
    graphs, plans = [each.program.graph for each in methods.values()], []
    everywhere = [node for graph in graphs for node in graph.nodes]
    for graph, old in zip(graphs, map(given.__getitem__, methods), strict=True):
        if stored:
            _check_plan(old, graph)
        made = make_plan(graph, precision, {**old.modules, **modules}, [*old.keep_on_cpu, *keep_on_cpu], everywhere)
        precisions = _outside(old, graph, modules)
        plans.append(
            replace(
                made,
                precisions=precisions,
                repairs=old.repairs,
                options=options,
                held_out=old.held_out,
                tuned=old.tuned,
            )
        )
    return plans


def _outside(stored: Plan, graph: Graph, modules: Mapping[str, str]) -> dict[str, str]:
    """The stored precisions of single nodes, except in the modules that the call names."""
    inside = {
        origin.record(node)["node"] for node in graph.nodes if not modules.keys().isdisjoint(modules_around(node))
    }
    return {name: each for name, each in stored.precisions.items() if name not in inside}


def _check_plan(plan: Plan, graph: Graph) -> None:
    if plan.model != fingerprint(graph):
        raise QnnPassesError(
            "The plan was made for another model, or for other input shapes. Leave it out, and lower with repair=True "
            "or precision='auto' to make one for this model."
        )
    nodes = {origin.record(node)["node"] for node in graph.nodes}
    for repair in plan.repairs:
        if repair.action not in list(ACTIONS):
            raise unknown_name("action in the plan", repair.action, ACTIONS)
    for name in [*plan.precisions, *plan.tuned, *(name for repair in plan.repairs for name in repair.nodes)]:
        if name not in nodes:
            raise unknown_name("node in the plan", name, nodes, "`report.operators` names the model's nodes.")
