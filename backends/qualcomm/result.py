"""The outcome of a lowering, and its entry in the cache."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import GraphModule

from . import sdk
from ._passes.exported_programs import stored_tensors
from ._passes.origin import module_paths, origin_of
from ._passes.plan import Plan
from .backend.compiler import Compiled
from .capture.inputs import parameters_of
from .capture.samples import digest
from .cost.latency import fits
from .errors import QnnPassesError
from .pipeline import Evaluator
from .report.assemble import make_report
from .report.report import Report
from .support.cache import Cache, source_digest
from .support.documents import adapter
from .verification.verdict import Verification


@dataclass(frozen=True)
class Result:
    """Everything that `lower` returns beside the file. `verdict` is None if none was asked for."""

    plan: Plan
    report: Report
    verdict: Verification | None
    log: str

    @classmethod
    def of(cls, evaluator: Evaluator, plan: Plan, is_judged: bool) -> "Result":
        """Builds the plan, and verifies it if `is_judged`."""
        plan = (prepared := evaluator.prepare(plan)).plan
        compiled, verdict = evaluator.compile(plan), evaluator.verdict(plan)[0] if is_judged else None
        is_whole = not any(place.refusal for method in compiled.placements.values() for place in method)
        times = {}
        if verdict is not None and evaluator.chips.oldest in fits():
            with contextlib.suppress(QnnPassesError):  # a file is no worse for lacking an estimate
                times = {name: evaluator.cost(plan, name, None) for name in evaluator.program.methods}
        report = make_report(evaluator, prepared, compiled, None if is_whole else evaluator.pte(plan), times)
        evaluator.keep_only(plan)
        return cls(plan, report, verdict, compiled.log)


def cached(optimize: Callable[[Evaluator, Plan], Result], evaluator: Evaluator, plan: Plan) -> Result:
    """Returns `optimize(evaluator, plan)`, from the cache if there is one.

    A rule or a metric of the user's own may read anything, so it turns the cache off.
    """
    config = evaluator.config
    folder = os.environ.get("QNN_PASSES_CACHE") if config.cache is None else config.cache
    if not folder or config.extra_rules or callable(config.metric):
        return optimize(evaluator, plan)
    cache, key = Cache(folder, config.cache_mb), _key(evaluator, plan)
    if (parts := cache.load(key)).keys() == {".json", ".pte"}:
        result = adapter(Result).validate_json(parts[".json"])
        evaluator.restore(result.plan, Compiled(parts[".pte"], result.log))
    else:
        text = adapter(Result).dump_json(result := optimize(evaluator, plan), round_trip=True)
        cache.store(key, {".json": text, ".pte": evaluator.compile(result.plan).buffer})
    return result


def _key(evaluator: Evaluator, plan: Plan) -> str:
    config, dataset, program = evaluator.config, evaluator.dataset, evaluator.program
    options = config.model_dump(exclude={"cache", "cache_mb", "verbose", "timeout", "locate_fault"})
    parts = [source_digest(), sdk.require().version, options, plan, dataset.calibration.digest, dataset.samples.digest]
    parts += [program.shares_weights, program.by_shape, program.constants]
    tensors: dict[object, bytes] = {}  # methods share them
    for name, method in program.methods.items():
        exported = method.exported
        graphs = [module.graph for module in exported.graph_module.modules() if isinstance(module, GraphModule)]
        parts += [name, *method.inputs, method.dropped, str(exported.graph_signature), parameters_of(exported)]
        parts += [*map(str, graphs), [(origin_of(node), module_paths(node)) for node in exported.graph.nodes]]
        for data in stored_tensors(exported).values():
            if (place := (data.data_ptr(), data.shape, data.stride(), data.dtype)) not in tensors:
                tensors[place] = digest([data])
            parts.append(tensors[place])
    return digest(parts).hex()
