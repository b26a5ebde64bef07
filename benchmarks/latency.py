"""Fits milliseconds to cycles for each chip, and gives the error with each network left out of its own fit.

data/published_latency.csv has the times that Qualcomm measured on devices for its own builds of these networks, with
the QNN runtime of QAIRT 2.50. They are from qai-hub-models 0.65.0, which is under the BSD-3-Clause licence.
"""

import csv
import dataclasses
import functools
import json
import statistics
from pathlib import Path

import numpy as np
import torch
from scipy import optimize

import qnn_passes
from qnn_passes.api import FROM_EXAMPLES
from qnn_passes.cost.latency import FITS, FITTED_SOC, Fit
from qnn_passes.support.files import write_atomically

from . import pages, sweep
from .published_networks import NETWORKS

# ExecuTorch's name for the silicon of each device.
SOCS = {"QCS9075": "QCS9100", "QCS8550": "SM8550", "XElite": "SC8380XP"} | {
    soc: soc for soc in ("SM8650", "SM8750", "SM8850")
}
INTEGERS = {"8a8w": "uint8", "16a8w": "uint16"}  # as Qualcomm's builds take images
OUTSIDE = 0.04  # of the times, on each side of the bounds


def cost(network, precision):
    torch.manual_seed(0)
    model = NETWORKS[network]().eval()
    integers = INTEGERS.get(precision) if model.inputs[0].is_floating_point() else None
    options = {"input_format": integers, "output_format": integers, "calibration": FROM_EXAMPLES, "cache": ""}
    found = qnn_passes.lower(model, model.inputs, precision=precision, verify=False, **options).estimate(FITTED_SOC)
    return {"cycles": found.cycles, "uncosted": found.uncosted_ops} if not found.not_counted else {"outcome": "cpu"}


def fit(builds, device):
    """By the relative error, and robustly, as a few of Qualcomm's builds are far slower or faster than ours."""
    cycles, times = np.array([(build["cycles"], float(build[device])) for build in builds]).T

    def ratios(line):
        return times / Fit(*line).predict(cycles)[0]

    line = optimize.least_squares(
        lambda line: np.log(ratios(line)), [0.3] * 2, bounds=(0, 9), loss="soft_l1", f_scale=0.1
    )
    return Fit(*(round(float(value), 3) for value in (*line.x, *np.quantile(ratios(line.x), [OUTSIDE, 1 - OUTSIDE]))))


def left_out(builds, device):
    """For each build its error and whether its time is inside the bounds, by a fit to the other networks."""
    without = functools.cache(lambda name: fit([build for build in builds if build["network"] != name], device))
    for build in builds:
        ms, low, high = without(build["network"]).predict(build["cycles"], 1, build["uncosted"])
        yield ms / float(build[device]) - 1, low <= float(build[device]) <= high


def summary(results):
    errors = [abs(error) for error, _ in results]
    inside = statistics.fmean(is_inside for _, is_inside in results)
    return [len(errors), *(f"{share:.0%}" for share in (statistics.median(errors), max(errors), inside))]


def publish(builds):
    fits, rows, results = {}, [], []
    for device, soc in SOCS.items():
        timed = [build for build in builds if build[device]]
        fits[soc], errors_left_out = fit(timed, device), list(left_out(timed, device))
        for build, (error, is_inside) in zip(timed, errors_left_out, strict=True):
            print(f"{soc:<10}{build['network']:<34}{build['precision']:<7}{error:>+7.0%}", "outside" * (not is_inside))
        line = dataclasses.astuple(fits[soc])
        rows.append([soc, device, *line[:2], "{:.2f} to {:.2f}".format(*line[2:]), *summary(errors_left_out)])
        results += errors_left_out
    rows.append([f"All, {len({build['network'] for build in builds})} networks", *[""] * 4, *summary(results)])
    head = ["Chip", "Measured on", "ms for a million cycles", "ms for a call", "Bounds"]
    print(table := pages.table([*head, "Builds", "Median error", "Worst", "Inside the bounds"], rows))
    pages.update("latency.md", fit=table)
    write_atomically(FITS, json.dumps({soc: dataclasses.asdict(line) for soc, line in fits.items()}, indent=1).encode())


def main():
    with (Path(__file__).with_name("data") / "published_latency.csv").open(newline="") as file:
        rows = {f"{row['network']} {row['precision']}": row for row in csv.DictReader(file)}
    works = {name: functools.partial(cost, row["network"], row["precision"]) for name, row in rows.items()}
    costs = sweep.run(works, sweep.journal("latency", "qnn_passes"), seconds=900)
    print("Without cycles:", ", ".join(name for name in rows if "cycles" not in costs[name]) or "none")
    publish([row | costs[name] for name, row in rows.items() if "cycles" in costs[name]])


if __name__ == "__main__":
    main()
