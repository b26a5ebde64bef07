"""`target="reference"`."""

import pytest
import torch
from helpers import Fn, compiled
from torch import nn

from qnn_passes.capture.evaluate import evaluate


@pytest.mark.parametrize("precision", ["8a8w", "16a4w_block", {"": "16a8w", "held0.0": "8a8w", "held1": "fp16"}])
def test_same_bits_as_the_graph_with_q_and_dq_nodes(precision):
    def forward(x, features, norm, head):
        y = features(x)
        return head(norm(y.flatten(2)) + y.flatten(2)), y.permute(0, 2, 3, 1), x

    features = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.SiLU())
    x, unseen = torch.randn(2, 1, 3, 16, 16)
    lowered = compiled(Fn(forward, features, nn.LayerNorm(64), nn.Linear(64, 8)), x, precision=precision)
    want = evaluate(lowered._evaluator.prepare(lowered.plan).programs["forward"], [unseen.clone()], {})[0]
    for _ in range(2):
        torch.testing.assert_close(list(lowered.run(unseen, target=" Reference")), want, atol=0, rtol=0)
    assert lowered.verify(target="reference", tolerance=0.5).target == "reference"
    assert not lowered.verify(target="reference", tolerance=1e-6).ok
