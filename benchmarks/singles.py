"""One operator at a time at random sizes, as the compiler has a kernel of its own for many a size.

python -m benchmarks.singles --seed 1
python -m benchmarks.singles convolution pool --graphs 500
"""

import argparse
import functools
import itertools
import math
import random
import sys

import torch

from . import fuzz, fuzz_steps
from .pairs import chip_for, print_finds

GRAPHS_IN_A_BATCH = 24
LARGEST, LARGEST_TALL = 40_000, 300_000  # elements of the input
SIDES = (4, 7, 8, 9, 12, 14, 16, 17, 20, 24, 32, 33)
LENGTHS = (1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 32, 33, 49, 64, 65, 96, 128, 197, 256)


def _image(rng, channels):
    side = rng.choice(SIDES)
    return rng.choice((1, 1, 2)), channels, side, rng.choice((side, rng.choice(SIDES)))


def convolution(rng):
    pick = rng.choice
    inputs, axes = pick((1, 2, 3, 3, 4, 8, 16, 32, 40, 64, 96, 256)), pick((1, 2, 2))
    groups = pick((1, 1, 1, 2, 4, inputs, inputs))
    outputs = inputs if groups == inputs else pick((1, 2, 3, 4, 8, 12, 16, 32, 72))
    kernel, dilation = pick((1, 1, 2, 3, 3, 4, 5, 5, 6, 7, 7, 8, 9, 11, 13, 16)), pick((1, 1, 1, 1, 2, 3, 4))
    stride, padding = pick((1, 1, 1, 2, 2, 3, 4, kernel)), pick((0, 1, kernel // 2 * dilation))
    if axes == 2 and rng.random() < 0.4:  # the two axes differ
        one, other = (kernel, stride, padding, dilation), (pick((1, 1, 2, 3, 5)), pick((1, 2)), pick((0, 1)), 1)
        kernel, stride, padding, dilation = zip(*rng.sample([one, other], 2), strict=True)
    shape = _image(rng, inputs) if axes == 2 else (pick((1, 2)), inputs, pick(LENGTHS))
    layer = f"nn.Conv{pick(('', '', '', 'Transpose'))}{axes}d"
    return shape, f"{layer}({inputs}, {outputs}, {kernel}, {stride}, {padding}, {groups=}, {dilation=})(x)"


def pool(rng):
    pick = rng.choice
    rows = pick((1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9))
    kernel, stride, ceil_mode = (rows, pick((rows, rows, 1, 2, 3))), pick((1, 2, 2, 3, 4, rows)), pick((False, True))
    padding = pick(((0, 0), tuple(size // 2 for size in kernel)))
    step = f"F.{pick(('max', 'avg'))}_pool2d(x, {kernel}, {stride}, {padding}, {ceil_mode=})"
    return _image(rng, pick((1, 3, 8, 32, 40))), step


def pad(rng):
    axes = rng.choice((1, 2, 2, 2, 3))
    shape = rng.choice((1, 2)), rng.choice((1, 1, 2, 3, 8)), *rng.choices(SIDES, k=axes)
    amounts, mode = tuple(rng.choices(range(5), k=2 * axes)), rng.choice(("circular", "replicate", "reflect"))
    return shape, f"F.pad(x, {amounts}, {mode!r})"


def group_norm(rng):
    groups = rng.choice((1, 2, 3, 4, 8, 16, 32))
    channels = groups * rng.choice((1, 2, 3, 4, 5, 6, 8, 10, 12, 20, 24, 32, 40))
    return _image(rng, channels), f"nn.GroupNorm({groups}, {channels})({rng.choice(('x', 'x.sigmoid()'))})"


def axis(rng):
    shape = (*rng.choices((1, 2, 3), k=rng.randint(0, 1)), *rng.choices(LENGTHS, k=rng.randint(2, 3)))
    dim, parts = rng.choice((-1, -1, -2, 0)), rng.choice((2, 3, 4, 4, 8))
    start = rng.randrange(shape[dim])
    steps = [
        f"x.chunk({parts}, {dim})[{rng.randrange(parts)}]",
        f"x.narrow({dim}, {start}, {rng.randint(1, shape[dim] - start)})",
        f"x.select({dim}, {start})",
        f"x.permute({rng.sample(range(len(shape)), len(shape))})",
        f"x.roll({start}, {dim})",
        f"x.repeat_interleave({parts}, {dim})",
        f"x.{rng.choice(('amax', 'amin', 'mean', 'sum', 'softmax', 'cumsum', 'flip'))}({dim})",
    ]
    return shape, rng.choice(steps)


def thin(rng):
    """Sizes of 1, which the compiler takes for other ranks and layouts, under any of the fuzzer's operators."""
    shape = tuple(rng.choices((1, 1, 1, 2, 3, 4, 8, 12, 32), k=rng.choice((3, 4, 4, 5, 5))))
    return shape, rng.choice((fuzz_steps.operator_step, fuzz_steps.window_step))(rng, shape)


def tall(rng):
    """One long axis, as of anchors, points or samples of sound, which the compiler cuts into pieces."""
    shape = [*rng.choices((1, 1, 2), k=rng.randint(0, 2)), rng.choice((1, 2, 3, 4, 8, 16, 20, 32))]
    shape.insert(len(shape) - rng.choice((0, 1, 1)), rng.choice((2100, 4096, 5000, 8192, 8400, 16384, 25200, 70000)))
    return tuple(shape), fuzz_steps.operator_step(rng, tuple(shape))


KINDS = {function.__name__: function for function in (convolution, pool, pad, group_norm, axis, thin, tall)}


def random_graph(rng, kinds):
    while True:
        shape, step = KINDS[kind := rng.choice(kinds)](rng)
        if math.prod(shape) > (LARGEST_TALL if kind == "tall" else LARGEST):
            continue
        values = {"x": torch.randn(shape)}
        result = fuzz.evaluated(step, values, LARGEST_TALL) if fuzz.is_affordable(step, values, LARGEST_TALL) else None
        if result is not None and result.dim() <= 5:  # a lone reshape past that leaves the HTP nothing to do
            return f"x = randn{shape}; {step}"


@torch.no_grad()
def run_batch(seed, kinds, precision, **options):
    """Each graph with its problem, or ""."""
    rng = random.Random(seed)
    texts = [random_graph(rng, kinds) for _ in range(GRAPHS_IN_A_BATCH)]
    return list(zip(texts, fuzz.problems_apart(texts, precision, **options), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=f"of {', '.join(KINDS)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", nargs="+", default=["fp16", "16a8w", "8a8w"])
    parser.add_argument("--graphs", type=int, default=2400)
    args = parser.parse_args()
    if unknown := set(args.kinds) - set(KINDS):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(KINDS)}")

    def batches(rng):
        for start, precision in zip(range(0, args.graphs, GRAPHS_IN_A_BATCH), itertools.cycle(args.precision)):
            soc, seed = chip_for(precision, rng), f"{args.seed}/{start}"
            yield f"{soc} {precision}", functools.partial(run_batch, seed, args.kinds, precision, soc=soc)

    return print_finds(batches(random.Random(args.seed)))


if __name__ == "__main__":
    sys.exit(main())
