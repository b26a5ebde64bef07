"""Observers that know what their tensor is for."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from executorch.backends.qualcomm.quantizer.observers.per_block_param_observer import PerBlockParamObserver
from torch import Tensor
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver

FADED = 12.0  # a score this far under its row's greatest has a weight of 6e-6
_DEVIATIONS = 4  # of headroom in 16 bits
_FEW_VALUES = 4096  # in a smaller tensor each value counts, so it gets some headroom in 8 bits too
_UNOBSERVED = 200.0  # taken for the spread of scores in fp16
_OUTPUT_ROOM = 0.5
_EVEN = 8
_MOST_REFINED = 32  # from 64 on, the compiler has no kernel for a 16-bit clamp between two sums
_MOST_REFINED_SUM = 2**12  # nor for a sum whose range is 2 ** 15 times under a term's, as when a ReLU leaves only zeros
_WIDEST_FLOOR = 8.0  # a term past that is a mask's fill, beside which the other must keep its digits
_BIAS_LIMIT = 2**30
_SOFTMAX_UNIT = 2.0**-16  # an 8-bit softmax rounds its step down to a multiple of this, and so is too large
GREATEST_FACTOR = 0x7F7F  # a product takes a signed 16-bit operand as two signed bytes
_NEARLY_CENTRED = 16  # steps. An 8-bit product takes such a zero point of its second operand for 128, and clips
_NEARLY_AS_WIDE = 0.95
_FACTOR_STEPS = 2**11  # before v73 the factor from a sum to its result has the precision of fp16
_BLOCK_STEPS = 16  # a block's scale is from 1 to this many times its channel's


class _Extreme:
    """The greatest value of each sample, as running sums."""

    def __init__(self) -> None:
        self.top, self.count, self._total, self._squares = -math.inf, 0, 0.0, 0.0

    def add(self, top: float, is_whole: bool) -> None:
        """A piece of the tensor says nothing about how samples differ."""
        self.top = max(self.top, top)
        if is_whole:
            self.count, self._total, self._squares = self.count + 1, self._total + top, self._squares + top * top

    def beyond(self, deviations: float, least: float = 0.0, most: float = math.inf) -> float:
        """The more the samples differ, the further the next one may reach."""
        deviation = math.sqrt(max(self._squares / self.count - (self._total / self.count) ** 2, 0))
        return self.top + min(max(deviations * deviation, least * (self._total < self.top * self.count)), most)


@dataclass(frozen=True)
class Onward:
    """An operator that hands a fill on: the observers of its result and of its other operands, which are None in fp16.

    It adds those operands to the fill or chooses among them. With a `power` it scales by them.
    """

    result: Any
    others: list[Any]
    power: int

    @property
    def hands_it_on(self) -> bool:
        """Whether the result still holds the fill as one."""
        is_fill = isinstance(self.result, ActivationRange) and self.result.holds_fill
        return self.result is None or (is_fill and (not self.power or self.result.is_even))

    @property
    def depth(self) -> float:
        """How deep the fill in its operand must be, so that no hidden value comes up among the others."""
        later = self.result.depth if isinstance(self.result, ActivationRange) else _UNOBSERVED
        unobserved = 0.0, 1.0 if self.power else _UNOBSERVED
        ends = [other.ends if isinstance(other, ActivationRange) else unobserved for other in self.others]
        if not self.power:
            return later + sum(high - low for low, high in ends)
        return later * math.prod(max(-low, high, 1e-6) ** self.power for low, high in ends)


@dataclass
class Use:
    """What the readers of a tensor can tell apart. They take all that is beyond `low` or `high` alike.

    With `in_softmax` they are all softmaxes along the last axis, and with `in_exp` quantized exponentials. `sides` has
    the signs of the fills that they absorb.
    """

    HUGE: ClassVar = 1000.0  # a fill is beyond this, and no other value is near

    low: float = -math.inf
    high: float = math.inf
    in_softmax: bool = False
    in_exp: bool = False
    is_output: bool = False
    reaches_output: bool = False  # whatever else reads it
    least_spans: tuple[float, float] = (0.0, 0.0)  # in 8 bits, and in 16
    is_from_softmax: bool = False
    is_second_factor: bool = False  # of a matrix product
    sides: frozenset[int] = frozenset()
    onward: list[Onward] = field(default_factory=list)
    unclamped: list["ActivationRange"] = field(default_factory=list)  # the inputs of the clamps that write it
    converted: list[Any] = field(default_factory=list)  # the observers before the conversions that write it
    terms: list["ActivationRange"] = field(default_factory=list)  # of the sums that write it, also through a clamp


class ActivationRange(MinMaxObserver):
    """The least and greatest value seen, less what no reader needs. In 16 bits it leaves room for unseen inputs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.use, self._least_top = Use(), _Extreme()
        self._all, self._ordinary = (_Extreme(), _Extreme()), (_Extreme(), _Extreme())
        self._shape: torch.Size | None = None
        self._fills, self._has_gap = set[int](), True
        self._pinned: tuple[Tensor, Tensor] | None = None
        self.clipped: tuple[float, float] | None = None  # its range in 8 bits, if that gives up the extremes
        self.tied: Sequence[ActivationRange] = ()  # with which it shares one range
        self.is_even = True  # as a flag times a fill is, and a signal times a gain is not

    def forward(self, x_orig: Tensor) -> Tensor:
        """Records the extremes of one value, and returns the value."""
        if not (x := x_orig.detach()).numel():
            return x_orig
        self._shape = x.shape if self._shape is None else self._shape
        is_whole, (low, high) = x.shape == self._shape, map(float, x.aminmax())
        ends = ordinary = (low, high) if math.isfinite(high - low) else x.nan_to_num(0, 0, 0).aminmax()
        if self.use.sides and max(-low, high) >= Use.HUGE:
            self._fills |= {side for side, end in ((-1, -low), (1, high)) if end >= Use.HUGE}
            sizes = x.abs()
            ordinary, huge = x.where(sizes < Use.HUGE, 0).aminmax(), sizes[sizes >= Use.HUGE]
            self.is_even &= bool(huge.max() <= _EVEN * huge.min())
        self._has_gap &= max(abs(float(extreme)) for extreme in ordinary) < Use.HUGE / 4
        for (lows, highs), (least, greatest) in ((self._all, ends), (self._ordinary, ordinary)):
            lows.add(-float(least), is_whole)
            highs.add(float(greatest), is_whole)
        if self.use.in_softmax:
            tops = x.amax(-1)
            visible = tops.where((tops > -Use.HUGE) | (not self.use.sides), math.inf)
            self._least_top.add(-float(visible.min().clamp(max=Use.HUGE)), is_whole)
        self.min_val.fill_(-self._all[0].top)
        self.max_val.fill_(self._all[1].top)
        return x_orig

    @property
    def has_values(self) -> bool:
        """Whether any sample reached it."""
        return self._shape is not None

    @property
    def holds_fill(self) -> bool:
        """Whether it saw a mask's fill that all its readers absorb, so that the range may leave it out."""
        is_absorbed = self._fills <= self.use.sides and self._has_gap
        return bool(self._fills) and is_absorbed and all(observer.hands_it_on for observer in self.use.onward)

    @property
    def depth(self) -> float:
        """How far beyond the ordinary values a fill must lie."""
        return max((observer.depth for observer in self.use.onward), default=FADED)

    @property
    def ends(self) -> tuple[float, float]:
        """The least and the greatest value seen, without fills."""
        lows, highs = self._ordinary if self.holds_fill else self._all
        return min(-lows.top, 0), max(highs.top, 0)

    @property
    def may_clip(self) -> bool:
        """Whether its extremes may be clipped: not where they count, nor where a mask, a kernel or another method has a
        say.
        """
        use = self.use
        is_special = use.reaches_output or use.in_softmax or use.in_exp or use.is_from_softmax or use.least_spans[0]
        is_large = math.prod(self._shape or ()) > _FEW_VALUES
        return self._bits == 8 and is_large and not (is_special or self._fills or self.tied or self._pinned)

    def range(self, bits: int) -> tuple[float, float]:
        """Returns the range to encode at that bit width."""
        if self.clipped and bits == 8:
            return self.clipped
        deviations, use = _DEVIATIONS if bits > 8 else math.prod(self._shape or ()) <= _FEW_VALUES, self.use
        holds_fill, (low, high) = self.holds_fill, self.ends
        # An output is rounded once, so that room costs it next to nothing.
        least, most = (high - low) * (_OUTPUT_ROOM if use.is_output and bits > 8 else 0), (high - low) / 2
        lows, highs = self._ordinary if holds_fill else self._all
        # A plain mask goes deeper than the room of the sum after it, so that a row that it hides entirely is even.
        depth = self.depth * (2 if bits > 8 and use.onward and low == high else 1) if holds_fill else 0
        below, above = (depth if side in self._fills else 0 for side in (-1, 1))
        low = -(lows.beyond(deviations, least, most) if lows.top else 0) - below
        high = max(highs.beyond(deviations, least, most) + above, low + self._least_span(bits))
        if use.in_softmax and (holds_fill or not self._fills):
            low = max(low, -self._least_top.beyond(deviations) - FADED)
        if use.in_exp:  # what lies further down is less than a step of the result
            low = max(low, self._all[1].top - FADED)
        return min(max(low, use.low), use.high, 0), max(min(high, use.high), use.low, 0)

    def _least_span(self, bits: int) -> float:
        if bits <= 8:
            return self.use.least_spans[0]
        ends = [observer.range(bits) for observer in self.use.unclamped if observer.has_values]
        terms = [term.ends for term in self.use.terms if term.has_values]
        of_sums = [min((high - low) / _MOST_REFINED_SUM, _WIDEST_FLOOR) for low, high in terms]
        return max([self.use.least_spans[1], *of_sums, *((high - low) / _MOST_REFINED for low, high in ends)])

    @property
    def _bits(self) -> int:
        return (self.quant_max - self.quant_min).bit_length()

    @property
    def _is_coarse_softmax(self) -> bool:
        return self._bits == 8 and any(observer.use.is_from_softmax for observer in self.tied or [self])

    def pin(self, scale: float, zero_point: int) -> None:
        """Fixes the encoding, unless that would clip a value that was seen, or a kernel would misread it."""
        if self._is_misread_factor(zero_point) or (self._is_coarse_softmax and scale % _SOFTMAX_UNIT > scale / 512):
            return
        group, reach = self.tied or [self], (-zero_point - 0.5, self.quant_max - zero_point + 0.5)
        if all(reach[0] * scale <= observer.ends[0] and observer.ends[1] <= reach[1] * scale for observer in group):
            for observer in group:
                observer._pinned = torch.tensor([scale]), torch.tensor([zero_point])

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """Returns the scale and the zero point, moved off the values that the HTP's kernels get wrong."""
        if self._pinned:
            return self._pinned
        if not self.has_values:
            return super().calculate_qparams()
        ends = torch.tensor([observer.range(self._bits) for observer in self.tied or [self] if observer.has_values])
        low, high = ends[:, 0].min(), ends[:, 1].max()
        step, zero = self._calculate_qparams(low, high.clamp(min=self._least_top_converted(float(high - low))))
        if self._is_misread_factor(int(zero)):
            step, zero = (ends.abs().max() / 127).maximum(step), torch.full_like(zero, 128)
        if self._is_coarse_softmax:
            step = (step / _SOFTMAX_UNIT).ceil() * _SOFTMAX_UNIT
        if self.dtype == torch.int16:
            step = step.maximum(ends.max() / GREATEST_FACTOR)
        return step, zero

    def _least_top_converted(self, span: float) -> float:
        """A conversion to a wider range in 8 bits shifts all values if that ends under the middle of its input's."""
        tops, sources = [0.0], (source for observer in self.tied or [self] for source in observer.use.converted)
        for source in (source for source in sources if self._bits == 8 and source.quant_max > 255):
            step, zero = map(float, source.calculate_qparams())
            if span > _NEARLY_AS_WIDE * step * 2**16:
                tops.append((source.quant_min + 2**15 - zero) * step + span / 128)
        return max(tops)

    def _is_misread_factor(self, zero_point: int) -> bool:
        is_factor = any(observer.use.is_second_factor for observer in self.tied or [self])
        return self._bits == 8 and is_factor and 0 < abs(zero_point - 128) <= _NEARLY_CENTRED


class BiasRange(MinMaxObserver):
    """Leaves one bit of 32 unused. As a float the greatest int32 rounds up, and the largest bias would change sign."""

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """Returns twice the usual scale, and the zero point."""
        step, zero = super().calculate_qparams()
        return step * 2, zero


class LayerWeights:
    """The scales of a layer's weights, never so fine that a bias overflows: its step is theirs times the input's.

    `readers` has the observer of each layer's input, with its bias. `sizes` are the magnitudes to which the greatest
    integer is set, a row for each channel and a column for each block.
    """

    quant_max: int
    readers: list[tuple[Any, Callable[[], Tensor]]]
    ends: tuple[tuple[Any, Any, float], ...] = ()  # the observers around each layer, and its least factor between them
    rescaled: tuple[Any, Any] | None = None  # those around a layer whose factor from sum to result has 11 bits
    sizes: Tensor | None = None
    block: int | None = None

    def sizes_of(self, rows: Tensor) -> Tensor:
        """Returns the greatest absolute weight of each block of each channel."""
        blocks = rows.detach().reshape(len(rows), -1, self.block or rows[0].numel())
        return blocks.amax(2).maximum(-blocks.amin(2))

    def steps(self, sizes: Tensor) -> Tensor:
        """Returns the scales for those sizes, within the limits of the HTP's kernels."""
        finest = torch.full([len(sizes), 1], 1e-12)
        for source, bias in self.readers:
            largest = bias().detach().abs().reshape(-1, len(sizes)).amax(0)[:, None]
            finest = finest.maximum(largest / (source.calculate_qparams()[0] * _BIAS_LIMIT))
        for source, result, factor in self.ends:
            finest = finest.maximum(factor * result.calculate_qparams()[0] / source.calculate_qparams()[0])
        steps = sizes / min(self.quant_max, GREATEST_FACTOR)
        if steps.shape[1] == 1:
            return self._with_short_factor(steps.maximum(finest))
        unit = (steps.amax(1, keepdim=True) / _BLOCK_STEPS).maximum(finest)
        multiples = (steps / unit - 1e-3).ceil().clamp(1, _BLOCK_STEPS)
        # The backend finds the unit again from the greatest block.
        return multiples.scatter(1, steps.argmax(1, keepdim=True), _BLOCK_STEPS) * unit

    def _with_short_factor(self, steps: Tensor) -> Tensor:
        """The next steps at which the HTP need not round that factor, which would shift a channel by up to 30 steps."""
        if self.rescaled is None:
            return steps
        source, result = (observer.calculate_qparams()[0].double() for observer in self.rescaled)
        fraction, exponent = torch.frexp(steps * source / result)
        return (torch.ldexp((fraction * _FACTOR_STEPS).ceil() / _FACTOR_STEPS, exponent) * result / source).float()


class ChannelWeights(LayerWeights, PerChannelMinMaxObserver):
    """Observes weights with a scale for each output channel."""

    def with_bits(self, bits: int) -> "ChannelWeights":
        """Returns a copy for another bit width."""
        other = copy.copy(self)
        other.quant_max = 2 ** (bits - 1) - 1
        return other

    def forward(self, x_orig: Tensor) -> Tensor:
        """Records the size of each channel once, and returns the weights."""
        if self.sizes is None:
            self.sizes = self.sizes_of(x_orig.movedim(self.ch_axis, 0))
        return x_orig

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """Returns a scale and a zero point of 0 for each channel."""
        if self.sizes is None:
            return super().calculate_qparams()
        return self.steps(self.sizes)[:, 0].float(), torch.zeros(len(self.sizes), dtype=torch.int64)


class BlockWeights(LayerWeights, PerBlockParamObserver):
    """Observes weights with a scale for each block. Stock would round a block's scale after it rounded the weights with
    it.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Records the size of each block once, and returns the weights."""
        if self.sizes is None:
            self.original_dtype, self.block = input.dtype, math.prod(self.block_size)
            self.sizes = self.sizes_of(input)
        return input

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """Returns a scale and a zero point of 0 for each block."""
        assert self.sizes is not None
        steps = self.steps(self.sizes).float()
        return steps, torch.zeros(steps.shape, dtype=torch.int32)
