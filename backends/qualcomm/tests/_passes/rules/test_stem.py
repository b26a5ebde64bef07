"""The normalization of an image goes into the first convolution, and the borders stay exact."""

import pytest
from helpers import assert_reproducers_pass, assert_same, export, fired, ops, rewritten
from hypothesis import example, given
from hypothesis import strategies as st

from qnn_passes.verification.snippets import Reproducer

MEAN, STD = "tensor([0.485, 0.456, 0.406])", "tensor([0.229, 0.224, 0.225])"
NORMALIZED = f"(x - {MEAN}.view(3, 1, 1)) / {STD}.view(1, 3, 1, 1)"
SPELLINGS = [
    NORMALIZED,
    f"((x * 255).permute(0, 2, 3, 1) / 255 - {MEAN}).div({STD}).permute(0, 3, 1, 2)",
    "1 - 2 * x",
    "x / 255",
    f"x * {STD}[:, None, None]",
]


def stem(image, layer, size="32, 36", batch=1):
    return f"x = torch.rand({batch}, 3, {size}); nn.Conv2d(3, 8, {layer})({image})"


def rewrite(text):
    model = Reproducer(text)
    program = export(model, *model.inputs)
    result = rewritten(program)
    assert_same(program, result.program)
    return result


@given(
    st.sampled_from(SPELLINGS),
    st.tuples(st.integers(1, 7), st.integers(1, 7)),
    st.integers(1, 4),
    st.tuples(*[st.integers(0, 3)] * 4),
    st.sampled_from(["32, 36", "33, 40"]),
)
@example(NORMALIZED, (7, 7), 2, (3, 3, 3, 3), "32, 36")
@example(NORMALIZED, (4, 4), 4, (0, 0, 0, 0), "32, 36")
def test_normalization_leaves_no_arithmetic(image, kernel, stride, pad, size):
    result = rewrite(stem(f"F.pad({image}, {pad})", f"{kernel}, {stride}", size))
    assert not {"sub.Tensor", "mul.Tensor", "div.Tensor"} & set(ops(result.program))


@pytest.mark.parametrize("image", ["x - randn(32, 36)", "x - randn(36)", "tensor(2.0) / (x + 1)", "x * 0", "x * x"])
def test_other_arithmetic_stays(image):
    assert "normalization_into_stem" not in fired(rewrite(stem(image, "3, 2, 1")))


@given(st.tuples(st.integers(5, 11), st.integers(5, 11)), st.tuples(*[st.integers(0, 5)] * 4), st.integers(1, 3))
def test_overlapping_patches(kernel, pad, batch):
    assert "stem_of_patches" in fired(rewrite(stem(f"F.pad(x, {pad})", f"{kernel}, 4", batch=batch)))


@pytest.mark.parametrize("precision", ["fp16", "16a8w", "8a8w"])
def test_stems_on_the_simulator(precision):
    layers = ["7, 2, 3", "3, 2, 1", "3, 1, 1", "7, 4, 3", "4, 4", "6, 2, 2, bias=False"]
    texts = [stem(NORMALIZED, layer) for layer in layers] + [stem(image, "3, 2, 1", batch=2) for image in SPELLINGS]
    texts += [stem("x", "7, 4, 3"), stem("x", "11, 4, 2", batch=2)]
    assert_reproducers_pass([*texts, stem(f"F.pad({NORMALIZED}, (0, 1, 0, 1))", "3, 2")], precision)
