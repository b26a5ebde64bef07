"""Differential fuzzer: random graphs with the blocks and widths of real models, on the simulator against PyTorch.

    python -m benchmarks.fuzz --minutes 30 --seed 1 --precision fp16

A graph is the text of a reproducer. A find is cut down by repair, which also says what mends it.
"""

import argparse
import functools
import math
import random
import sys
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import qnn_passes
from qnn_passes.capture.program import capture
from qnn_passes.verification.regions import Regions
from qnn_passes.verification.reproducer import script
from qnn_passes.verification.snippets import NAMES, Reproducer

from . import fuzz_steps as steps
from . import routes, sweep
from .faults import Reproducers
from .outcome import OPERATOR_TOLERANCE, error_of

GRAPHS_IN_A_BATCH = 5  # a lowering costs a second before its first operator
LARGEST = 100_000  # elements of one value
MOST_WORK = 1e8  # floating-point operations of one step
MOST_WEIGHTS = 2e6
KNOWN_LIMIT = "casts the stored integers"  # of a quantized tensor


def first_shape(rng, small):
    pick, batch = rng.choice, rng.choice((1, 1, 2, 2, 3, 4))
    if small:
        return (min(batch, 2), *(pick(steps.SIZES) for _ in range(pick((1, 2, 2, 3, 3, 3, 4, 4)))))
    side = pick(steps.SIDES)
    return pick(
        [(batch, pick(steps.TOKENS), pick(steps.WIDTHS)), (batch, pick(steps.CHANNELS), side, pick((side, side, 20)))]
    )


def random_step(rng, shape, kept, small):
    chance = rng.random()
    if kept and shape and chance < 0.25:
        return steps.joining_step(rng, shape, kept)
    if small or chance < 0.4 or len(shape) not in (3, 4):
        return steps.operator_step(rng, shape)
    return (steps.token_step if len(shape) == 3 else steps.image_step)(rng, shape)


def _result(text, values):
    """Of a step that is valid and not too large. The meta device tells that without the work."""
    try:
        with torch.device("meta"), FlopCounterMode(display=False) as work:
            made = []
            names = NAMES | {name: each.to("meta") for name, each in values.items()}
            with torch.nn.modules.module.register_module_parameter_registration_hook(
                lambda *each: made.append(each[2].numel() if each[2] is not None else 0)
            ):
                result = eval(text, names)
        if (
            not 0 < result.numel() <= LARGEST
            or result.dim() > 6
            or work.get_total_flops() > MOST_WORK
            or sum(made) > MOST_WEIGHTS
        ):
            return None
        result = eval(text, NAMES | values)
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
        return None
    return result if result.is_floating_point() and 0.01 < result.abs().max() < 1000 and _varies(result) else None


def _varies(values):
    """`(c - x) + x` leaves nothing but rounding to quantize."""
    return values.numel() == 1 or values.std() > 1e-3 * values.abs().max()


class _Rounding(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple) else result
        if not op.is_view and isinstance(first, torch.Tensor) and first.is_floating_point():
            first.mul_(1 + torch.randn(first.shape) * 2.0**-11)
        return result


def is_fair(text):
    """Whether the graph is so well conditioned that rounding alone stays far inside the tolerance."""
    model = Reproducer(text)
    exact = model(*model.inputs)
    with _Rounding():
        noisy = model(*model.inputs)
    return exact.isfinite().all() and error_of([noisy], [exact]) < OPERATOR_TOLERANCE["fp16"] / 4


@torch.no_grad()
def random_graph(rng, small=None):
    """One in four is of small and odd sizes, where other faults live."""
    small = rng.random() < 0.25 if small is None else small
    while True:
        if math.prod(shape := first_shape(rng, small)) > (LARGEST // 5 if small else LARGEST):
            continue
        inputs = f"x = randn{shape}"
        if len(shape) == 3 and not small:
            lengths = [[rng.randint(1, shape[1])] for _ in range(shape[0])]
            inputs += f"; m = (torch.arange({shape[1]}) < tensor({lengths})).long()"
        values, lines, length = {}, [], rng.randint(3, 6)
        exec(inputs, dict(NAMES), values)
        for _ in range(60):
            kept = [name for name in values if name.startswith("v")]
            text = random_step(rng, tuple(values["x"].shape), kept, small)
            if ("m[" not in text or "m" in values) and (result := _result(text, values)) is not None:
                name = f"v{len(lines)}"
                values[name], values["x"] = values["x"], result
                lines.append((name, text))
            if len(lines) == length:
                break
        used = " ".join(text for _, text in lines)
        body = ", ".join(f"{f'{name} := x, ' * (name in used)}x := {text}" for name, text in lines)
        text = f"{inputs if 'm[' in used else inputs.split(';')[0]}; [{body}][-1]"
        if len(lines) == length and is_fair(text):
            return text


def _blames_the_htp(output):
    return output.problem and not output.problem.endswith("quantization causes most of it")


def problems(texts, precision, **options):
    """What is wrong with each graph, or "". A failure of the whole lowering is laid on all of them."""
    model = Reproducers(texts)
    try:
        lowered = routes.compiled(model, model.inputs, precision, timeout=120, locate_fault=False, **options)
        if left := [each for each in lowered.report.cpu_ops if KNOWN_LIMIT not in each.reason]:
            return [f"on the CPU: {left[0]}"] * len(texts)
        return [
            f"error {each.error:.3g}: {each.problem}" if _blames_the_htp(each) else ""
            for each in lowered.verify(locate_fault=False).outputs
        ]
    except qnn_passes.QnnPassesError as error:
        return [" ".join(str(error).split())[:300]] * len(texts)


def minimised(text, precision, **options):
    """The operators at fault, and what mends them."""
    model = Reproducer(text)
    try:
        lowered = routes.compiled(model, model.inputs, precision, verify=True, repair_timeout=90, timeout=60, **options)
    except qnn_passes.QnnPassesError as error:
        if not (lowered := error.nearest):
            return str(error)[-300:]
    if not (found := next(iter(lowered.plan.repairs), None) or lowered.verify().fault):
        return lowered.report.gave_up
    regions = Regions(capture(model, model.inputs).methods["forward"])
    code = script(regions.cut(regions.named(found.region))[0], {})
    lines = [
        line.strip() for line in code[code.index("super().__init__()") : code.index("if __name__")].splitlines()[1:]
    ]
    return "\n    ".join([f"repaired by {getattr(found, 'action', 'nothing')}", *filter(None, lines)])


def fuzz_batch(seed, precision):
    """The failures among one batch of graphs."""
    rng = random.Random(seed)
    texts = [random_graph(rng) for _ in range(GRAPHS_IN_A_BATCH)]
    together = problems(texts, precision)
    alone = [(text, problems([text], precision)[0]) for text, problem in zip(texts, together, strict=True) if problem]
    finds = [f"{text}\n    {problem}\n    {minimised(text, precision)}" for text, problem in alone if problem]
    return finds or [f"{texts}\n    only together: {together}"] * any(together)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--precision", choices=OPERATOR_TOLERANCE, nargs="+", default=["fp16", "fp16", "16a8w", "8a8w"])
    args = parser.parse_args()

    def batches():
        deadline, number = time.monotonic() + 60 * args.minutes, 0
        while time.monotonic() < deadline:
            precision, number = args.precision[number % len(args.precision)], number + 1
            yield precision, functools.partial(fuzz_batch, f"{args.seed}/{number}", precision)

    graphs = finds = clean = 0
    for precision, found in sweep.results_of(batches(), args.jobs, seconds=400):
        found = found if isinstance(found, list) else [f"the batch itself failed: {found}"]
        graphs, finds, clean = graphs + GRAPHS_IN_A_BATCH, finds + len(found), 0 if found else clean + GRAPHS_IN_A_BATCH
        for each in found:
            print(f"{precision} {each}", flush=True)
        print(f"{graphs} graphs, {finds} finds, none in the last {clean}", file=sys.stderr, flush=True)
    return bool(finds)


if __name__ == "__main__":
    sys.exit(main())
