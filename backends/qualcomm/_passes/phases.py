"""The order of the rules. For each operator the first rule that applies wins, and its output starts at the top.

A module stands for its rules in the order in which they are written, except those that have a place of their own here.
"""

from collections.abc import Iterable
from types import ModuleType

from ..errors import QnnPassesError, unknown_name
from .engine.driver import Phase, Schedule
from .engine.rule import Kind, Rule
from .rules import canonical, decompose, legalize, tuning, workarounds

# fmt: off
_ORDER: dict[str, list[Rule | ModuleType]] = {
    "constants": [
        legalize.control_flow, legalize.routing, legalize.counted_groups, legalize.expert_choice.every_group,
        legalize.constants.fold_constants, legalize.expert_choice, legalize.float_islands.input_test_in_fp16,
        decompose.detection.boxes_in_fp16,
    ],
    # These see the graph as it was written. The user's rules go before them.
    "as written": [
        legalize.constants.empty_result, canonical.canonical.identity, decompose.conv.named_padding,
        legalize.complex.complex_linear, legalize.complex.complex_product,
        legalize.complex.complex_function, legalize.complex.cast_to_complex,
    ],
    # These two keep their rules to themselves. The second goes from the outputs up, to meet whole patterns.
    "types": [legalize.storage_types],
    "written out": [
        canonical.written_out, canonical.activation, tuning.substitution, legalize.segment_sums, legalize.running_phase,
    ],
    # Batch norms and 1 x 1 depthwise layers are still whole here.
    "branches": [tuning.branches],
    "volumes": [tuning.volumes],
    # This one keeps its rules too, so that a signal stays folded until the next phase.
    "signals": [tuning.signals, tuning.long_kernels, tuning.conv_padding.border_pad_into_conv1d],
    # One operator at a time. Tuning precedes the general rule that it beats, and work-arounds see canonical forms.
    "operators": [
        legalize.wide_integers, legalize.dtypes.memory_format, legalize.axes.conv_in_full, tuning.rotary,
        canonical.cleanup.merge_pads, decompose.pad,
        canonical.canonical, canonical.conv, canonical.arithmetic, canonical.logic, legalize.ranking,
        tuning.arithmetic, tuning.conv.batch_norm_into_conv, tuning.stem,
        tuning.rank.repeat_pixels, tuning.rank.silu_after_group_norm,
        canonical.layers.product_with_weights,
        legalize.constants, legalize.complex, legalize.whole_numbers, legalize.dtypes, legalize.logic,
        decompose.movement, decompose.indexing, decompose.scatter,
        decompose.conv, legalize.fast_memory, workarounds.conv_padding, tuning.conv_padding,
        decompose.depthwise, workarounds.depthwise,
        decompose.transposed, workarounds.transposed, canonical.conv.dilated_transposed, workarounds.large_kernels,
        decompose.pooling, decompose.resize, decompose.sampling, decompose.detection,
        decompose.norm, workarounds.norm.blank_row,
        decompose.linear, decompose.attention, decompose.experts, decompose.bags, decompose.non_finite,
        decompose.reduction, decompose.scan, decompose.ordering, decompose.arithmetic,
        canonical.arithmetic.power_of_constant, decompose.logic, decompose.bits, decompose.activation,
        decompose.transcendental, decompose.spectral, canonical.layers, workarounds.linear, legalize.axes,
        workarounds.dtypes, workarounds.pad, workarounds.movement, workarounds.norm, workarounds.group_norm,
        workarounds.arithmetic, workarounds.activation, workarounds.sums,
        legalize.routers, legalize.finer_routing,
        canonical.cleanup, tuning.signals.signal_in_image, decompose.decompose,
        legalize.constants.fold_constants, tuning.fused_layers, tuning.axis_order, tuning.tokens,
    ],
    # These see chains of reshapes and permutes merged, and longer patterns taken. It repeats until nothing changes.
    "chains": [
        legalize.wide_integers.integer_past_int32, canonical.canonical.constant_pad_nd,
        legalize.dtypes.move_bools_as_integers, legalize.mask_pairs, legalize.attention, legalize.periodic,
        legalize.finer_routing.activation_before_router,
        legalize.whole_numbers.count_past_fp16, decompose.reduction.vector_norm, decompose.arithmetic.hypot,
        legalize.axes.broadcast_ranks, workarounds.conv_padding.flat_kernel_after_cat, workarounds.windows,
        workarounds.views, workarounds.transposed.transposed_after_pad, workarounds.linear.linear_of_joined_rows,
        workarounds.linear.product_between_reshapes, workarounds.linear.product_before_rank_5,
        workarounds.linear.linear_before_rank_5, workarounds.linear.linear_of_square_batch,
        workarounds.linear.product_of_square_batch, workarounds.linear.linear_before_one_head,
        workarounds.conv_padding.signal_before_chunks, workarounds.linear.linear_after_crop,
        workarounds.activation.negative_hardswish, workarounds.activation.sigmoid_after_broadcast,
        workarounds.activation.sigmoid_after_volume, workarounds.broadcast.batch_of_planes,
        workarounds.group_norm.group_norm_of_padded_batch, workarounds.group_norm.group_norm_of_partial_tiles,
        workarounds.transposed.bias_after_transposed,
        workarounds.operand_order, workarounds.arithmetic.term_before_factor,
        workarounds.broadcast.column_before_row, workarounds.broadcast.outer_product,
        workarounds.arithmetic.product_of_halves, workarounds.arithmetic.factor_before_rank_5,
        tuning.masks, tuning.products, tuning.moves, tuning.layout, tuning.conv, tuning.rank, legalize.rank,
        workarounds.movement.column_of_plane, workarounds.movement.plane_of_two_rows,
        workarounds.movement.cat_of_moved_slices,
        workarounds.movement.reshape_of_square_signal, workarounds.arithmetic.select_after_sum,
        workarounds.norm.broadcast_before_norm, workarounds.activation.activation_between_reshapes,
        workarounds.broadcast.outer_square, workarounds.broadcast.outer_sum,
        workarounds.activation.activation_after_layer,
        workarounds.arithmetic.long_cumulative_sum, workarounds.arithmetic.affine_after_reshape,
        workarounds.arithmetic.shift_before_product, workarounds.arithmetic.batch_of_long_signals,
        workarounds.linear.shifted_product_before_cat, workarounds.broadcast.comparison_of_extreme,
        workarounds.arithmetic.constant_before_cat, workarounds.pad.reshape_after_pad,
        workarounds.pad.pad_around_transpose, workarounds.pad.least_after_pad, workarounds.pad.arithmetic_after_shift,
        workarounds.activation.tanh_of_16_rows, workarounds.activation.tanh_after_linear,
        workarounds.activation.relu_after_4_bits, workarounds.activation.clamp_without_zero,
        workarounds.activation.exact_relu6,
        workarounds.activation.softmax_after_factor, workarounds.depthwise.factor_after_long_depthwise,
        workarounds.movement.gather_from_odd_rows, workarounds.movement.cat_of_stored_volume,
        workarounds.sums.sum_of_transposed,
        workarounds.movement.topk_of_whole_vectors,
        workarounds.movement.gather_short_rows, legalize.narrow_products, workarounds.linear.product_of_few_rows,
        legalize.blocks, tuning.heads, tuning.outputs,
    ],
    # These need the values of the final operators. What they add is swept by all the rules above.
    "ranges": [
        legalize.fills.finite_fills, legalize.scaling, legalize.large_scores, workarounds.norm.narrow_rms_norm,
        tuning.slow_kernels,
    ],
    "ends of the range": [
        legalize.fills, legalize.dtypes.factor_outside_fp16, legalize.attention.order_sentinels, workarounds.infinity,
        workarounds.activation.small_power, legalize.finer_routing.attention_before_router,
        legalize.finer_routing.weights_of_experts, legalize.finer_routing.weights_before_router,
    ],
    "whole graph": [
        legalize.constants.fold_constants, legalize.state, legalize.integers, canonical.cleanup.share_repeats,
        workarounds.cleanup, workarounds.dtypes.returned_input, workarounds.dtypes.shared_index,
        legalize.float_islands, tuning.fused_silu, legalize.drift, workarounds.norm.round_rms_norm,
        tuning.slow_kernels.extremum_in_rows,
    ],
}
# fmt: on
RuleNames = str | Iterable[str] | None


def _rules_of(entry: Rule | ModuleType) -> list[Rule]:
    if isinstance(entry, Rule):
        return [entry]
    placed = [entry for entries in _ORDER.values() for entry in entries]
    return [rule for rule in vars(entry).values() if isinstance(rule, Rule) and rule not in placed]


_PHASES = {name: [rule for entry in entries for rule in _rules_of(entry)] for name, entries in _ORDER.items()}
REGISTRY = {rule.name: rule for rules in _PHASES.values() for rule in rules}


def select(
    rules: RuleNames = None, skip: RuleNames = None, strategy: str = "auto", extra: Iterable[Rule] = ()
) -> Schedule:
    """Returns the schedule of the rules that `rules` and `skip` choose by name, family or kind. `extra` rules
    go first.
    """
    extra = list(extra)
    if wrong := [rule for rule in extra if not isinstance(rule, Rule)]:
        raise QnnPassesError(f"{wrong[0]!r} in extra_rules is not a rule. Decorate it with @qnn_passes.rule(...).")
    chosen = (set(REGISTRY) if rules is None else _expand(rules)) - _expand(skip or ())
    phases = []
    for name, listed in _PHASES.items():
        built_in = decompose.pad.with_strategy([rule for rule in listed if rule.name in chosen], strategy)
        order = {"repeats": name in ("chains", "ranges", "ends of the range"), "backward": name == "written out"}
        is_alone = name in ("types", "written out", "signals")
        phases.append(Phase(name, extra * (name == "as written") + built_in, alone=is_alone, **order))
    switched_off = [rule for rule in REGISTRY.values() if rule.name not in chosen and not rule.kind.is_optional]
    return Schedule(phases, {op for rule in switched_off for op in rule.ops})


def _expand(names: str | Iterable[str]) -> set[str]:
    found: set[str] = set()
    for typed in names.split(",") if isinstance(names, str) else names:
        if name := str(typed).strip().lower().replace("-", "_"):
            matches = {rule.name for rule in REGISTRY.values() if name in (rule.name, rule.family)}
            matches = matches or {rule.name for rule in REGISTRY.values() if name == rule.kind}
            if not matches:
                known = [*REGISTRY, *(rule.family for rule in REGISTRY.values()), Kind.WORKAROUND, Kind.TUNING]
                raise unknown_name("rule", typed, known, "`qnn-passes rules` lists the rules and their families.")
            found |= matches
    return found
