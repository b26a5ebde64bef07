"""Fits each layer to the inputs that it will get, with all the rounding before it, so that it gives what floats give.

Least squares moves its weights, which are then rounded for those inputs (as in Qronos, Zhang et al., 2025). Its bias
gives each channel its mean in floats. The samples go through the graph side by side, so that each layer sees the
corrections before it.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from .._passes.engine import Call
from .._passes.ops import for_any_strides
from ..capture.samples import Samples
from ..support import progress
from .least_squares import Regression
from .observed import Observed
from .rounded_run import Rounder
from .rounding import chosen_rows, round_weights, rows_of
from .sensitivity import UNSEEN, gradients
from .weights import roundable, stored_biases, use_rounded

_BYTES = 1 << 27  # of the largest tensor, for all samples together
_FEWEST_ROWS = 256  # in all samples. A fit to fewer is mostly chance

Held = dict[Node, list[Any]]  # a value for each sample


class Refit:
    """Refits the layers of one graph. It weights each position by its effect on the outputs: in a ViT, mostly the class
    token.
    """

    def __init__(self, observed: Observed, samples: Samples, metric: Any) -> None:
        values = (node.meta.get("val") for node in observed.module.graph.nodes if node.op == "call_function")
        largest = max((4 * value.numel() for value in values if isinstance(value, Tensor)), default=1)
        self._observed, self._samples = observed, samples.spread(_BYTES // max(largest, 1))
        self._layers = {calls[0].node: calls[0] for calls in roundable(observed).values() if len(calls) == 1}
        self._float_biases = stored_biases(observed)
        self._importance = collections.defaultdict[Node, list[Tensor]](list)
        with contextlib.suppress(RuntimeError):  # an operator with no gradient
            for _, found in gradients(observed, self._samples, metric, set(self._layers), 1) if self._layers else ():
                for node in self._layers.keys() & found.keys():
                    energy = found[node].square().sum(self._axis(self._layers[node]), keepdim=True)
                    self._importance[node].append(
                        (energy / energy.mean()).nan_to_num(1, 1).lerp(torch.ones(()), UNSEEN)
                    )

    def apply(self, with_weights: bool) -> None:
        """Refits the biases in place, and with `with_weights` the weights too."""
        nodes, rounder = list(self._observed.module.graph.nodes), Rounder(self._observed)
        inputs = (node for node in nodes if node.op == "placeholder")
        exact: Held = dict(zip(inputs, map(list, zip(*self._samples, strict=True)), strict=True))
        rounded = dict(exact)
        for node in (node for node in nodes if node.op not in ("placeholder", "output")):
            exact[node] = list(self._run(node, exact, self._float_biases.get))
            layer, importance = self._layers.get(node), self._importance_of(node, exact[node])
            if layer and importance and with_weights:
                self._fit_weights(layer, exact, rounded, importance)
            rounded[node] = list(self._run(node, rounded, rounder))
            if layer and importance and self._has_own_bias(layer):
                self._fit_bias(layer, exact[node], rounded[node], importance)
            for operand in node.all_input_nodes:
                if max(operand.users) is node:
                    del exact[operand], rounded[operand]
            progress.refresh()

    def _run(self, node: Node, held: Held, observe: Callable[[Node, Any], Any]) -> Iterator[Any]:
        for index in range(len(self._samples)):
            args, kwargs = map_arg((node.args, node.kwargs), {x: held[x][index] for x in node.all_input_nodes}.get)
            if node.op == "call_function":
                yield for_any_strides(node.target)(*args, **kwargs)
            else:
                yield observe(node, args[0]) if node.op == "call_module" else self._observed.attribute(node)

    def _importance_of(self, node: Node, results: list[Tensor]) -> list[Tensor]:
        """With a mean of 1 in each sample. Empty if there is nothing to fit."""
        if node not in self._layers:
            return []
        if len(known := self._importance[node]) != len(results):  # no gradient reached it
            known = [torch.ones_like(result.narrow(self._axis(self._layers[node]), 0, 1)) for result in results]
        return known if sum(map(torch.numel, known)) >= _FEWEST_ROWS else []

    def _axis(self, layer: Call) -> int:
        return 1 - self._observed.stored(layer.operand(1)).dim()

    def _has_own_bias(self, layer: Call) -> bool:
        return self._observed.is_stored(bias := layer.operand(2)) and len(bias.users) == 1

    def _fit_weights(self, layer: Call, exact: Held, rounded: Held, importance: list[Tensor]) -> None:
        observed, x, weight = self._observed, layer.operand(0), layer.operand(1)
        if (observer := observed.observer(weight)).quant_max > 127:
            return
        regression = Regression(stored := observed.stored(weight), layer.get("groups", 1))
        for want, got, weights in zip(exact[x], rounded[x], importance, strict=True):
            exact_rows, rounded_rows = (rows_of(values, stored, layer.operands) for values in (want, got))
            regression.add(exact_rows, rounded_rows, weights.flatten()[chosen_rows(weights.numel())])
        if (fitted := regression.fitted(self._has_own_bias(layer))) is not None:
            use_rounded(observed, [layer], round_weights(fitted, observer, regression.moments))
            rounded[weight] = [Rounder(observed)(weight, stored)] * len(importance)

    def _fit_bias(self, layer: Call, exact: list[Tensor], rounded: list[Tensor], importance: list[Tensor]) -> None:
        axis, bias = self._axis(layer), layer.operand(2)
        others = [dim for dim in range(-exact[0].dim() - 1, 0) if dim != axis]
        errors = ((want - got).mul_(weights) for want, got, weights in zip(exact, rounded, importance, strict=True))
        shift = torch.stack([error.unsqueeze(0).mean(others) for error in errors]).mean(0).nan_to_num(0, 0, 0)
        self._observed.store(bias, self._observed.stored(bias) + shift)
        for output in rounded:
            output.movedim(axis, -1).add_(shift)
