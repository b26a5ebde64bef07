"""The algorithms for 8 bits, in their order. Each is kept only where a trial shows that it helps."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram

from .._passes.engine import Editor
from .._passes.precision import A8W8, Precision, planned_precision
from .._passes.rows import READ_ROWS
from ..capture.samples import Samples
from ..capture.state import first_state
from .clipping import clipped_ranges, most_clipped
from .equalization import equalize
from .observed import Observed
from .refitting import Refit
from .rotation import rotate
from .rounded_run import LossProbe
from .weights import Memo, round_all, saved_layers
from .widening import Needs, activations_to_widen, weights_to_widen

Transform = Callable[[Editor, Samples], bool]
TRANSFORMS: dict[str, Transform] = {"rotation": rotate, "equalization": equalize}
NAMES = (*TRANSFORMS, "clipping", "widening", "bias correction", "refitting")
_FEWEST_SAMPLES, _FEWEST_FOR_WEIGHTS = 8, 4
_JUDGED, _FOR_A_TRIAL, _FITTED, SURVEYED = 8, 8, 32, 6  # samples at most


def can_learn(programs: Mapping[str, ExportedProgram], samples: Samples, fewest: int = _FEWEST_SAMPLES) -> bool:
    """Whether the algorithms can learn from the samples.

    They cannot with several methods, which share their weights and ranges, nor with state, which needs its calls in a
    row.
    """
    return len(programs) == 1 and len(samples) >= fewest and not first_state(programs.values())


@dataclass(frozen=True)
class Algorithms:
    """Applies the algorithms in `names`. Each learns from some of `samples`, and is judged on the others."""

    samples: Samples
    metric: Any = None
    names: Collection[str] = NAMES
    has_trials: bool = True

    def suiting(self, programs: Mapping[str, ExportedProgram]) -> "Algorithms":
        """Returns those of the algorithms that suit the programs.

        A language model's residual stream is always rotated, as its first token holds outliers that even 16 bits
        cannot.
        """
        nodes = [node for program in programs.values() for node in program.graph.nodes]
        has_8_bits = any(precision and precision.activation_bits == 8 for precision in map(planned_precision, nodes))
        if any(node.target is READ_ROWS for node in nodes):
            return Algorithms(self.samples, names={"rotation"}.intersection(self.names), has_trials=False)
        if has_8_bits:
            return self if can_learn(programs, self.samples) else Algorithms(self.samples, names=())
        may_widen = can_learn(programs, self.samples, _FEWEST_FOR_WEIGHTS)
        return Algorithms(self.samples, self.metric, {"widening"}.intersection(self.names) if may_widen else ())

    def transform(self, fresh: Callable[[], Editor], observe: Callable[[Editor], Observed]) -> Editor:
        """Returns the float graph after the transforms that lower the loss.

        `fresh` gives a copy of the graph, which `observe` uses up.
        """
        (fitted, judged), kept = self._split(_FOR_A_TRIAL), list[Transform]()

        def transformed(transforms: list[Transform], samples: Samples) -> tuple[Editor, list[bool]]:
            return (editor := fresh()), [transform(editor, samples) for transform in transforms]

        def calibrated(editor: Editor) -> Observed:
            (observed := observe(editor)).calibrate(fitted.calls())
            return observed

        trial = least = None
        wanted = [transform for name, transform in TRANSFORMS.items() if name in self.names]
        if not self.has_trials:
            return transformed(wanted, self.samples)[0]
        for transform in wanted:
            editor, changes = transformed([*kept, transform], fitted)
            if not changes[-1]:
                continue
            if trial is None or least is None:
                trial = LossProbe(plain := calibrated(fresh()), judged, self.metric)
                least = trial.loss(plain)
            if (loss := trial.loss(calibrated(editor))).is_under(least):
                kept, least = [*kept, transform], loss
        return transformed(kept, self.samples.spread(_FITTED))[0]

    def clip(self, observed: Observed) -> None:
        """Clips the ranges of a calibrated graph in place, if that lowers the loss."""
        fitted, judged = self._split(_FITTED)
        if "clipping" in self.names and (ranges := clipped_ranges(observed, fitted, self.metric)):
            worst = self.samples.at([most_clipped(observed, ranges, self.samples)])
            trial = LossProbe(observed, Samples.of([*judged.calls(), *worst.calls()]), self.metric)
            before = trial.loss(observed)
            for observer, ends in ranges.items():
                observer.clipped = ends
            for observer in () if trial.loss(observed).is_under(before) else ranges:
                observer.clipped = None

    def widen(self, observed: Observed, precision: Precision, memo: Memo) -> list[Needs]:
        """Returns sets of operators that would gain from 16 bits, the most expensive first: for their activations in
        8a8w, and for their weights in 16a8w.
        """
        if "widening" not in self.names:
            return []
        surveyed = self.samples.spread(SURVEYED)
        if precision == A8W8:
            return activations_to_widen(observed, surveyed, self.metric)
        return weights_to_widen(observed, self.samples, surveyed, self.metric, memo)

    def round(self, observed: Observed, memo: Memo) -> None:
        """Rounds the weights. Then it refits weights and biases, or else the biases alone."""
        fitted, judged = self._split(_FITTED)
        tries = [True] * ("refitting" in self.names) + [False] * ("bias correction" in self.names)
        if not tries:
            round_all(observed, self.samples, memo)
            return
        # Both must see the float model, and rounding moves its biases.
        refit, trial = Refit(observed, fitted, self.metric), LossProbe(observed, judged, self.metric)
        round_all(observed, self.samples, memo)
        before, restore = trial.loss(observed), saved_layers(observed)
        for with_weights in tries:
            refit.apply(with_weights)
            if trial.loss(observed).is_under(before):
                return
            restore()

    def _split(self, most: int) -> tuple[Samples, Samples]:
        """Returns up to `most` samples to learn from, and others to judge by."""
        count = len(self.samples)
        judged = range(1, count, max(count // _JUDGED, 3))[:_JUDGED]
        return self.samples.without(judged).spread(most), self.samples.at(judged)
