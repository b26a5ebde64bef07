"""Detectors as they come: `nms`, `roi_align`, and the part of a model that can be traced."""

import pytest
import torch
import torchvision
from helpers import Fn, assert_same, compiled, export, rewritten
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.ops import batched_nms, nms, roi_align

import qnn_passes
from qnn_passes import QnnPassesError
from qnn_passes.capture.program import capture
from qnn_passes.verification import overlap


def crowd(count, seed=0, size=640):
    """Boxes around a few objects, with scores that differ in fp16 too, and classes."""
    random = torch.Generator().manual_seed(seed)
    centres = torch.rand(8, 2, generator=random)[torch.randint(8, (count,), generator=random)]
    centres, halves = centres + 0.05 * torch.rand(count, 2, generator=random), torch.rand(count, 2, generator=random)
    boxes = torch.cat([centres - 0.05 - 0.05 * halves, centres + 0.05 + 0.05 * halves], 1).clamp(0, 1) * size
    scores = (torch.randperm(count, generator=random) + 1) / count
    return boxes.round(), scores, torch.randint(77, 80, (count,), generator=random)


def thresholded(boxes, scores, labels):
    sure = scores > 0.3
    boxes, scores, labels = boxes[sure], scores[sure], labels[sure]
    kept = batched_nms(boxes, scores, labels, 0.45)[:20]
    return boxes[kept], scores[kept], labels[kept]


def as_table(boxes, scores, labels):
    table = torch.cat([boxes, scores[:, None], labels[:, None].float()], 1)[torch.where(scores > 0.2)[0]]
    table = table[nms(table[:, :4], table[:, 4], 0.6)]
    return (table[table[:, 4] > 0.5] * table.new_ones(6),)


FORMS = {
    "nms": lambda boxes, scores, _: (nms(boxes, scores, 0.5),),
    "batched": lambda boxes, scores, labels: (batched_nms(boxes, scores, labels, 0.3),),
    "thresholded": thresholded,
    "table": as_table,
}


def static(function, inputs, candidates=300):
    return capture(Fn(function), inputs, None, candidates).exported["forward"]


def assert_padded(got, want, **tolerance):
    for ours, theirs in zip(got, want, strict=True):
        torch.testing.assert_close(ours[: len(theirs)], theirs, **tolerance if ours.is_floating_point() else {})
        assert (ours[len(theirs) :] == (0 if ours.is_floating_point() else -1)).all()


@pytest.mark.parametrize("form", FORMS)
def test_same_boxes_as_torchvision(form):
    program = static(FORMS[form], crowd(24))
    modules = program.module(), rewritten(program).program.module()

    @given(st.integers(0, 1000), st.sampled_from([0.1, 1.0]))
    def check(seed, confidence):
        boxes, scores, labels = crowd(24, seed)
        for module in modules:
            assert_padded(module(boxes, scores * confidence, labels), FORMS[form](boxes, scores * confidence, labels))

    check()


def test_many_boxes_give_the_first_of_torchvisions():
    (got,), (want,) = static(FORMS["batched"], inputs := crowd(2000), 100).module()(*inputs), FORMS["batched"](*inputs)
    assert_padded([got], [want[inputs[1][want] > 0.95]])


def test_a_chain_of_overlaps_on_the_simulator():
    """Each box overlaps only its neighbours, so whether the last one stays depends on all the others."""
    left = torch.arange(24.0) * 30
    inputs = torch.stack([left, left * 0, left + 100, left * 0 + 1200], 1), torch.linspace(1, 0.1, 24), left
    lowered = compiled(Fn(FORMS["nms"]), inputs)
    assert lowered.report.fully_delegated
    assert_padded(lowered(*inputs), [torch.arange(0, 24, 2)])


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_on_the_simulator(precision, tmp_path):
    samples, options = [crowd(400, seed) for seed in range(3)], {"nms_candidates": 40, "metric": "boxes"}
    lowered = qnn_passes.lower(Fn(thresholded), samples[0], precision=precision, calibration=samples, **options)
    assert (lowered.report.fully_delegated, lowered.report.repairs) == (True, [])
    assert "among the 40 best boxes" in lowered.report.notes[0]
    want = thresholded(*samples[0])
    assert_padded(lowered(*samples[0]), [column[want[1] > 0.9] for column in want], atol=0.5, rtol=0)
    lowered.save(tmp_path / "model.pte")
    assert qnn_passes.verify(tmp_path / "model.pte", Fn(thresholded), samples[0], metric="boxes").ok


@pytest.mark.parametrize(
    "step",
    [
        lambda scores, kept: scores[kept].softmax(0),
        lambda scores, kept: scores[kept].mean(),
        lambda scores, kept: scores[kept] / kept.shape[0],
        lambda scores, kept: scores[kept].flip(0),
        lambda scores, kept: scores[kept[1:]],
        lambda scores, kept: kept + 1,
        lambda scores, kept: kept,
    ],
)
def test_what_padding_would_change_is_refused(step):
    def detect(boxes, scores, _):
        sure = scores > 0.3
        return step(scores[sure], nms(boxes[sure], scores[sure], 0.5))

    with pytest.raises(QnnPassesError, match=r"number of boxes depends on the data, and \S+ at .*\.py:\d+"):
        static(detect, crowd(8))


@given(st.integers(0, 1000), st.sampled_from([-1, 1, 2]), st.booleans(), st.integers(1, 3), st.integers(1, 2))
def test_roi_align(seed, samples, aligned, bins, batch):
    """Some regions are under a pixel, and some reach far past the image."""
    torch.manual_seed(seed)
    corners, sizes = torch.rand(12, 2) * 30 - 8, torch.rand(12, 2) ** 3 * 60
    inputs = torch.randn(batch, 2, 7, 9), torch.cat([torch.randint(batch, (12, 1)), corners, corners + sizes], 1)
    program = export(lambda x, rois: roi_align(x, rois, (bins, 2), 0.5, samples, aligned), *inputs)
    changed = rewritten(program).program
    assert "roi_align" not in str([node.target for node in changed.graph.nodes])
    assert_same(program, changed, *inputs)


@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_roi_align_on_the_simulator(precision):
    rois = torch.tensor([[0, 3.0, 5, 41, 30], [1, 20.5, 10, 62, 47], [1, 8, 8, 13, 14]])
    model = Fn(lambda x, rois: [roi_align(x, rois, 7, 0.25, samples, samples < 0) for samples in (-1, 2)])
    lowered = compiled(model, inputs := (torch.randn(2, 8, 12, 16), rois), precision=precision)
    assert lowered.report.fully_delegated
    torch.testing.assert_close(lowered(*inputs), model(*inputs), atol=0.06, rtol=0)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.where, self.what, self.after = (nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        features = self.body(x).relu()
        boxes, scores = self.where(features), self.what(features)
        return self.after(boxes) if scores.sum() > 0 else boxes


def test_error_names_the_part_that_can_be_traced():
    model, x = TwoHeads().eval(), torch.randn(2, 4)
    with pytest.raises(QnnPassesError, match=r"75% of the weights\. Lower qnn_passes.up_to\(model, 'where', 'what'\)"):
        qnn_passes.check(model, x)
    got = qnn_passes.lower(qnn_passes.up_to(model, "where", "what"), x)(x)
    torch.testing.assert_close(got[1], model.what(model.body(x).relu()), atol=0.01, rtol=0)
    assert not any(module._forward_hooks for module in model.modules())
    with pytest.raises(QnnPassesError, match="Did you mean 'where'"):
        qnn_passes.up_to(model, "were")


@pytest.mark.sweep
def test_ssdlite():
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None).eval()
    with pytest.raises(QnnPassesError, match=r"detection/\w+\.py:\d+ .*100% of the weights.*up_to\(model, 'head'\)"):
        qnn_passes.check(model, images := ([torch.rand(3, 320, 320)],))
    assert compiled(qnn_passes.up_to(model, "head"), images).report.fully_delegated


def test_error_in_a_library_names_the_users_line_too():
    model = Fn(lambda x: torchvision.transforms.functional.normalize(x, [0.5], x.flatten()[:1]))
    with pytest.raises(QnnPassesError, match=r"torchvision/transforms/\w+\.py:\d+ .*called from .*test_detections\.py"):
        qnn_passes.check(model, torch.rand(1, 4, 4))


def test_boxes_metric():
    boxes, scores = torch.tensor([[0.0, 0, 10, 10], [20, 20, 40, 30], [0, 0, 0, 0]]), torch.tensor([0.9, 0.3, 0])
    want, order = (boxes, scores, labels := torch.tensor([1, 2, -1])), [2, 1, 0]
    assert overlap.boxes([column[order] for column in want], want) == pytest.approx(0)
    assert overlap.boxes((boxes, scores, torch.tensor([1, 1, -1])), want) == pytest.approx(0.25)
    assert overlap.boxes((boxes * torch.tensor([1, 1, 0.8, 1]), scores, labels), want) == pytest.approx(0.25)
    assert overlap.boxes((boxes, scores * torch.tensor([0, 1, 1]), labels), want) == pytest.approx(0.6)
    centred = torch.tensor([[[50.0, 50, 10, 10, 0.5, 3]]])
    assert overlap.boxes(centred * torch.tensor([1, 1, 0.9, 1, 1, 1]), centred) == pytest.approx(0.1)


def test_masks_metric():
    want = torch.zeros(1, 4, 4, dtype=torch.long)
    want[0, :2], got = 2, want.clone()
    got[0, :1] = 2
    as_scores = [nn.functional.one_hot(labels, 3).permute(0, 3, 1, 2).float() for labels in (got, want)]
    for pair in ((got, want), as_scores, (got - 1.0, want - 1.0), (got / 2, want / 2)):
        assert overlap.masks(*pair) == pytest.approx(1 - (4 / 8 + 8 / 12) / 2)
    assert overlap.masks(want, want) == 0


@pytest.mark.parametrize("metric", ["boxes", "masks"])
def test_metric_refuses_an_output_that_it_cannot_see(metric):
    with pytest.raises(QnnPassesError, match=rf"{metric} cannot see float32\[7\]"):
        qnn_passes.lower(Fn(lambda x, y: (x * 2, y * 2)), (torch.rand(3, 4), torch.rand(7)), metric=metric)


def test_one_threshold_spelled_three_times_on_the_simulator():
    """As DETR's post-processing has it. With no `nms`, the CPU filters and the outputs keep their true length."""
    model = Fn(lambda boxes, scores, labels: (boxes[scores > 0.7], scores[scores > 0.7], labels[scores > 0.7] + 1))
    lowered, other = compiled(model, crowd(24)), crowd(24, 1)
    torch.testing.assert_close(lowered(*other), model(*other))
