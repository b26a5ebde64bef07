"""Differential fuzzer: random chains of two to six operators, on the simulator against eager PyTorch.

    python -m benchmarks.fuzz --minutes 30 --seed 1 --precision fp16

A chain is text, such as ((1, 4, 8), ["x.sin()", "nn.Conv1d(4, 2, 3)"]), so a find can be pasted into a test.
"""

import argparse
import itertools
import math
import random
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

import qnn_passes

from . import sweep
from .outcome import OPERATOR_TOLERANCE, error_of

CHAINS_IN_A_BATCH = 6  # a lowering costs a second before its first operator
LARGEST = 20_000  # elements
SIZES = (1, 1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 32, 64, 512)
UNARY = """x.sin() x.cos() x.tanh() x.sigmoid() x.relu() x.abs() -x x.atan() x.erf() x.asinh() x.pow(2) x.pow(3)
x.square() F.gelu(x) F.silu(x) F.elu(x) F.selu(x) F.mish(x) F.softplus(x) F.hardswish(x) F.hardsigmoid(x)
F.leaky_relu(x) F.relu6(x) x.abs().sqrt() (x.abs()+1).log() (x*x+1).rsqrt() x.clamp(-0.5,0.8)
x.clamp(max=2).exp() x*0.01 x*3+1 1-x x/7 x+0.0 x*x.sigmoid() x+x x.contiguous()
torch.where(x>0.3,x,x*0.5+0.15) x.sum() x.amax()-x x.flatten()""".split()


def random_step(rng, shape):
    """Text for an operator on a tensor of this shape. It need not be valid: the caller tries it."""
    rank, pick, number = len(shape), rng.choice, rng.randint
    if rank == 0 or rng.random() < 0.25:
        return pick(UNARY)
    axis, n = rng.randrange(-rank, rank), min(max(rank - 2, 1), 3)
    size, channels, keep = shape[axis], shape[min(1, rank - 1)], pick((True, False))
    groups, factor = (
        pick([g for g in (1, 1, 2, channels) if channels % g == 0]),
        pick([f for f in range(1, size + 1) if size % f == 0]),
    )
    other = tuple(pick((1, each)) for each in shape[number(0, rank - 1) :])

    def each(low, high):
        return tuple(number(low, high) for _ in range(n)) if rng.random() < 0.5 else number(low, high)

    def conv():
        return f"{channels}, {groups * number(1, 4)}, {each(1, 5)}, {pick((1, each(1, 3)))}, {each(0, 3)}, groups={groups}, dilation={pick((1, 1, 2, 3))}, bias={keep}"

    linear = ("linear", "bilinear", "trilinear")[n - 1]
    return pick([
        f"nn.Conv{n}d({conv()})",
        f"nn.Conv{n}d({conv()})",
        f"nn.Conv{n}d({conv()}, padding_mode={pick(('reflect', 'replicate', 'circular'))!r})",
        f"nn.ConvTranspose{n}d({conv()}, output_padding={number(0, 1)})",
        f"nn.Linear({shape[-1]}, {pick(SIZES)}, bias={keep})",
        f"twice({pick((f'nn.Linear({shape[-1]}, {shape[-1]})', f'nn.Conv{n}d({channels}, {channels}, 1)'))})",
        f"nn.Sequential(nn.ZeroPad{n}d({tuple(number(0, 2) for _ in range(2 * n))}), nn.Conv{n}d({conv()}))",
        f"nn.{pick(('Max', 'Avg'))}Pool{n}d({each(1, 4)}, {each(1, 3)}, {each(0, 1)}, ceil_mode={keep})",
        f"nn.AvgPool{n}d({each(2, 4)}, {each(1, 3)}, {each(0, 1)}, count_include_pad={keep})",
        f"nn.Adaptive{pick(('Max', 'Avg'))}Pool{n}d({each(1, 6)})",
        f"F.interpolate(x, {pick((f'size={each(1, 12)}', f'scale_factor={pick((0.5, 1.5, 2.0, 3.0))}'))}, mode={pick(('nearest', 'nearest-exact', linear, 'bicubic'))!r})",
        f"F.interpolate(x, size={each(1, 12)}, mode={linear!r}, align_corners=True)",
        f"F.pad(x, {tuple(number(-1, 3) for _ in range(2 * number(1, n)))}, {pick(('constant', 'reflect', 'replicate', 'circular'))!r})",
        f"F.pad(x, {tuple(number(0, 2) for _ in range(2 * number(1, rank)))}, value={pick((0.0, 1.5))})",
        pick((f"nn.GroupNorm({groups}, {channels}, affine={keep})", f"nn.InstanceNorm{n}d({channels}, affine={keep})", f"nn.BatchNorm{n}d({channels})")),
        pick((f"nn.LayerNorm({shape[-number(1, 2):]})", f"nn.RMSNorm({shape[-1]}, 1e-5)", f"F.normalize(x, dim={axis})", f"nn.PReLU({channels})")),
        f"x.{pick(('sum', 'mean', 'amax', 'amin', 'std', 'logsumexp'))}({axis}, keepdim={keep})",
        f"x {pick('-+*')} x.{pick(('mean', 'amax', 'amin'))}({axis}, keepdim=True)",
        f"x.{pick(('softmax', 'log_softmax', 'cumsum', 'flip'))}({axis})",
        f"x.permute({rng.sample(range(rank), rank)})",
        pick((f"x.reshape({rng.sample(shape, rank)})", f"x.reshape(-1, {size})", f"x.reshape({shape[0]}, {factor}, -1)")),
        f"x.transpose({axis}, {rng.randrange(rank)})",
        pick((f"x.unflatten({axis}, ({factor}, -1))", f"x.unsqueeze({axis})", f"x.flatten({axis})", f"x.flatten(0, {axis})")),
        pick((f"x.narrow({axis}, {number(0, size - 1)}, {number(1, size)})", f"x.select({axis}, {number(0, size - 1)})", "x[..., ::2]", "x[:, 1:]")),
        pick((f"torch.cat([x, x.tanh()], {axis})", f"torch.stack([x, -x], {axis})", f"torch.mul(*x.chunk(2, {axis}))")),
        pick((f"x.roll({number(-3, 3)}, {axis})", f"x.repeat_interleave(2, {axis})", f"x.repeat({[number(1, 2) for _ in shape]})", "x.tril()")),
        f"torch.{pick(('add', 'sub', 'mul', 'maximum', 'minimum'))}(x, table{other})" if other else "x",
        pick(("x @ x.transpose(-1, -2)", f"x @ table({shape[-1]}, {pick(SIZES)})", "F.pixel_shuffle(x, 2)", "F.pixel_unshuffle(x, 2)")),
        pick((f"x.sort({axis})[0]", f"x.topk({number(1, size)}, {axis})[0]", f"x.index_select({axis}, torch.tensor({[rng.randrange(size) for _ in range(3)]}))")),
    ])  # fmt: skip


def table(*shape):
    return (torch.arange(float(math.prod(shape))) * 1.7 + 0.4).sin().reshape(shape)


def twice(layer):
    return nn.Sequential(layer, nn.Tanh(), layer)


class Step(nn.Module):
    def __init__(self, text):
        super().__init__()
        torch.default_generator.manual_seed(0)
        self.function = eval(
            text if text.startswith(("nn.", "twice")) else f"lambda x: {text}",
            {"torch": torch, "nn": nn, "F": F, "table": table, "twice": twice},
        )
        if "Norm" in text or "PReLU" in text:
            for tensor in self.state_dict().values():
                tensor.copy_(torch.rand(tensor.shape) + 0.5)

    def forward(self, x):
        return self.function(x)


class Chains(nn.Module):
    def __init__(self, chains):
        super().__init__()
        self.chains = nn.ModuleList(nn.Sequential(*map(Step, steps)) for _, steps in chains)
        self.inputs = tuple(
            torch.randn(shape, generator=torch.Generator().manual_seed(0)).half().float() for shape, _ in chains
        )
        self.eval()

    def forward(self, *inputs):
        return [chain(x) for chain, x in zip(self.chains, inputs, strict=True)]


@torch.no_grad()
def is_fair(chain, precision):
    """Whether the chain is valid, and so well conditioned that rounding alone stays far inside the tolerance."""
    bits = {"fp16": 10, "16a8w": 10, "8a8w": 8}[precision]
    try:
        model = Chains([chain])
        exact = noisy = model.inputs[0]
        for step in model.chains[0]:
            exact, noisy = step(exact), step(noisy)
            if not 0 < exact.numel() <= LARGEST or exact.dim() > 7 or not 0.01 < exact.abs().max() < 1000:
                return False
            scale = noisy.abs() + noisy.abs().mean() if precision == "fp16" else noisy.abs().max()
            noisy = noisy + torch.randn(noisy.shape) * scale * 2.0**-bits
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
        return False
    return error_of([noisy], [exact]) < OPERATOR_TOLERANCE[precision] / 2


def random_chain(rng, precision):
    while True:
        shape, steps = tuple(rng.choice(SIZES) for _ in range(rng.choice((2, 3, 3, 4, 4, 4, 5, 5)))), []
        shape, length = (rng.choice((1, 1, 2)), *shape[1:]), rng.randint(2, 6)
        current = shape
        for _ in range(40 if math.prod(shape) <= LARGEST else 0):
            if is_fair((shape, longer := [*steps, random_step(rng, current)]), precision):
                steps, model = longer, Chains([(shape, longer)])
                current = tuple(model(*model.inputs)[0].shape)
            if len(steps) == length:
                return shape, steps


def _blames_the_htp(output):
    return output.problem and not output.problem.endswith("quantization causes most of it")


def problems(chains, precision):
    """What is wrong with each chain, or "". A failure of the whole lowering is laid on all of them."""
    model = Chains(chains)
    try:
        lowered = qnn_passes.lower(model, model.inputs, precision=precision, timeout=120, locate_fault=False)
        if lowered.report.cpu_ops:
            return [f"on the CPU: {lowered.report.cpu_ops[0]}"] * len(chains)
        return [
            f"error {each.error:.3g}: {each.problem}" if _blames_the_htp(each) else ""
            for each in lowered.verify(locate_fault=False).outputs
        ]
    except qnn_passes.QnnPassesError as error:
        return [" ".join(str(error).split())[:300]] * len(chains)


def shrink(chain, problem, precision):
    """Drops steps from either end and from the middle for as long as the chain still fails."""
    shape, steps = chain
    candidates = [(shape, steps[:index] + steps[index + 1 :]) for index in reversed(range(len(steps)))]
    first = Chains([(shape, steps[:1])])
    for candidate in [candidates[0], (tuple(first(*first.inputs)[0].shape), steps[1:]), *candidates[1:-1]]:
        if candidate[1] and is_fair(candidate, precision) and (found := problems([candidate], precision)[0]):
            return shrink(candidate, found, precision)
    return chain, problem


def fuzz_batch(seed, precision):
    """The shrunk failures among one batch of chains."""
    rng = random.Random(seed)
    torch.manual_seed(0)
    chains = [random_chain(rng, precision) for _ in range(CHAINS_IN_A_BATCH)]
    together = problems(chains, precision)
    suspects = [
        (chain, problems([chain], precision)[0]) for chain, problem in zip(chains, together, strict=True) if problem
    ]
    finds = [shrink(chain, problem, precision) for chain, problem in suspects if problem]
    return finds or [(chains, f"only together: {problem}") for problem in together if problem][:1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", choices=OPERATOR_TOLERANCE, nargs="+", default=["fp16", "fp16", "16a8w", "8a8w"])
    args = parser.parse_args()
    sweep.warm_up()
    deadline, chains, finds = time.monotonic() + 60 * args.minutes, 0, 0
    for batch, precision in enumerate(itertools.cycle(args.precision)):
        if time.monotonic() > deadline:
            break
        chains += CHAINS_IN_A_BATCH
        for chain, problem in fuzz_batch(f"{args.seed}/{batch}", precision):
            finds += 1
            print(f"{precision} {chain!r}\n    {problem}", flush=True)
    print(f"{chains} chains, {finds} finds")
    return bool(finds)


if __name__ == "__main__":
    sys.exit(main())
