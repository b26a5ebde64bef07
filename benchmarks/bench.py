"""Estimated cycles, compile time and memory, beside stock. It resumes, and writes docs/performance.md.

python -m benchmarks.bench [catalogue] [networks] [verdicts] [pads] [blocks] [stems] [models] [time]
"""

import statistics
import sys
from functools import partial

from matplotlib.figure import Figure

from . import networks, pages, resources, sweep, verdicts, zoo
from .cycles import cycles
from .padded_networks import PADS, STEMS, blocks, padded, stem
from .routes import ROUTES
from .zoo_models import CASES

CHIPS, PRECISIONS = ("QCS9100", "SA8797"), ("fp16", "8a8w")
STRATEGY_CHECKS = ("video_vae_mid", "volume_24", "style_transfer", "weather")


def run(name, route, works, **options):
    """`works` is keyed by tuples of words."""
    results = sweep.run({" ".join(key): work for key, work in works.items()}, sweep.journal(name, route), **options)
    return {key: results[" ".join(key)] for key in works}


def ratio(result, base, chip=CHIPS[0]):
    return result[chip] / base[chip] if result["outcome"] == base["outcome"] in ("ok", "uncosted") else None


def show(value):
    return "-" if value is None else f"{value:.2f}"


def spread(values):
    known = [value for value in values if value]
    return [f"{len(known)} of {len(values)}", show(statistics.geometric_mean(known)), show(max(known))]


def pads():
    keys = [(name, precision) for name in PADS for precision in PRECISIONS]

    def measure(name, route, keys=keys, mode=None, **choice):
        def make(key):
            return padded(*PADS[key[0]][:2], mode or PADS[key[0]][2])

        return run(
            name, route, {key: partial(cycles, partial(make, key), route, key[1], CHIPS, **choice) for key in keys}
        )

    floor, stock, ours = (
        measure("pad-floor", "stock", mode="zeros"),
        measure("pads", "stock"),
        measure("pads", "qnn_passes"),
    )
    ratios = {
        (route, chip): [ratio(found[key], floor[key], chip) for key in keys]
        for route, found in zip(ROUTES, (stock, ours), strict=True)
        for chip in CHIPS
    }
    rows = [
        [
            f"`{name}`",
            f"{shape}, {mode} {pad}",
            *(
                show(ratio(found[name, precision], floor[name, precision]))
                for precision in PRECISIONS
                for found in (stock, ours)
            ),
        ]
        for name, (shape, pad, mode) in PADS.items()
    ]
    few = [key for key in keys if key[0] in STRATEGY_CHECKS]
    others = {
        strategy: measure(f"pads-{strategy}", "qnn_passes", few, strategy=strategy)
        for strategy in ("slice", "index_select")
    }
    strategies = [
        [
            f"`{strategy}`",
            *(show(statistics.geometric_mean(ratio(found[key], floor[key], chip) for key in few)) for chip in CHIPS),
        ]
        for strategy, found in ({"aligned": ours} | others).items()
    ]
    chart({route: ratios[route, CHIPS[0]] for route in ROUTES})
    return {
        "pad-totals": pages.table(
            ["", "Chip", "Whole on the HTP", "Geometric mean", "Worst"],
            [[*key, *spread(values)] for key, values in ratios.items()],
        ),
        "pads": "![Estimated cycles over the floor, for each network](pads.svg)\n\n"
        + pages.table(
            [
                "Network",
                "Feature map and pad",
                *(f"{route}, {precision}" for precision in PRECISIONS for route in ROUTES),
            ],
            rows,
        ),
        "strategies": pages.table(["Strategy", *CHIPS], strategies),
    }


def chart(ratios):
    figure = Figure(figsize=(9, 7.5), layout="constrained")
    for index, (axes, precision) in enumerate(
        zip(figure.subplots(1, 2, sharey=True, sharex=True), PRECISIONS, strict=True)
    ):
        axes.axvline(1, color="0.6", linewidth=1)
        for (route, values), marker, color in zip(ratios.items(), "xo", ("#c8401c", "#2f6fc4"), strict=True):
            axes.plot(
                [value or float("nan") for value in values[index::2]], list(PADS), marker, color=color, label=route
            )
        axes.set(title=precision, xlabel="estimated cycles over the floor")
        axes.grid(axis="y", color="0.92")
    axes.invert_yaxis()
    axes.legend(title="no mark: not whole on the HTP")
    pages.save_chart(figure, "pads.svg")


def norm_blocks():
    shape, norms = (1, 32, 8, 32, 32), ("group_norm", "instance_norm")
    floor = run(
        "block-floor",
        "stock",
        {
            (precision,): partial(cycles, partial(blocks, shape, None), "stock", precision, CHIPS)
            for precision in PRECISIONS
        },
    )
    found = {
        route: run(
            "blocks",
            route,
            {
                (norm, precision): partial(cycles, partial(blocks, shape, norm), route, precision, CHIPS)
                for norm in norms
                for precision in PRECISIONS
            },
        )
        for route in ROUTES
    }
    rows = [
        [
            *key,
            show(ratio(found["stock"][key], floor[key[1:]])),
            *(show(ratio(result, floor[key[1:]], chip)) for chip in CHIPS),
        ]
        for key, result in found["qnn_passes"].items()
    ]
    return {"blocks": pages.table(["Norm", "Precision", "Stock", *(f"qnn_passes, {chip}" for chip in CHIPS)], rows)}


def stems():
    def measure(route):
        works = {(name,): partial(cycles, partial(stem, *sizes), route, "fp16", CHIPS) for name, sizes in STEMS.items()}
        return run("stems", route, works)

    stock, ours = map(measure, ROUTES)
    rows = [
        [f"`{name}`", f"{shape}, kernel {kernel}", *(show(ratio(ours[name,], stock[name,], chip)) for chip in CHIPS)]
        for name, (shape, _, kernel, _) in STEMS.items()
    ]
    return {"stems": pages.table(["Stem", "Input", *CHIPS], rows)}


def whole_in_stock():
    return [
        name for name, result in zoo.run("stock", "fp16").items() if result.get("delegates") == 1 and not result["cpu"]
    ]


def models():
    keys = [(name, precision) for name in whole_in_stock() for precision in PRECISIONS]
    stock, ours = (
        run("model-cycles", route, {key: partial(cycles, CASES[key[0]], route, key[1]) for key in keys})
        for route in ROUTES
    )

    def cells(key):
        return [
            f"{result[CHIPS[0]]:,}" + " or more" * (result["outcome"] == "uncosted") if CHIPS[0] in result else "fails"
            for result in (stock[key], ours[key])
        ]

    rows = [[f"`{key[0]}`", key[1], *cells(key), show(ratio(ours[key], stock[key]))] for key in keys]
    return {"model-cycles": pages.table(["Model", "Precision", "Stock", "qnn_passes", "Ratio"], rows)}


def time_and_memory():
    """One job at a time, so that none disturbs another."""
    names, found = whole_in_stock(), {}
    for route in ROUTES:
        works = {(name,): partial(resources.lowering_time, CASES[name], route) for name in names}
        works |= {
            ("memory",): partial(resources.peak_memory, resources.heavy, route),
            ("pads",): partial(resources.hundred_pads, route),
        }
        works |= {(str(nodes),): partial(resources.pass_time, nodes) for nodes in (500, 5000) if route != "stock"}
        found[route] = {key[0]: result for key, result in run("time", route, works, jobs=1).items()}
    stock, ours = found.values()
    rows = [
        [
            f"`{name}`",
            ours[name]["nodes"],
            f"{stock[name]['lowering']:.1f}",
            f"{ours[name]['lowering']:.1f}",
            f"{ours[name]['passes'] / ours[name]['lowering']:.0%}",
        ]
        for name in names
    ]
    others = [
        ["DecomposePad on 100 pads of one shape", *(f"{results['pads']['passes']:.2f} s" for results in (stock, ours))],
        *([f"`rewrite` at {nodes} nodes", "", f"{ours[nodes]['passes']:.1f} s"] for nodes in ("500", "5000")),
        [
            "Peak memory, lowering 200 MB of weights",
            *(f"{results['memory']['peak'] / 1e6:,.0f} MB" for results in (stock, ours)),
        ],
    ]
    return {
        "time": pages.table(["Model", "Nodes", "Stock, s", "qnn_passes, s", "Our passes' share"], rows),
        "other-time": pages.table(["", "Stock", "qnn_passes"], others),
    }


def reuse():
    works = {(name,): partial(resources.reference_and_cache, name) for name in resources.CLASSIFIERS}
    rows = [
        [name, *(f"{result[key]:.1f}" for key in ("float", "reference", "first", "second"))]
        for (name,), result in run("reuse", "qnn_passes", works, jobs=1).items()
    ]
    return {
        "reuse": pages.table(["Model", "Float, ms", "Reference, ms", "First `lower`, s", "From the cache, s"], rows)
    }


PARTS = {
    **{table: partial(networks.tables, table) for table in networks.TABLES},
    "verdicts": verdicts.tables,
    "pads": pads,
    "blocks": norm_blocks,
    "stems": stems,
    "models": models,
    "time": time_and_memory,
    "reuse": reuse,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"Unknown part {unknown.pop()!r}. Choose from: {', '.join(PARTS)}.")
    for part in sys.argv[1:] or PARTS:
        pages.update("performance.md", **PARTS[part]())
