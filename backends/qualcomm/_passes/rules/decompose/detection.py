"""torchvision's operators for detectors."""

import torch
from torch import Tensor

from ... import origin
from ...engine import Call, Decline, Editor, builtin, graph_rule
from ...precision import FLOAT
from ...suppression import SUPPRESS
from ..shapes import FP16_EXACT, indicator

_ROI_ALIGN = "torchvision.roi_align.default"  # by name, as the operator exists only once torchvision is imported
_FRAME = 128  # boxes are scaled to it, so that fp16 holds the sum of two areas, and the area of a pixel
_NEARBY = 4  # samples over half a pixel apart that can be within one of it


def _is_roi_align(call: Call) -> bool:
    return str(call.op) == _ROI_ALIGN


@graph_rule
def boxes_in_fp16(editor: Editor) -> None:
    """Quantized coordinates would move boxes by pixels: computes with them in fp16, where the chip has it.

    Before: suppress(boxes) or roi_align(x, boxes), quantized
    After:  the same in fp16
    """
    for node in editor.graph.nodes if editor.context.hardware.has_fp16 else ():
        call = Call.of(node, editor)
        if call and (call.op is SUPPRESS or _is_roi_align(call)) and call.quantized:
            origin.stamp(node, precision=FLOAT)
            editor.fired("boxes_in_fp16", node)


@builtin(SUPPRESS)
def suppress_by_rounds(boxes: Tensor, classes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """The HTP has no loop. A box stays if no better one that stays overlaps it, and each product with the table of
    overlaps settles that for at least one more box.

    Before: suppress(boxes)
    After:  kept = relu(valid - kept @ overlaps), once for each box
    """
    count, present = len(boxes), indicator(valid)
    boxes = boxes * present[:, None]
    left, top, right, bottom = (boxes / (boxes.abs().amax((0, 1), keepdim=True) / _FRAME).clamp(min=2**-12)).t()
    width = (torch.minimum(right[:, None], right[None]) - torch.maximum(left[:, None], left[None])).relu()
    height = (torch.minimum(bottom[:, None], bottom[None]) - torch.maximum(top[:, None], top[None])).relu()
    shared, areas = width * height * 0.25, (right - left) * (bottom - top) * 0.25
    is_close = (shared > (areas[:, None] + areas[None] - shared) * threshold) & (shared > 0)
    is_rival = is_close & (classes[:, None].int() == classes[None].int())
    # With a last entry that is always 1, relu(present - kept @ rivals) is one product and a ReLU.
    rivals = indicator(is_rival) * -torch.ones(count, count).triu(1)
    table = torch.cat([torch.cat([rivals, present[None]]), torch.eye(count + 1)[:, -1:]], 1)
    kept = torch.cat([present, torch.ones(1)])[None]
    for _ in range(count - 1):
        kept = (kept @ table).relu()
    return kept[0, :count] > 0.5


@builtin(when=_is_roi_align)
def roi_align_by_products(
    x: Tensor, rois: Tensor, scale: float, rows: int, columns: int, samples: int, aligned: bool
) -> Tensor:
    """Bilinear sampling is separable: a matrix of weights for each axis and region, and two products.

    Before: roi_align(x, boxes)
    After:  row weights @ x @ column weights
    """
    batch, channels, height, width = x.shape
    if max(height, width) > FP16_EXACT // 8:
        raise Decline(f"fp16 cannot place a sample finely enough on an axis longer than {FP16_EXACT // 8}")
    left, top, right, bottom = (rois[:, 1:] * scale - 0.5 * aligned).t()
    down = _weights(top, bottom, rows, height, samples, aligned)
    across = _weights(left, right, columns, width, samples, aligned)
    if batch > 1:
        images = indicator(rois[:, :1].round() == torch.arange(float(batch))[None])
        down = (images[:, None, :, None] * down[:, :, None]).flatten(2)
    planes = x.permute(0, 2, 3, 1).reshape(batch * height, width * channels)
    lines = (down.flatten(0, 1) @ planes).reshape(len(rois), rows, width, channels)
    pooled = across @ lines.transpose(1, 2).reshape(len(rois), width, rows * channels)
    return pooled.reshape(len(rois), columns, rows, channels).permute(0, 3, 2, 1)


def _weights(start: Tensor, end: Tensor, bins: int, size: int, samples: int, aligned: bool) -> Tensor:
    """Returns the weight of each pixel in each bin of each region. With no `samples`, a bin has one per pixel."""
    length = ((end - start) if aligned else (end - start).clamp(min=1))[:, None, None] / bins
    first = start[:, None, None] + length * torch.arange(float(bins))[None, :, None]
    pixels = torch.arange(float(size))[None, None]
    if samples > 0:
        places = [first + length * ((number + 0.5) / samples) for number in range(samples)]
        return sum(_share(place, pixels, size) for place in places) / samples  # type: ignore[return-value]
    count = length.ceil()
    step = length / count.clamp(min=1)
    nearest = ((pixels - 1 - first) / step.clamp(min=0.5) - 0.5).ceil().relu() * indicator(count > 1)
    numbers = [nearest + number for number in range(_NEARBY)]
    shares = (_share(first + (number + 0.5) * step, pixels, size) * indicator(number < count) for number in numbers)
    return sum(shares) / count.clamp(min=1)


def _share(place: Tensor, pixels: Tensor, size: int) -> Tensor:
    """Returns the weight of each pixel in a sample. Up to one pixel outside the image, a sample is the edge's."""
    return (1 - (place.clamp(0, size - 1) - pixels).abs()).relu() * indicator((place >= -1) & (place <= size))
