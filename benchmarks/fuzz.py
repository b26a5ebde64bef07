"""Differential fuzzer: random graphs with the blocks and widths of real models, on the simulator against PyTorch.

    python -m benchmarks.fuzz --minutes 30 --seed 1 --precision fp16

A graph is the text of a reproducer. A find is cut down by repair, which also says what mends it.
"""

import argparse
import functools
import itertools
import math
import random
import re
import sys
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import qnn_passes
from qnn_passes._passes.plan import Plan, fingerprint
from qnn_passes._passes.precision import A8W8, A16W8, FLOAT
from qnn_passes.capture.program import capture
from qnn_passes.core.chips import hardware_of
from qnn_passes.verification.regions import Regions, name_of
from qnn_passes.verification.reproducer import script
from qnn_passes.verification.snippets import NAMES, Reproducer

from . import fuzz_steps as steps
from . import routes, sweep
from .faults import CHIPS, Reproducers
from .outcome import OPERATOR_TOLERANCE, error_of

GRAPHS_IN_A_BATCH = 5  # a lowering costs a second before its first operator
LARGEST = 100_000  # elements of one value
MOST_WORK = 1e8  # floating-point operations of one step
MOST_WEIGHTS = 2e6
KINDS = ("blocks", "small", "pads", "tuned")
PRECISIONS = ("fp16", "16a8w", "8a8w", "fp16", "16a4w", "8a8w", "fp16a8w")
MIXED = "mixed"
_INVALID = RuntimeError, ValueError, IndexError, TypeError, AssertionError
KNOWN_LIMIT = "casts the stored integers"  # of a quantized tensor


def first_shape(rng, kind):
    pick, batch = rng.choice, rng.choice((1, 1, 2, 2, 3, 4))
    if kind == "pads":
        return (min(batch, 2), pick((1, 3, 8, 16, 32)), *map(pick, steps.PADDED_SIDES[pick((1, 2, 2, 2, 3))]))
    if kind == "tuned":
        return (min(batch, 2), pick((1, 3, 3, 8, 16, 32, 64)), *pick(steps.TUNED_SIDES))
    if kind == "small":
        return (min(batch, 2), *(pick(steps.SIZES) for _ in range(pick((1, 2, 2, 3, 3, 3, 4, 4)))))
    side = pick(steps.SIDES)
    return pick(
        [(batch, pick(steps.TOKENS), pick(steps.WIDTHS)), (batch, pick(steps.CHANNELS), side, pick((side, side, 20)))]
    )


def random_step(rng, shape, kept, kind):
    chance, small = rng.random(), kind == "small"
    if kind == "pads":
        return (steps.pad_step if chance < (0.25 if len(kept) % 2 else 0.85) else steps.window_step)(rng, shape)
    if kind == "tuned":
        return {3: steps.signal_step, 4: steps.tuned_image_step, 5: steps.volume_step}[len(shape)](rng, shape)
    if kept and shape and chance < 0.25:
        return steps.joining_step(rng, shape, kept)
    if small or chance < 0.4 or len(shape) not in (3, 4):
        return steps.operator_step(rng, shape)
    return (steps.token_step if len(shape) == 3 else steps.image_step)(rng, shape)


def inputs_read_by(text):
    """Beside `x`, a step may read a padding mask and a position in a text."""
    return set(re.findall(r"\b(?:m|start)\b", text))


def is_affordable(text, values, largest=LARGEST):
    """The meta device tells that without the work."""
    made = []
    names = NAMES | {name: value.to("meta") for name, value in values.items()}
    with (
        torch.device("meta"),
        FlopCounterMode(display=False) as work,
        torch.nn.modules.module.register_module_parameter_registration_hook(
            lambda *arguments: made.append(arguments[2])
        ),
    ):
        try:
            size = eval(text, names).numel()
        except _INVALID:
            return False
    weights = sum(parameter.numel() for parameter in made if parameter is not None)
    return size <= largest and work.get_total_flops() <= MOST_WORK and weights <= MOST_WEIGHTS


def evaluated(text, values, largest=LARGEST):
    """The result of a step that is valid, not too large, and has ordinary values."""
    try:
        result = eval(text, NAMES | values)
    except _INVALID:
        return None
    is_usable = 0 < result.numel() <= largest and result.dim() <= 6 and result.is_floating_point()
    return result if is_usable and 0.01 < result.abs().max() < 1000 and _varies(result) else None


def _varies(values):
    """`(c - x) + x` leaves nothing but rounding to quantize."""
    return values.numel() == 1 or values.std() > 1e-3 * values.abs().max()


class _Rounding(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple) else result
        if not op.is_view and isinstance(first, torch.Tensor) and first.is_floating_point():
            first.mul_(1 + torch.randn(first.shape) * 2.0**-11)
            first.copy_(first.where(first.abs() >= 2.0**-14, first.half().to(first.dtype)))  # underflow
        return result


def is_fair(text):
    """Whether the graph is so well conditioned that rounding alone stays far inside the tolerance."""
    model = Reproducer(text)
    exact = model(*model.inputs)
    with _Rounding():
        noisy = model(*model.inputs)
    return exact.half().isfinite().all() and error_of([noisy], [exact]) < OPERATOR_TOLERANCE["fp16"] / 4


@torch.no_grad()
def random_graph(rng, kinds=KINDS):
    """Of real models' blocks, of small and odd sizes, of pads and what reads them, or of what tuning rules rewrite."""
    kind = rng.choice(kinds)
    while True:
        if math.prod(shape := first_shape(rng, kind)) > (LARGEST if kind == "blocks" else LARGEST // 5):
            continue
        inputs = {"x": f"randn{shape}"}
        if len(shape) == 3 and kind == "blocks":
            lengths = [[rng.randint(1, shape[1])] for _ in range(shape[0])]
            inputs |= {"m": f"(torch.arange({shape[1]}) < tensor({lengths})).long()", "start": f"tensor({lengths[0]})"}
        values = {name: eval(source, dict(NAMES)) for name, source in inputs.items()}
        lines, length = [], rng.randint(3, 6)
        for _ in range(60):
            kept = [name for name in values if name.startswith("v")]
            text = random_step(rng, tuple(values["x"].shape), kept, kind)
            if not inputs_read_by(text) <= inputs.keys():
                continue
            if is_affordable(text, values) and (result := evaluated(text, values)) is not None:
                name = f"v{len(lines)}"
                values[name], values["x"] = values["x"], result
                lines.append((name, text))
            if len(lines) == length:
                break
        used = " ".join(text for _, text in lines)
        body = ", ".join(f"{f'{name} := x, ' * (name in used)}x := {text}" for name, text in lines)
        given = "".join(f"{name} = {inputs[name]}; " for name in inputs if name in {"x", *inputs_read_by(used)})
        text = f"{given}[{body}][-1]"
        if len(lines) == length and is_fair(text):
            return text


def _blames_the_htp(output, precision):
    """A quantized graph is judged against its Q/DQ model, from which the HTP drifts as far as that is off itself."""
    if output.htp_error is None:
        return not output.ok
    return output.htp_error > max(0.05 if precision in ("8a8w", MIXED) else 0.02, 2 * output.quantization_error)


def _compiled(model, precision, soc="SM8650", **options):
    """A mix draws each operator's precision from its kind and shapes, so that a graph has the same in any batch."""
    if precision == MIXED:
        offered = [A8W8, A16W8] * 3 + [FLOAT] * hardware_of(soc).has_fp16
        graph = capture(model, model.inputs).exported["forward"].graph
        calls = (node for node in graph.nodes if node.op == "call_function")
        precisions = {name_of(node): random.Random(f"{node.target} {_shapes(node)}").choice(offered) for node in calls}
        options["plan"], precision = Plan(A8W8, precisions, model=fingerprint(graph)), None
    return routes.compiled(model, model.inputs, precision, soc=soc, **options)


def _shapes(node):
    return [getattr(source.meta.get("val"), "shape", None) for source in (node, *node.all_input_nodes)]


def problems(texts, precision, **options):
    """What is wrong with each graph, or "". A failure of the whole lowering is laid on all of them."""
    model = Reproducers(texts)
    try:
        lowered = _compiled(model, precision, timeout=120, locate_fault=False, **options)
        if left := [cpu_op for cpu_op in lowered.report.cpu_ops if KNOWN_LIMIT not in cpu_op.reason]:
            return [f"on the CPU: {left[0]}"] * len(texts)
        return [
            f"error {output.error:.3g}: {output.problem}" if _blames_the_htp(output, precision) else ""
            for output in lowered.verify(locate_fault=False).outputs
        ]
    except qnn_passes.QnnPassesError as error:
        return [" ".join(str(error).split())[:300]] * len(texts)


def minimised(text, precision, **options):
    """The operators at fault, and what mends them."""
    model = Reproducer(text)
    try:
        lowered = _compiled(model, precision, verify=True, repair_timeout=90, timeout=60, **options)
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


def problems_apart(texts, precision, **options):
    """Halves a batch whose lowering fails as a whole. If no half fails, they all keep the blame."""
    found = problems(texts, precision, **options)
    if len(texts) == 1 or not all(found) or found[0].startswith("error"):
        return found
    halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
    apart = [problem for half in halves for problem in problems_apart(half, precision, **options)]
    return apart if any(apart) else [f"only together: {problem}" for problem in found]


def fuzz_batch(seed, precision, soc="SM8650", kinds=KINDS, cuts_down=True):
    """The failures among one batch of graphs."""
    rng = random.Random(seed)
    texts = [random_graph(rng, kinds) for _ in range(GRAPHS_IN_A_BATCH)]
    return [
        f"{text}\n    {problem}" + (f"\n    {minimised(text, precision, soc=soc)}" if cuts_down else "")
        for text, problem in zip(texts, problems_apart(texts, precision, soc=soc), strict=True)
        if problem
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--precision", choices=sorted({*PRECISIONS, MIXED}), nargs="+", default=PRECISIONS)
    parser.add_argument("--soc", nargs="+", default=list(CHIPS.values()), help="by default one of each architecture")
    parser.add_argument("--kind", choices=KINDS, nargs="+", default=KINDS)
    parser.add_argument("--graphs", type=float, default=math.inf, help="stop when so many in a row are right")
    parser.add_argument("--whole", action="store_true", help="do not cut a find down")
    args = parser.parse_args()

    def batches():
        deadline = time.monotonic() + 60 * args.minutes
        for number, (precision, soc) in enumerate(zip(itertools.cycle(args.precision), itertools.cycle(args.soc))):
            if time.monotonic() > deadline or clean >= args.graphs:
                return
            if hardware_of(soc).has_fp16 or not precision.startswith("fp16"):
                work = functools.partial(fuzz_batch, f"{args.seed}/{number}", precision, soc, args.kind, not args.whole)
                yield (f"{soc} {precision}", number), work

    graphs = finds = clean = 0
    for (place, number), found in sweep.results_of(batches(), args.jobs, seconds=400):
        found = found if isinstance(found, list) else [f"batch {number} itself failed: {found}"]
        graphs, finds, clean = graphs + GRAPHS_IN_A_BATCH, finds + len(found), 0 if found else clean + GRAPHS_IN_A_BATCH
        for finding in found:
            print(f"{place} {finding}", flush=True)
        print(f"{graphs} graphs, {finds} finds, none in the last {clean}", file=sys.stderr, flush=True)
    return bool(finds)


if __name__ == "__main__":
    sys.exit(main())
