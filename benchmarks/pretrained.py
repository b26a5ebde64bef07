"""Accuracy and cycles of pretrained models in each precision, beside stock. Writes docs/quantization.md."""

import argparse
import functools
import re
import time

import torch
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.utils.utils import to_edge_transform_and_lower_to_qnn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import qnn_passes
from qnn_passes.runtime import Simulator
from qnn_passes.runtime.pte import Pte
from qnn_passes.verification.metrics import METRICS, named_loss

from . import pages, routes, sweep
from .pretrained_models import TASKS

UNIFORM = ("fp16", "16a8w", "8a8w")


def ours(task, calibration, precision):
    started, goal = time.monotonic(), {"metric": task.metric, "verify": False, "cache": ""}
    lowered = qnn_passes.lower(task.model, calibration[0], precision=precision, calibration=calibration, **goal)
    seconds, chosen = (
        round(time.monotonic() - started),
        [attempt.cycles for attempt in lowered.report.tried if attempt.chosen],
    )
    figures = {"seconds": seconds, "precisions": lowered.report.precisions}
    return lowered.buffer, figures, lambda: chosen[0] if chosen else lowered.estimate("QCS9100").cycles


def quantized_by_stock(module, calibration, precision):
    """With weights per channel, the best of its ordinary settings."""
    if precision == "fp16":
        return module
    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(QuantDtype[f"use_{precision}"], False, True, True)
    module = prepare_pt2e(torch.export.export(module, calibration[0]).module(), quantizer)
    for sample in calibration:
        module(*sample)
    return convert_pt2e(module)


def stock(task, calibration, precision):
    module = quantized_by_stock(task.model, calibration, precision)
    edge = to_edge_transform_and_lower_to_qnn(module, calibration[0], routes.specs(precision))
    return edge.to_executorch().buffer, {}, None


@torch.no_grad()
def measure(name, route, precision):
    task = TASKS[name]()
    calibration, test = task.samples[: -task.tested], task.samples[-task.tested :]
    expected = torch.cat([task.model(*sample) for sample in test])
    buffer, figures, cycles = route(task, calibration, precision)
    pte = Pte(buffer)
    loss = named_loss(task.metric, torch.cat([Simulator().run(pte, sample)[-1] for sample in test]), expected)
    is_whole = len(pte.plan.delegates) == 1 and not pte.cpu_kernels
    outcome = "wrong" if loss > METRICS[task.metric].tolerance else "ok" if is_whole else "cpu"
    figures |= {"outcome": outcome, "metric": task.metric, "loss": loss, "MB": round(len(buffer) / 1e6)}
    return figures | ({"cycles": cycles()} if cycles and outcome == "ok" else {})


def accuracy(result):
    if "loss" not in result:
        return "fails"
    loss = f"{result['loss']:.2g}" if result["loss"] >= 1e-4 else "under 0.0001"
    return {"ok": loss, "wrong": f"**wrong: {loss}**", "cpu": f"{loss}, partly on the CPU"}[result["outcome"]]


def tables(results):
    losses, costs = [], []
    for name in TASKS:
        by_precision = {precision: results[f"{name}, ours, {precision}"] for precision in (*UNIFORM, "auto")}
        losses.append(
            [name, by_precision["fp16"].get("metric", ""), "qnn_passes", *map(accuracy, by_precision.values())]
        )
        losses.append(
            ["", "", "stock", *(accuracy(results[f"{name}, stock, {precision}"]) for precision in UNIFORM), ""]
        )
        cycles, auto = (
            {precision: result.get("cycles") for precision, result in by_precision.items()},
            by_precision["auto"],
        )
        best = min(filter(None, map(cycles.get, UNIFORM)), default=None)
        costs.append(
            [
                name,
                *(f"{count / 1e6:.2f}" if count else "" for count in cycles.values()),
                f"{cycles['auto'] / best:.2f}" if best and cycles["auto"] else "",
                ", ".join(f"{count} {precision}" for precision, count in auto.get("precisions", {}).items()),
                auto.get("seconds", ""),
            ]
        )
    return {
        "losses": pages.table(["Model", "Metric", "Route", *UNIFORM, "auto"], losses),
        "cycles": pages.table(["Model", *UNIFORM, "auto", "auto / best", "Operators in auto", "Search, s"], costs),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help='a pattern for names such as "MiniLM-L6, ours, auto"')
    only, results = parser.parse_args().only, {}
    for label, route, precisions in (("stock", stock, UNIFORM), ("ours", ours, ("auto", *UNIFORM))):
        works = {
            f"{name}, {label}, {precision}": functools.partial(measure, name, route, precision)
            for name in TASKS
            for precision in precisions
        }
        works = {key: work for key, work in works.items() if re.search(only, key)}
        results |= sweep.run(works, sweep.journal("pretrained", label), seconds=3600)
    if not only:
        pages.update("quantization.md", **tables(results))


if __name__ == "__main__":
    main()
