"""Rules against eager PyTorch, with no compiler: the rewritten graph computes the same, from operators that the HTP
has.
"""

import functools
import operator

import helpers
import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, assert_same, export, fired, ops
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves

from benchmarks import fuzz, opinfo_cases
from benchmarks.outcome import instantiate
from qnn_passes._passes.ops import NATIVE, RESHAPES, rank_limit
from qnn_passes._passes.rules.decompose.ordering import binary_search
from qnn_passes.verification.snippets import Reproducer


def check(program, quantized=False, **tolerance):
    precision = "quantized" if quantized else "fp16"
    rewritten = helpers.rewritten(program, precision).program
    for node in rewritten.graph.nodes:
        if node.op == "call_function" and node.target is not operator.getitem:
            assert node.target in NATIVE
            assert node.target in RESHAPES or getattr(node.meta["val"], "ndim", 0) <= rank_limit(node.target), (
                node.target
            )
    assert_same(program, rewritten, **tolerance)
    assert ops(helpers.rewritten(rewritten, precision).program) == ops(rewritten)
    return rewritten


def check_if_valid(function, *inputs, quantized=False):
    try:
        values = [torch.randn(value) for value in inputs]
        function(*values)
    except (RuntimeError, ValueError):
        assume(False)
    check(export(function, *values), quantized)


@st.composite
def spatial(draw, *ranges):
    """The number of axes, a shape, and one tuple for each range."""
    count = draw(st.integers(1, 3))
    tuples = [tuple(draw(st.integers(*limits)) for _ in range(count)) for limits in ((4, 9), *ranges)]
    return count, (draw(st.integers(1, 2)), 4, *tuples[0]), *tuples[1:]


@given(spatial((1, 3), (1, 3), (0, 3), (1, 2)), st.sampled_from([1, 2, 4]), st.booleans())
def test_convolution(drawn, groups, quantized):
    n, shape, kernel, stride, padding, dilation = drawn
    check_if_valid(
        getattr(nn, f"Conv{n}d")(4, 8, kernel, stride, padding, dilation, groups), shape, quantized=quantized
    )


@given(
    st.lists(st.integers(0, 3), min_size=6, max_size=6), st.tuples(*[st.integers(1, 3)] * 3), st.sampled_from([1, 4])
)
def test_uneven_zero_pad_before_conv3d(amounts, stride, groups):
    layers = nn.Conv3d(4, 4, 1), nn.ZeroPad3d(amounts), nn.Conv3d(4, 4, 3, stride, groups=groups)
    check_if_valid(nn.Sequential(*layers), (2, 4, 3, 5, 6))


@given(st.integers(2, 5), st.integers(1, 3), st.integers(0, 2), st.integers(5, 8))
def test_wide_stem(taps, step, padding, depth):
    check_if_valid(nn.Conv3d(3, 4, (taps, 7, 7), (step, 2, 2), (padding, 3, 3)), (2, 3, depth, 8, 9))


@given(st.lists(st.integers(0, 2), min_size=10, max_size=10), st.booleans())
def test_constant_pad_of_a_volume(amounts, after_conv):
    pad = Fn(lambda x: F.pad(x, amounts, value=1.5))
    check_if_valid(nn.Sequential(*[nn.Conv3d(4, 4, 1)] * after_conv, pad), (2, 4, 3, 5, 6))


@given(st.permutations(range(1, 8)), st.sampled_from([2, 4, 8]))
def test_shuffle_between_convolutions(order, channels):
    shuffle = Fn(lambda x: x.reshape(2, 2, 4, 2, 2, 3, 2, 2).permute(0, *order).reshape(2, channels, -1, 2, 6))
    check_if_valid(nn.Sequential(nn.Conv3d(4, 8, 1), shuffle, nn.Conv3d(channels, 2, 1)), (2, 4, 4, 3, 4))


@given(st.lists(st.booleans(), min_size=6, max_size=6), st.booleans(), st.booleans())
def test_assignment_by_mask(flags, one_for_each, accumulate):
    mask = torch.tensor(flags).view(2, 3)
    values = (int(mask.sum()), 4) if one_for_each else (4,)
    check(export(lambda x, mask, new: x.index_put((mask,), new, accumulate), (2, 3, 4), mask, values))


@given(spatial((1, 3), (1, 3), (0, 2), (0, 1), (1, 2)), st.sampled_from([1, 2, 4]))
def test_transposed_convolution_with_batch_norm(drawn, groups):
    n, shape, kernel, stride, padding, extra, dilation = drawn
    norm = getattr(nn, f"BatchNorm{n}d")(8).eval()
    norm.running_var.uniform_(0.5, 2), norm.running_mean.normal_()
    check_if_valid(
        nn.Sequential(
            getattr(nn, f"ConvTranspose{n}d")(4, 8, kernel, stride, padding, extra, groups, True, dilation), norm
        ),
        shape,
    )


@given(spatial((1, 3), (1, 2), (0, 2)))
def test_kernel_that_is_an_input(drawn):
    n, shape, kernel, stride, padding = drawn
    check_if_valid(
        lambda x, w, b: getattr(F, f"conv{n}d")(x, w, b, stride, padding, 1, 2), shape, (6, 2, *kernel), (6,)
    )


@given(spatial((2, 3), (1, 3), (0, 1), (1, 2)), st.booleans(), st.booleans())
def test_max_pool(drawn, with_indices, ceil):
    n, shape, *window = drawn
    check_if_valid(getattr(nn, f"MaxPool{n}d")(*window, with_indices, ceil), shape)


@given(spatial((2, 4), (1, 3), (0, 1)), st.booleans(), st.booleans())
def test_average_pool(drawn, ceil, counts_pad):
    n, shape, *window = drawn
    check_if_valid(getattr(nn, f"AvgPool{n}d")(*window, ceil, counts_pad), shape)


@settings(max_examples=40)
@given(
    spatial((1, 14)),
    st.sampled_from(["nearest", "nearest-exact", "linear", "area"]),
    st.sampled_from([None, 0.6, 1.7, 2.0]),
)
def test_resize(drawn, mode, scale):
    n, shape, size = drawn
    mode = ("linear", "bilinear", "trilinear")[n - 1] if mode == "linear" else mode
    check_if_valid(lambda x: F.interpolate(x, None if scale else size, scale, mode), shape)


high_shapes = st.lists(st.integers(1, 3), min_size=6, max_size=8).map(tuple)


@given(high_shapes, st.randoms(use_true_random=False))
def test_high_rank(shape, rng):
    axes = range(len(shape))
    order, some = rng.sample(axes, len(shape)), rng.sample(axes, 3)
    other = tuple(rng.choice((1, size)) for size in shape)

    def mixed(x, y):
        x = torch.maximum(x * y, y).softmax(some[0]).flip(some)
        return torch.cat([x, y.expand(shape)], some[1]).permute(order).amax(some), x.sum(some[:2])

    check(export(mixed, shape, other))


@settings(max_examples=6)
@given(st.integers(1, 6), st.integers(1, 6), st.booleans(), st.sampled_from([0, 1]))
def test_topk_of_many_short_rows(size, k, largest, axis):
    x = torch.randn(2100, size).argsort(1).float().movedim(1, axis).contiguous()
    assert "topk.default" not in ops(check(export(lambda x: tuple(x.topk(min(k, size), axis, largest)), x)))


def check_rule(name, precision, function, *shapes):
    program = export(function, *shapes)
    result = helpers.rewritten(program, precision)
    assert name in helpers.fired(result)
    assert_same(program, result.program)


FEW, SIZES = settings(max_examples=4), st.integers(2, 5)


@FEW
@given(SIZES, st.integers(1, 3))
def test_log_softmax_past_a_vector(rows, vectors):
    check_rule("log_softmax_past_a_vector", "8a8w", lambda x: x.log_softmax(-1), (rows, 64 * vectors + 1))


@FEW
@given(SIZES, SIZES, SIZES)
def test_product_of_planes(batch, rows, width):
    check_rule("product_of_planes", "8a8w", torch.matmul, (batch, 1, rows, width), (width, 3))


@FEW
@given(st.integers(1, 9), st.integers(1, 30), st.sampled_from([2, 4, 6]))
def test_eightfold_resize(height, new_height, width):
    resize = nn.Upsample((new_height, 8 * width - 7), mode="bilinear", align_corners=True)
    check_rule("eightfold_resize", "16a8w", resize, (1, 2, height, width))


@FEW
@given(st.integers(3, 5), st.integers(3, 5), st.sampled_from([(1, 0), (0, 1), (1, 1)]))
def test_one_padded_window(height, width, padding):
    check_rule("one_padded_window", "fp16", nn.Conv2d(2, 3, (height, width), 3, padding), (1, 2, height, width))


@FEW
@given(SIZES, st.floats(-4, 4).filter(lambda factor: abs(factor) > 1.1), st.booleans())
def test_term_before_factor(width, factor, is_moved):
    model = Fn(lambda x, term: ((x + term).T if is_moved else x + term) * factor, torch.randn(width))
    check_rule("term_before_factor", "fp16", model, (3, width))


def test_a_pad_that_names_more_axes_gives_the_same_graph():
    def graph(amounts):
        model = nn.Sequential(Fn(lambda x: F.pad(x, amounts)), nn.Conv2d(8, 8, 3))
        return ops(check(torch.export.export(model, (torch.randn(2, 8, 1, 16),))))

    assert graph([0, 0, 3, 3, 0, 0, 0, 0]) == graph([0, 0, 3, 3])


def test_axes_that_move_together_take_one_transpose():
    windows = export(lambda x: x.view(2, 2, 4, 2, 4, 8).transpose(2, 3).reshape(-1, 16, 8), (2, 8, 8, 8))
    assert ops(check(windows)) == ["reshape.default", "permute.default", "reshape.default"]


@given(
    st.lists(st.sampled_from([None, (2,), (3, 1), (1,)]), min_size=1, max_size=4).filter(
        lambda values: set(values) != {None}
    )
)
def test_indexing(shapes):
    given_at = [axis for axis, shape in enumerate(shapes) if shape is not None]

    def read_and_add(x, *tensors):
        index = [tensors[given_at.index(axis)] if axis in given_at else None for axis in range(len(shapes))]
        picked = torch.ops.aten.index(x, index)
        return (
            picked,
            torch.ops.aten.index_put(x, index, picked * 2, True),
            torch.ops.aten.index_put(x, index, picked * 2),
        )

    check(export(read_and_add, (4, 5, 4, 6), *(torch.randint(-4, 4, shapes[axis]) for axis in given_at)))


@settings(max_examples=5)
@given(st.integers(-(2**31) + 1, 2**31 - 2), st.integers(-(2**20), 2**20).filter(bool))
def test_integer_division_is_exact(x, y):
    check(export(lambda x, y: (x // y, torch.fmod(x, y)), torch.tensor([x, 7, -7]), torch.tensor([y, -2, 2])))


@settings(max_examples=10)
@given(st.sampled_from([16, 20]), st.integers(2, 8), st.booleans(), st.booleans())
def test_stft_and_back(size, hop, center, normalized):
    options = {"window": torch.hann_window(size - 4) + 0.1, "win_length": size - 4, "normalized": normalized}

    def there_and_back(x):
        spectrum = torch.stft(x, size, hop, return_complex=True, center=center, **options)
        return spectrum.abs(), torch.istft(spectrum * (1 + 2j), size, hop, **options)

    check(export(there_and_back, (2, 70)))


@settings(max_examples=40)
@given(st.randoms(use_true_random=True), st.booleans())
@pytest.mark.sweep
def test_random_graphs(rng, quantized):
    model = Reproducer(fuzz.random_graph(rng))
    check(export(model, *model.inputs), quantized, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        *[
            (function, -8, 8)
            for function in (torch.erf, torch.erfc, torch.expm1, torch.sinh, torch.cosh, torch.asinh, F.softplus)
        ],
        *[(function, -0.999, 0.999) for function in (torch.asin, torch.acos, torch.atanh, torch.log1p)],
        (torch.acosh, 1, 1000),
        (F.mish, -100, 100),
    ],
)
def test_approximations_keep_their_bound(function, low, high):
    check(export(function, torch.linspace(low, high, 4001)), atol=2e-4, rtol=2e-4)


@functools.cache
def opinfo():
    return opinfo_cases.cases(1)


@pytest.mark.xdist_group("opinfo")
@pytest.mark.parametrize("part", range(4))
@pytest.mark.sweep
def test_pytorchs_own_samples(part):
    for name, make in list(opinfo().items())[part::4]:
        module, inputs = instantiate(make)
        try:
            check(torch.export.export(module, inputs), atol=2e-3, rtol=2e-3)
        except AssertionError as error:
            raise AssertionError(name) from error


@given(
    st.sampled_from(["", ".mul(0.18)", ".div(-3)", ".mul(tensor(0.5))"]),
    st.sampled_from(["softmax(-1)", "softmax(0)", "sigmoid()", "sigmoid()[:, :6]", "softmax(1)[:, -6:]"]),
    st.sampled_from(["", ".add(tensor([0.0] * 6))", ".add(ramp(6) / 9)"]),
    st.sampled_from(["topk(2)", "topk(3, 1, False)", "argmax(1, keepdim=True)", "argmin(-1)"]),
)
def test_ranking_of_probabilities(factor, curve, bias, ranking):
    width = 8 if "[" in curve else 6
    model = Reproducer(f"x = randn(5, 8); nn.Linear(8, {width})(x){factor}.{curve}{bias}.{ranking}")
    program = export(lambda x: tuple(tree_leaves(model(x))), *model.inputs)
    check(program)
    keeps_order = curve != "softmax(0)" and "ramp" not in bias
    assert ("rank_logits" in helpers.fired(helpers.rewritten(program))) == keeps_order


@given(st.tuples(*[st.integers(1, 4)] * 3), st.sampled_from([(2, 600), (600,), (2, 1)]), st.booleans())
def test_products_of_many_small_matrices(sizes, batch, quantized):
    rows, inner, columns = sizes
    program = export(torch.matmul, (2, 600, rows, inner), (*batch, inner, columns))
    assert not {"matmul.default", "bmm.default"} & set(ops(check(program, quantized)))


@given(st.integers(1, 3), st.integers(-1, 2), st.sampled_from([0.0, 1.5]), st.booleans())
def test_end_pad_of_many_rows(after, top, fill, quantized):
    check_if_valid(lambda x: F.pad(x, (0, after, top, 1), value=fill), (3, 3000, 2), quantized=quantized)


@given(st.integers(1, 4), st.integers(1, 13), st.tuples(*[st.integers(1, 3)] * 2), st.integers(0, 2), st.booleans())
def test_strided_pointwise_convolution(rows, columns, stride, halvings, quantized):
    layer = nn.Conv2d(4, 8, 1, stride, groups=2**halvings)
    check(export(layer, (2, 4, rows, columns)), quantized)


@given(st.integers(257, 264), st.integers(1, 3), st.integers(0, 3), st.integers(1, 2), st.sampled_from([1, 2]))
def test_batch_of_pixels(batch, kernel, padding, dilation, groups):
    check_if_valid(nn.Conv2d(4, 6, kernel, 4, padding, dilation, groups), (batch, 4, 1, 1))


@given(
    st.sampled_from([operator.lt, operator.le, operator.gt, operator.ge]), st.booleans(), st.booleans(), st.booleans()
)
def test_whole_numbers_against_close_edges(compare, is_mirrored, is_tensor, quantized):
    edges = torch.tensor([[-torch.inf], [-61.99], [3], [62.01], [torch.inf]]) if is_tensor else torch.tensor(62.01)
    pair = (lambda ids: (edges, ids.float())) if is_mirrored else (lambda ids: (ids.float(), edges))
    check(export(lambda ids: compare(*pair(ids)), torch.arange(-64, 64)), quantized)


def test_pad_of_integers_before_a_stored_term_gets_no_barrier():
    program = export(lambda x: F.pad(x, (0, 0, 1, 0)).mT + torch.arange(4), torch.arange(6).view(3, 2))
    assert "term_after_pad" not in helpers.fired(helpers.rewritten(program, "8a8w"))


@given(
    st.integers(1, 8), st.integers(1, 8), st.sampled_from([2, None]), st.integers(0, 3), st.booleans(), st.booleans()
)
def test_max_pool_that_halves_or_tiles(rows, columns, stride, padding, ceil_mode, quantized):
    pool = nn.MaxPool2d(
        (rows, columns), stride, (min(padding, rows // 2), min(padding, columns // 2)), ceil_mode=ceil_mode
    )
    check_if_valid(pool, (1, 2, 9, 18), quantized=quantized)


@given(st.sampled_from([1, 3, 9]), st.integers(1, 4), st.integers(0, 4), st.sampled_from([1, 3]), st.booleans())
def test_kernels_of_a_faulty_size(kernel, stride, padding, groups, quantized):
    check(export(nn.Conv2d(3, 3, kernel, stride, padding, groups=groups), (1, 3, 12, 11)), quantized)


@given(st.integers(1, 17), st.sampled_from([(), (2,), (2, 3)]), st.booleans())
def test_binary_search(size, batch, right):
    edges, values = torch.randint(8, (*batch, size)).sort()[0], torch.randint(-1, 10, (*batch, 20))
    expected = torch.searchsorted(edges, values, right=right)
    assert binary_search(edges, values, right, out=expected).tolist() == expected.tolist()


@given(st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2))
def test_one_column_to_one_channel(kernel, stride, padding, dilation):
    check_if_valid(nn.Conv2d(3, 1, (3, kernel), (stride, 1), (1, padding), (dilation, 1)), (2, 3, 9, 1))


@given(st.integers(1, 3), st.integers(1, 2), st.integers(0, 1))
def test_transposed_with_several_filters_for_each_channel(filters, stride, padding):
    check(export(nn.ConvTranspose2d(3, 3 * filters, (2, 3), stride, padding, groups=3), (1, 3, 4, 5)))


@settings(max_examples=8)
@given(st.integers(1, 5), st.integers(1, 3), st.integers(0, 2), st.booleans())
def test_deep_transposed_volume(taps, step, padding, is_longer):
    layer = torch.nn.ConvTranspose3d(2, 3, (taps, 5, 3), (step, 2, 2), (padding, 1, 1), (is_longer * (step - 1), 1, 0))
    program = export(layer, torch.randn(2, 2, 30, 2, 3))
    result = helpers.rewritten(program)
    assert "transposed_by_planes" in fired(result)
    assert_same(program, result.program)
