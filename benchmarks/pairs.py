"""Every ordered pair of common operators on the simulator, as the compiler's own rewrites match two or three in a row.

    python -m benchmarks.pairs --seed 1
    python -m benchmarks.pairs layers moves arithmetic --precision 8a8w

Each chain runs once, at a size, a rank, a chip and a precision that the seed picks.
"""

import argparse
import functools
import itertools
import random
import sys

import torch

from qnn_passes.core.chips import hardware_of

from . import fuzz, sweep
from .faults import CHIPS
from .pair_steps import SETS, filled, first_shape

CHAINS_IN_A_BATCH = 20
TRIES = 8  # for a shape that suits every step


def graph_of(templates, rng, rank=None):
    for _ in range(TRIES):
        x, steps = torch.randn(shape := first_shape(rng, rank)), []
        inputs = [f"x = randn{shape}"]
        for template in templates:
            if template in SETS["joins"]:
                inputs[1:] = [f"y = randn{tuple(x.shape)}"]
            steps.append(filled(template, rng, x.shape))
            if (x := fuzz.evaluated(steps[-1], {"x": x, "y": torch.randn_like(x)})) is None or not x.dim():
                break
        else:
            if fuzz.is_fair(text := f"{'; '.join(inputs)}; [{', '.join(f'x := {step}' for step in steps)}][-1]"):
                return text
    return None


@torch.no_grad()
def run_batch(seed, chains, precision, rank=None, **options):
    """The problem of each graph, or ""."""
    rng = random.Random(seed)
    texts = list(filter(None, (graph_of(chain, rng, rank) for chain in chains)))
    return list(zip(texts, fuzz.problems_apart(texts, precision, **options), strict=True))


def chip_for(precision, rng, chips=()):
    return rng.choice(
        [soc for soc in chips or CHIPS.values() if hardware_of(soc).has_fp16 or not precision.startswith("fp16")]
    )


def print_finds(batches):
    """Runs them. Returns whether there was a find."""
    graphs = finds = 0
    for place, results in sweep.results_of(batches, jobs=2, seconds=400):
        for text, problem in results if isinstance(results, list) else [("the batch itself", results)]:
            graphs, finds = graphs + 1, finds + bool(problem)
            if problem:
                print(f"{place} {text}\n    {problem}", flush=True)
        print(f"{graphs} graphs, {finds} finds", file=sys.stderr, flush=True)
    return bool(finds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="*", default=["all", "all"], help=f"one for each step, of {', '.join(SETS)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", nargs="+", default=["fp16", "16a8w", "8a8w"])
    parser.add_argument("--soc", nargs="+", help="by default one of each architecture")
    parser.add_argument("--chains", type=int, help="take only so many, at random")
    parser.add_argument("--rank", type=int, choices=range(2, 6), help="of the input")
    args = parser.parse_args()
    if unknown := set(args.sets) - set(SETS):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(SETS)}")

    if args.sets.count("joins") > 1:
        parser.error("a chain has one second input: name joins once")

    rng, chains = random.Random(args.seed), list(itertools.product(*map(SETS.get, args.sets)))
    chains = rng.sample(chains, min(args.chains or len(chains), len(chains)))

    def batches():
        for start, precision in zip(range(0, len(chains), CHAINS_IN_A_BATCH), itertools.cycle(args.precision)):
            soc, batch = chip_for(precision, rng, args.soc), chains[start : start + CHAINS_IN_A_BATCH]
            work = functools.partial(run_batch, f"{args.seed}/{start}", batch, precision, args.rank, soc=soc)
            yield f"{soc} {precision}", work

    return print_finds(batches())


if __name__ == "__main__":
    sys.exit(main())
