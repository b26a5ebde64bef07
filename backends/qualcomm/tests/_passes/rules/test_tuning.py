"""The cheaper forms: the same numbers as PyTorch, eagerly and on the simulator, and fewer cycles."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, Together, assert_right_and_whole, compiled, export, fired, rewritten, rules_for
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from qnn_passes._passes.ops import RESHAPES
from qnn_passes._passes.rules.tuning.signal_rows import exact_rows


def assert_same(model, inputs, rule, precision="fp16"):
    return rule in rules_for(model, *inputs, precision=precision)


convolutions = st.tuples(
    st.integers(1, 7), st.integers(1, 3), st.integers(0, 5), st.integers(1, 3), st.sampled_from([1, 2, 4])
)
between = st.sampled_from(
    [nn.GELU, nn.PReLU, lambda: nn.GroupNorm(2, 4), lambda: nn.BatchNorm1d(4), lambda: nn.ConstantPad1d((3, 1), 0)]
)


@given(st.integers(1, 3), st.integers(900, 1300), convolutions, between, convolutions)
def test_signals_eagerly(batch, length, first, middle, second):
    model = nn.Sequential(nn.Conv1d(4, 4, *first), middle(), nn.Conv1d(4, 4, *second), nn.Tanh())
    assert assert_same(model, (torch.randn(batch, 4, length) + 1,), "conv1d_in_rows", "16a8w")


@given(st.sampled_from([(1000,), (12, 12), (8, 8, 8)]), st.tuples(*[st.integers(-2, 2)] * 2), convolutions)
@example((1000,), (-1, 2), (3, 2, 1, 1, 1))
@example((1000,), (2, -1), (3, 2, 2, 1, 1))
def test_padding_does_not_undo_a_crop(sizes, amounts, layer):
    kernel, stride, padding, _, groups = layer
    conv = getattr(nn, f"Conv{len(sizes)}d")(4, 4, min(kernel, 4), stride, padding, 1, groups)
    model, x = nn.Sequential(Fn(lambda x: F.pad(x, amounts)), conv).eval(), torch.randn(1, 4, *sizes) + 1
    torch.testing.assert_close(rewritten(export(model, x)).program.module()(x), model(x), atol=1e-4, rtol=1e-4)


@given(
    st.integers(1, 2),
    st.integers(96, 200),
    st.tuples(st.integers(1, 17), st.integers(2, 8), st.integers(0, 9), st.integers(0, 1)),
    st.sampled_from([nn.Identity, lambda: nn.Conv1d(4, 4, 3)]),
    st.booleans(),
)
def test_transposed_in_rows_eagerly(batch, length, layer, before, bias):
    model = nn.Sequential(before(), nn.GELU(), nn.ConvTranspose1d(4, 3, *layer, bias=bias), nn.GELU())
    assert assert_same(model, (torch.randn(batch, 4, length) + 1,), "transposed_in_rows")


@given(st.integers(100, 130), st.integers(1, 10), st.integers(0, 30))
def test_a_dilated_layer_reaches_past_the_next_row(length, dilation, padding):
    layers = nn.Conv1d(4, 4, 1), nn.GELU(), nn.Conv1d(4, 4, 7, 1, padding, dilation), Fn(torch.sin)
    assert assert_same(nn.Sequential(*layers), (torch.randn(2, 4, length) + 1,), "conv1d_in_rows")


def decoder(x, gain, up, *units):
    def snake(x):
        return (x + (x * gain).sin() ** 2 / gain).reshape(x.shape)

    x = up(x)
    for unit in units:
        x = x + unit(snake(x))
    return snake(x)


@pytest.mark.rule_off
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.003), ("16a8w", 0.02)])
def test_a_codec_stays_in_rows(precision, tolerance):
    units = [nn.Conv1d(16, 16, 7, 1, 3 * dilation, dilation) for dilation in (1, 9)]
    model = Fn(decoder, torch.rand(16, 1) + 0.5, nn.ConvTranspose1d(32, 16, 8, 4, 2), *units)
    x = torch.randn(1, 32, 31)
    folded, plain = (compiled(model, x, precision=precision, skip=skipped) for skipped in (None, "signals"))
    assert folded.verify(tolerance=tolerance, locate_fault=False).ok
    assert folded.estimate().transposes == 2 and folded.estimate().cycles < plain.estimate().cycles


def codec(channels, amounts, mode, *layer):
    first, second = nn.Conv1d(channels, channels, 3, padding=1), nn.Conv1d(channels, channels, *layer)
    return nn.Sequential(first, nn.GELU(), Fn(lambda x: F.pad(x, amounts, mode)), second)


@given(
    st.sampled_from([1001, 1024, 1152, 1160]),
    st.tuples(st.integers(0, 9), st.integers(0, 6)),
    st.sampled_from(["reflect", "replicate", "circular"]),
    st.tuples(st.integers(1, 7), st.integers(1, 3), st.just(0), st.integers(1, 3)),
)
def test_border_pads_in_rows_eagerly(length, amounts, mode, layer):
    folds = assert_same(codec(4, amounts, mode, *layer), (torch.randn(2, 4, length),), "conv1d_in_rows", "16a8w")
    assert folds or amounts[1] or mode == "circular"


@pytest.mark.parametrize(("amounts", "mode", "length"), [((1, 1), "reflect", 1024), ((2, 0), "replicate", 1000)])
@pytest.mark.rule_off
def test_border_pads_in_rows_are_right_and_cheaper(amounts, mode, length):
    model, x = nn.Sequential(*(codec(128, amounts, mode, 3) for _ in range(2))), torch.randn(1, 128, length)
    folded, plain = (compiled(model, x, precision="16a8w", skip=skipped) for skipped in (None, "signals"))
    assert folded.verify(tolerance=0.01, locate_fault=False).ok
    assert folded.estimate().cycles < 0.85 * plain.estimate().cycles


@pytest.mark.parametrize(("channels", "folds"), [(32, False), (256, True)])
def test_lone_quantized_convolution_folds_if_heavy(channels, folds):
    model = nn.Sequential(nn.Conv1d(channels, channels, 3, padding=1), nn.ReLU())
    assert assert_same(model, (torch.randn(1, channels, 600),), "conv1d_in_rows", "16a8w") == folds


@given(st.integers(1, 4), st.integers(16, 21), st.sampled_from([3, 16, 19]), st.sampled_from([2, 17]))
def test_volume_at_border_eagerly(depth, width, before, after):
    model, x = nn.Conv3d(before, after, 3, padding=1), torch.randn(1, before, depth, 17, width)
    assert assert_same(model, (x,), "volume_at_border", "8a8w") == (max(before, after) >= 16)


@pytest.mark.rule_off
def test_volume_at_border_is_right_and_cheaper():
    model = nn.Sequential(nn.Conv3d(24, 16, 3, padding=1), nn.ReLU(), nn.Conv3d(16, 40, 3, padding=1))
    x = torch.randn(1, 24, 3, 18, 29)
    folded, plain = (compiled(model, x, precision="8a8w", skip=skipped) for skipped in (None, "volume_at_border"))
    assert torch.equal(folded(x), plain(x))
    assert folded.estimate().cycles < plain.estimate().cycles


def speech(x, first, norm, second, third, gain):
    x = F.gelu(second(F.gelu(norm(first(x)))))
    return (x + third(x + (x * gain).sin() ** 2)).transpose(1, 2)


def mix(x, embed, norm, q, kv, up, spread, down):
    x = embed(x).flatten(2).transpose(1, 2)
    y, batch = norm(x), len(x)
    keys = kv(y[:, :16]).view(batch, -1, 1, 32).transpose(1, 2)
    x = x + F.scaled_dot_product_attention(q(y).view(batch, -1, 1, 32).transpose(1, 2), keys, keys).transpose(
        1, 2
    ).flatten(2)
    image = spread(up(norm(x)).transpose(1, 2).reshape(batch, -1, 16, 20))
    return x + down(F.gelu(image.flatten(2).transpose(1, 2)))


def two_heads(x, embed, first, second, q, k, v):
    x = first(embed(x).flatten(2).mT)
    y, batch = second(x), len(x)
    heads = (tensor.view(batch, -1, 2, 32).transpose(1, 2) for tensor in (q(y), k(y[:, ::20]), v(y[:, ::20])))
    joined = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    return x + joined, torch.cat([x.softmax(2), y.tanh()], 2)


def decode(q, keys, values):
    keys, values = (tensor[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for tensor in (keys, values))
    return F.scaled_dot_product_attention(q, keys, values)


def forms(batch):
    signal = (
        nn.Conv1d(1, 32, 10, 5),
        nn.GroupNorm(32, 32),
        nn.Conv1d(32, 32, 3, 2),
        nn.Conv1d(32, 32, 5, 1, 4, 2),
        torch.rand(32, 1),
    )
    linears = [nn.Linear(*sizes) for sizes in ((32, 32), (32, 32), (32, 64), (64, 32))]
    mixer = nn.Conv2d(3, 32, 2, 2), nn.LayerNorm(32), *linears[:3], nn.Conv2d(64, 64, 3, 1, 1, groups=64), linears[3]
    attention = nn.Conv2d(3, 64, 2, 2), nn.LayerNorm(64), nn.LayerNorm(64), *(nn.Linear(64, 64) for _ in "qkv")
    scaled = Fn(
        lambda x, a, b, gain: (a(x).view(batch, 5, 2, 8).transpose(1, 2) / 3, gain * b(x)),
        nn.Linear(8, 16),
        nn.Linear(8, 16),
        torch.rand(16) + 0.5,
    )
    return {
        "conv1d_in_rows stepwise_in_rows group_norm_in_rows": (Fn(speech, *signal), (batch, 1, 2003)),
        "merge_moves tokens_in_image single_head": (Fn(mix, *mixer), (batch, 3, 32, 40)),
        "cat_in_image": (Fn(two_heads, *attention), (batch, 3, 32, 40)),
        "grouped_queries": (Fn(decode), (batch, 6, 2, 32), (batch, 2, 256, 32), (batch, 2, 256, 32)),
        "scale_into_linear": (scaled, (batch, 5, 8)),
    }


@pytest.mark.parametrize("rules", forms(1))
def test_eagerly(rules):
    model = Together([forms(2)[rules]])
    assert assert_same(model, model.inputs, rules.split()[0])
    assert set(rules.split()) <= set(fired(rewritten(export(model, *model.inputs))))


@pytest.mark.parametrize(("precision", "batch", "tolerance"), [("fp16", 2, 0.01), ("16a8w", 1, 0.02), ("8a8w", 2, 0.1)])
def test_on_the_simulator(precision, batch, tolerance):
    model = Together(list(forms(batch).values()))
    lowered = compiled(model, model.inputs, precision=precision)
    verdict = lowered.verify(tolerance=tolerance, locate_fault=False)
    assert lowered.report.fully_delegated and verdict.ok, str(verdict)


@pytest.mark.parametrize(("shape", "folds"), [((6, 1, 1), True), ((1, 6, 1, 1), True), ((6,), False), ((6, 1), False)])
def test_layer_scale_behind_a_permute(shape, folds):
    model = Fn(lambda x, layer, gain: layer(x).permute(0, 3, 1, 2) * gain, nn.Linear(4, 6), torch.rand(shape) + 0.5)
    assert assert_same(model, (torch.randn(1, 6, 6, 4),), "scale_into_linear") == folds


def short_batch(batch, tokens):
    layer = nn.TransformerEncoderLayer(64, 2, 128, activation="gelu", batch_first=True, norm_first=bool(batch % 2))
    return Fn(lambda x, layer, table: layer(x + table), layer.eval(), torch.randn(tokens, 64)), (batch, tokens, 64)


@given(st.integers(2, 7), st.integers(1, 20))
def test_short_batch_eagerly(batch, tokens):
    model = Together([short_batch(batch, tokens)])
    assert assert_same(model, model.inputs, "tokens_in_rows")


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_short_batch_on_the_simulator(precision):
    assert_right_and_whole([short_batch(*sizes) for sizes in ((2, 16), (3, 13), (4, 1), (4, 6))], precision)


@given(st.integers(32, 130))
@example(49)
@example(53)
def test_one_sequence_eagerly(tokens):
    model = Together([short_batch(1, tokens)])
    rules = rules_for(model, *model.inputs, precision="16a8w")
    assert "tokens_in_rows" in rules and ("pad_tokens" in rules) == (tokens % 8 != 0)
    unpadded = rewritten(export(model.eval(), *model.inputs), "16a8w", skip="pad_tokens")
    assert ("tokens_in_rows" in fired(unpadded)) == bool(exact_rows(tokens))
    assert not assert_same(model, model.inputs, "tokens_in_rows")


def rotary(x, layer, cos, sin):
    x = layer(x)
    return layer(x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin)[:, 1:]


def test_one_sequence_on_the_simulator():
    turned = Fn(rotary, nn.Linear(64, 64), *torch.rand(2, 45, 64)), (1, 45, 64)
    assert_right_and_whole([short_batch(1, 32), short_batch(1, 49), short_batch(1, 150), turned], "16a8w")


def whole_rows(rows, stride):
    layers = nn.Conv1d(4, 4, 3, 1, 1), nn.GELU(), nn.Conv1d(4, 4, 5, stride, 4, 2), nn.GELU()
    return nn.Sequential(*layers, nn.ConvTranspose1d(4, 2, 4, 2, 1)), (1, 4, rows * 8 * 37)


@given(st.integers(7, 32), st.integers(1, 3))
def test_rows_with_no_surplus_eagerly(rows, stride):
    model = Together([whole_rows(rows, stride)])
    assert assert_same(model, model.inputs, "conv1d_in_rows", "16a8w")


def test_rows_with_no_surplus_on_the_simulator():
    assert_right_and_whole([whole_rows(7, 1), whole_rows(15, 2)], "16a8w")


def strided(kernel, stride, padding, length=1003):
    layers = nn.Conv1d(3, 32, 3), nn.GELU(), nn.Conv1d(32, 32, kernel, stride, padding), nn.GELU(), nn.Conv1d(32, 2, 1)
    return nn.Sequential(*layers), (2, 3, length)


@given(st.integers(1, 12), st.integers(2, 5), st.integers(0, 7), st.integers(1000, 1100), st.booleans())
def test_a_stride_as_channels_eagerly(kernel, stride, padding, length, is_quantized):
    model = Together([strided(kernel, stride, padding, length)])
    assert assert_same(model, model.inputs, "conv1d_in_rows", "16a8w" if is_quantized else "fp16")


def long_kernel(taps, padding, groups, length, batch=1):
    layers = nn.Conv1d(3, 16 * groups, 1), nn.Conv1d(16 * groups, 6 * groups, taps, 1, padding, 1, groups), nn.GELU()
    return nn.Sequential(*layers), (batch, 3, length)


@given(st.integers(32, 70), st.integers(0, 45), st.integers(1, 3), st.integers(0, 20), st.integers(1, 2))
def test_a_long_kernel_in_rows_eagerly(taps, padding, groups, surplus, batch):
    model = Together([long_kernel(taps, padding, groups, max(taps + 15 - 2 * padding, 1) + surplus, batch)])
    assert assert_same(model, model.inputs, "kernel_in_rows")


def test_long_kernels_on_the_simulator():
    forms = [long_kernel(128, 64, 4, 49), long_kernel(33, "same", 1, 64, 2), long_kernel(65, 0, 2, 90)]
    assert assert_right_and_whole(forms).report.rewrites["kernel_in_rows"] == 3


@pytest.mark.parametrize(("kernel", "padding"), [(3, "same"), (4, "same"), (7, "valid")])
def test_a_named_padding_is_tuned_too(kernel, padding):
    model = nn.Sequential(nn.Conv1d(4, 4, kernel, 1, padding), nn.GELU())
    assert assert_same(model, (torch.randn(1, 4, 1000),), "conv1d_in_rows")


def tables(size):
    return Fn(lambda x, first, second: x + first + second, *torch.randn(2, 9, 16) * size), (2, 9, 16)


def test_tables_are_merged_unless_they_are_large():
    small, large = (Together([tables(size)]) for size in (1, 1000))
    assert assert_same(small, small.inputs, "merge_tables")
    assert not assert_same(large, large.inputs, "merge_tables")


@given(
    st.sampled_from([(3, 5, 4), (1, 1, 5, 4), (6, 1, 1, 4), (4,)]),
    st.sampled_from([(6, 3, 5, 4), (2, 3, 3, 5, 4), (18, 5, 4), (6, 5, 3, 4), (6, 3, 4, 5)]),
    st.integers(1, 4),
)
def test_tables_of_scores_are_merged_through_a_reshape(first, view, axes):
    tables = map(torch.randn, (first, view[-axes:]))
    model = Fn(lambda x, first, second: ((x + first).reshape(view) + second).softmax(-1), *tables)
    assert assert_same(model, (torch.randn(6, 3, 5, 4),), "merge_tables", "16a8w")


def feature_map(height, width, is_permuted=False):
    def call(x, conv, norm):
        y = conv(x).relu()
        return norm(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) if is_permuted else y

    return Fn(call, nn.Conv2d(8, 256, 1), nn.LayerNorm(256)), (1, 8, height, width)


@given(st.integers(2, 9), st.integers(2, 20), st.booleans())
def test_a_narrow_output_eagerly(height, width, is_permuted):
    model = Together([feature_map(height, width, is_permuted)])
    assert assert_same(model, model.inputs, "narrow_output") == (width <= 16)


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_strides_tables_and_narrow_outputs_on_the_simulator(precision):
    forms = [strided(3, 2, 1), strided(8, 4, 2), tables(1), feature_map(7, 7), feature_map(5, 14, True)]
    assert_right_and_whole(forms, precision)


def test_no_operator_is_left_on_a_batch_of_rank_5():
    def moves(x):
        pairs = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        x = pairs[:, :, None].expand(-1, -1, 3, -1, -1)
        return x.flatten(1, 2), (x[:, 1:] * x[:, :1].flip(3)).sum(2)

    x = torch.randn(2, 3, 8, 32)
    graph = rewritten(export(moves, x)).program.graph
    high = {node.target for node in graph.nodes if node.op == "call_function" and node.meta["val"].dim() > 4}
    assert high <= RESHAPES
    assert_right_and_whole([(moves, x)])


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -2])
def test_softmax_of_tokens_from_an_image_keeps_its_axis(dim):
    model = Fn(lambda x, layer: layer(x).flatten(2).mT.softmax(dim), nn.Conv2d(3, 8, 1))
    assert assert_same(model, (torch.randn(2, 3, 16, 20),), "tokens_in_image") == (dim in (2, -1))


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_norm_of_an_image_before_operators_that_reach_a_convolution(precision):
    ends = [
        lambda y, conv: conv(y),
        lambda y, conv: conv(y.relu() + 1),
        lambda y, conv: y.abs() + conv(torch.ones_like(y).cumsum(1) * y.amax()),
        lambda y, conv: (y * 2).softmax(1),
        lambda y, conv: F.layer_norm(y, [16]) + y,
    ]
    blocks = [Fn(lambda x, conv, end=end: end(F.layer_norm(x, [16]), conv), nn.Conv2d(8, 8, 1)) for end in ends]
    assert_right_and_whole([(model, (1, 8, 8, 16)) for model in blocks], precision)


@pytest.mark.rule_off
def test_profile_finds_the_dear_module_and_tuning_makes_it_cheap(tmp_path):
    model = nn.Sequential(nn.Conv1d(64, 64, 1), nn.Conv1d(64, 256, 7, 2), nn.GELU(), nn.Conv1d(256, 8, 1))
    x = torch.randn(1, 64, 1024)
    plain = compiled(model, x, skip="signals")
    profile = plain.estimate(profile=True)
    assert max(profile.parts, key=lambda part: part.floor_cycles).module == "1"
    assert sum(part.cycles for part in profile.parts) == pytest.approx(profile.cycles, abs=10)
    assert profile.floor_cycles < compiled(model, x).estimate().cycles < 0.7 * profile.cycles
    plain.save_html(tmp_path / "page.html", estimate=profile)
    assert (tmp_path / "page.html").read_text().count('<i class="rewritten" style="width') == len(profile.parts)


def test_tune_overrules_a_default_and_the_plan_replays_it():
    """A wide convolution with a stride is cheaper in rows also where it is too short for the default."""
    model, x = nn.Sequential(nn.Conv1d(512, 512, 3, 2), nn.GELU()), torch.randn(1, 512, 129)
    plain, tuned = (compiled(model, x, tune=tune) for tune in (False, True))
    assert tuned.plan.tuned == {"conv1d": {"conv1d_in_rows": True}}
    again = compiled(model, x, plan=tuned.plan.to_json())
    assert again.estimate().cycles < plain.estimate().cycles
    assert again.verify().ok


def test_the_gate_of_an_image_comes_second():
    model, x = Fn(lambda x: x.mean((2, 3), True).sigmoid() * x), torch.randn(2, 8, 5, 6)
    assert "image_before_gate" in rules_for(model, x)
    assert "image_before_gate" not in rules_for(Fn(lambda x: x * x.mean((2, 3), True).sigmoid()), x)
