"""What a lowering comes to, and its entry in the cache."""

import os
from dataclasses import dataclass

from torch.fx import GraphModule

from . import sdk
from ._passes.origin import module_paths, origin_of
from ._passes.plan import Plan
from ._passes.program import stored_tensors
from .backend.compiler import Compiled
from .capture.inputs import parameters_of
from .capture.samples import digest
from .pipeline import Evaluator
from .report.assemble import make_report
from .report.report import Report
from .support.cache import Cache, source_digest
from .support.documents import adapter
from .verification.verdict import Verification


@dataclass(frozen=True)
class Result:
    """Beside the file. There is no `verdict` if none was asked for."""

    plan: Plan
    report: Report
    verdict: Verification | None
    log: str

    @classmethod
    def of(cls, evaluator: Evaluator, plan: Plan, is_judged: bool) -> "Result":
        plan = (prepared := evaluator.prepare(plan)).plan
        compiled, verdict = evaluator.compile(plan), evaluator.verdict(plan)[0] if is_judged else None
        is_whole = not any(place.refusal for method in compiled.placements.values() for place in method)
        report = make_report(evaluator, prepared, compiled, None if is_whole else evaluator.pte(plan))
        evaluator.keep_only(plan)
        return cls(plan, report, verdict, compiled.log)


class CacheEntry:
    """Of one call of `lower`. A rule or a metric of the user's own may read anything, so it turns the cache off."""

    def __init__(self, evaluator: Evaluator, plan: Plan) -> None:
        config, self._evaluator = evaluator.config, evaluator
        folder = os.environ.get("QNN_PASSES_CACHE") if config.cache is None else config.cache
        has_code = config.extra_rules or callable(config.metric)
        self._cache = Cache(folder, config.cache_mb) if folder and not has_code else None
        self._key = _key(evaluator, plan) if self._cache else ""

    def load(self) -> Result | None:
        if not self._cache or (parts := self._cache.load(self._key)).keys() != {".json", ".pte"}:
            return None
        result = adapter(Result).validate_json(parts[".json"])
        self._evaluator.restore(result.plan, Compiled(parts[".pte"], result.log))
        return result

    def store(self, result: Result) -> None:
        if self._cache:
            text, file = adapter(Result).dump_json(result, round_trip=True), self._evaluator.compile(result.plan).buffer
            self._cache.store(self._key, {".json": text, ".pte": file})


def _key(evaluator: Evaluator, plan: Plan) -> str:
    config, dataset, program = evaluator.config, evaluator.dataset, evaluator.program
    options = config.model_dump(exclude={"cache", "cache_mb", "verbose", "timeout", "locate_fault"})
    parts = [source_digest(), sdk.require().version, options, plan, dataset.calibration.digest, dataset.samples.digest]
    parts += [program.shares_weights, program.by_shape]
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
