"""Branches, loops and bags, as one straight graph."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, assert_right_and_whole, assert_same, compiled, export, ops, rewritten
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, tensor
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

import qnn_passes


def either_layer(x, rate, wide, narrow):
    return torch.cond(rate == 16000, lambda y: wide(y).relu_(), lambda y: narrow(y).tanh(), (x,))


def nested(x):
    def inner(y):
        return torch.cond(y.amax() > 9, lambda z: (z.sin(), z + 1), lambda z: (z.cos(), z - 1), (y,))

    return torch.cond(x.sum() > 0, inner, lambda y: (y * 2, -y), (x,))


def guarded(x):
    """The branch that is not taken would overflow."""
    return torch.cond(x.amax() < 5, lambda y: y.exp(), lambda y: y / 100, (x,))


def recurrence(xs, h, weight):
    def step(h, x):
        h = (h @ weight + x).tanh()
        return h, h * 2

    return scan(step, h, xs, dim=1, reverse=True)


def counted(x):
    def step(index, total):
        return index + 1, (total + x.index_select(0, index[None])[0]).tanh()

    return while_loop(lambda index, total: index < 3, step, (tensor(0), torch.zeros(4)))[1]


def forms():
    layers = nn.Linear(16, 8), nn.Linear(16, 8)
    return [
        *((Fn(either_layer, *layers), (2, 16), tensor(rate)) for rate in (8000, 16000)),
        (nested, torch.rand(2, 4)),
        (guarded, torch.linspace(-50, 200, 8)),
        (Fn(recurrence, torch.randn(8, 8) / 4), (2, 3, 8), (2, 8)),
        (counted, (3, 4)),
        (lambda x, y: map_rows(lambda row, y: row.cos() + y, x, y), (3, 4), (4,)),
    ]


def bags():
    ids, starts = tensor([5, 2999, 2051, 17, 17, 800, 1]), tensor([0, 3, 3, 6])
    ragged = [(nn.EmbeddingBag(3000, 8, mode=mode, padding_idx=800), ids, starts) for mode in ("sum", "mean", "max")]
    return [*ragged, (nn.EmbeddingBag(3000, 8), ids[:6].view(2, 3))]


@pytest.mark.parametrize("precision", ["fp16", pytest.param("8a8w", marks=pytest.mark.sweep)])
def test_right_and_whole(precision):
    assert_right_and_whole(forms() + bags(), precision)


def test_both_branches_are_in_the_file():
    model = Fn(guarded)
    assert qnn_passes.lower(model, torch.linspace(-50, 200, 8), repair=False).verify(torch.linspace(-2, 2, 8)).ok


def test_index_of_the_branch_not_taken_may_be_out_of_range():
    model = Fn(
        lambda i, table: torch.cond(i[0] < 4, lambda j: table[j], lambda j: table[j - 4] * 2, (i,)), torch.eye(4)
    )
    assert compiled(model, tensor([1])).verify(tensor([7]), locate_fault=False).ok


def test_loop_whose_length_depends_on_the_data_is_named():
    model = Fn(lambda x: while_loop(lambda y: y.sum() < 100, lambda y: (y * 2,), (x,))[0])
    with pytest.raises(qnn_passes.QnnPassesError, match=r"while_loop at .* steps depends on the data"):
        qnn_passes.lower(model, torch.ones(3))


@given(
    st.sampled_from(["sum", "mean", "max"]),
    st.lists(st.integers(0, 6), min_size=1, max_size=4),
    st.sampled_from([None, 2, -1]),
    st.booleans(),
    st.booleans(),
)
def test_bags_of_any_kind(mode, cuts, padding, has_end, is_weighted):
    def bag(ids, starts, weights, table):
        weights = weights if is_weighted and mode == "sum" else None
        options = {"per_sample_weights": weights, "include_last_offset": has_end, "padding_idx": padding}
        return F.embedding_bag(ids, table, starts, mode=mode, **options)

    starts = tensor([0, *sorted(cuts), *[6] * has_end])
    program = export(Fn(bag, torch.randn(5, 3)), torch.randint(5, (6,)), starts, (6,))
    result = rewritten(program).program
    assert "embedding_bag" not in " ".join(ops(result))
    assert_same(program, result)
