"""The one method that takes a prompt of any length: which part it runs, and on what."""

import pytest
import torch

import qnn_passes
from qnn_passes import QnnPassesError

WIDTH, MAX_LENGTH = 4, 14


class Tally(torch.nn.Module):
    """Adds up, over the calls of both parts: steps, chunks, their tokens, their starts and their last indices."""

    def __init__(self, sums):
        super().__init__()
        self.sums = sums

    def forward(self, tokens, start, last=None):
        is_chunk, start = tokens.shape[1] > 1, start.float()
        counts = start * 0 + (not is_chunk), start * 0 + is_chunk
        last = start * 0 if last is None else last.float()
        return self.sums.value.add_(torch.cat([*counts, tokens.float().sum(1), start, last])) * 1


def lowered(may_pad, **options):
    sums = torch.nn.Module()
    sums.register_buffer("value", torch.zeros(5))
    zero = torch.tensor([0])
    methods = {"forward": Tally(sums).eval(), "forward_chunk": Tally(sums).eval(), "get_max_seq_len": MAX_LENGTH}
    chunk = (torch.ones(1, WIDTH, dtype=torch.long), zero, *[torch.tensor([3])] * may_pad)
    return qnn_passes.lower(methods, {"forward": (zero[None], zero.clone()), "forward_chunk": chunk}, **options)


@pytest.mark.parametrize("may_pad", [True, False])
def test_parts_take_turns(tmp_path, may_pad):
    lowered(may_pad, shared_buffer=not may_pad).save(tmp_path / "model.pte")
    expected = {
        (1, 0): [1, 0, 1, 0, 0],
        (4, 2): [0, 1, 10, 2, 3 * may_pad],
        (9, 0): [1, 2, 45, 12, 6 * may_pad],
        (6, 1): [0, 2, 21 + 6 + 6, 6, 4] if may_pad else [2, 1, 21, 12, 0],
        (3, 11): [3, 0, 6, 36, 0],  # a chunk would reach past the cache
        (14, 0): [2, 3, 105, 37, 9 * may_pad],
    }
    with qnn_passes.load(tmp_path / "model.pte") as session:
        assert session.methods == ["forward"]
        for (count, start), want in expected.items():
            session.reset()
            (sums,) = session.run(torch.arange(1, count + 1)[None], torch.tensor([start]))
            assert sums.tolist() == pytest.approx(want)
        with pytest.raises(QnnPassesError, match=r"must be int64\[1, 14\] or smaller"):
            session.run(torch.ones(1, 15, dtype=torch.long), torch.tensor([0]))
