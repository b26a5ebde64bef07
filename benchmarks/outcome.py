"""Judges one case from outside the package: lower it, run it on the simulator, compare it with eager PyTorch."""

import copy
import math
import time

import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime
from torch.utils._pytree import tree_leaves

from qnn_passes.verification.snippets import error_of

from . import routes

OPERATOR_TOLERANCE = {"fp16": 0.02, "16a8w": 0.02, "8a8w": 0.05}
MODEL_TOLERANCE = {"fp16": 0.05, "16a8w": 0.1, "8a8w": 0.3}
SAMPLES = 200


def instantiate(make):
    """A case's module and inputs, seeded, with inputs that fp16 holds exactly."""
    torch.manual_seed(0)
    module, inputs = make()
    return module, tuple((x.half().to(x.dtype) if x.is_floating_point() else x).contiguous() for x in inputs)


def _exported(make):
    module, inputs = instantiate(make)
    with torch.no_grad():
        expected = tree_leaves(module(*(x.clone() for x in inputs)))
    return torch.export.export(module, inputs), inputs, expected


def measure(make, route, precision, tolerance):
    """The outcome is ok (one delegate, nothing on the CPU, right numbers), cpu, wrong or unexportable."""
    try:
        program, inputs, expected = _exported(make)
    except Exception as error:
        return {"outcome": "unexportable", "why": type(error).__name__}
    start = time.perf_counter()
    buffer = route(program, inputs, precision)
    seconds = round(time.perf_counter() - start, 1)
    plan = deserialize_pte_binary(buffer).program.execution_plan[0]
    result = {"seconds": seconds, "delegates": len(plan.delegates), "cpu": sorted({op.name for op in plan.operators})}
    try:
        outputs = Runtime.get().load_program(buffer).load_method("forward").execute([x.clone() for x in inputs])
    except RuntimeError as error:
        if "Missing operator" not in str(error):
            raise
        return {"outcome": "cpu"} | result
    error = error_of(list(outputs)[-len(expected) :], expected)
    whole = result["delegates"] <= 1 and not result["cpu"]
    return {"outcome": "wrong" if error > tolerance else "ok" if whole else "cpu", "error": round(error, 4)} | result


def measure_quantized(make, precision, soc="SM8650"):
    """Against the Q/DQ model in PyTorch. Two roundings of one deep network drift apart by about as much as either is
    off, so the HTP may differ from that model by twice the model's own error.
    A model that gives NaN is no judge, and counts as wrong.
    """
    try:
        program, inputs, expected = _exported(make)
    except Exception as error:
        return {"outcome": "unexportable", "why": type(error).__name__}
    lowered = routes.compiled(program, inputs, precision, soc=soc, locate_fault=False)
    rounded = lowered.run(*inputs, target="reference")
    rounding, added = error_of(rounded, expected), error_of(lowered.run(*inputs), rounded)
    is_wrong = math.isinf(rounding) or added > max(OPERATOR_TOLERANCE[precision], 2 * rounding)
    outcome = "wrong" if is_wrong else "ok" if lowered.report.fully_delegated else "cpu"
    return {"outcome": outcome, "error": round(added, 4), "quantization": round(rounding, 4)}


def _drawn_anew(x):
    """Token ids are drawn from the example's range. A mask stays."""
    if x.is_floating_point():
        return torch.randn_like(x).half().to(x.dtype)
    return torch.randint_like(x, int(x.min()), int(x.max()) + 1) if x.max() > 1 else x


def _in_fp16(module):
    half = copy.deepcopy(module).half()
    return lambda *inputs: [
        output.float() for output in tree_leaves(half(*(x.half() if x.is_floating_point() else x for x in inputs)))
    ]


@torch.no_grad()
def resample(make, precision):
    """The errors against eager PyTorch of the HTP, and of PyTorch's own fp16 or the Q/DQ model: a pair for the case's
    example, a pair of means on fresh inputs, and the standard error of their difference.

    One input says little of a model with experts, as any rounding now and then sends a token to another one.
    """
    module, inputs = instantiate(make)
    lowered = routes.compiled(torch.export.export(module, inputs), inputs, precision, locate_fault=False)
    peer = _in_fp16(module) if precision == "fp16" else lowered.session("reference").run

    def errors(sample):
        expected = tree_leaves(module(*sample))
        return [error_of(run(*sample), expected) for run in (session.run, peer)]

    with lowered.session() as session:
        fresh = torch.tensor([errors([_drawn_anew(x) for x in inputs]) for _ in range(SAMPLES)])
        noise = (fresh[:, 0] - fresh[:, 1]).std() / math.sqrt(SAMPLES)
        return {"example": errors(inputs), "means": fresh.mean(0).tolist(), "noise": float(noise)}
