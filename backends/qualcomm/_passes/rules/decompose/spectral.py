"""Fourier transforms of static size, as real matrix products.

A transform of length n costs n squared, up to a limit.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...engine import Decline, builtin
from ...ops import aten
from ..legalize.complex import parts
from ..shapes import as_rows, from_rows, pad_axis, part, within_limit


def _basis(size: int, bins: int, normalization: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines as (size, bins) matrices. `normalization` 0, 1 or 2 divides by 1, the root of n, or n."""
    within_limit(size * bins, "the Fourier matrix")
    angle = (torch.outer(torch.arange(size), torch.arange(bins)) % size).double() * (2 * math.pi / size)
    scale = size ** (-normalization / 2)
    return (angle.cos() * scale).float(), (angle.sin() * scale).float()


def _real_transform(rows: Tensor, bins: int, normalization: int, window: Tensor | None = None) -> tuple[Tensor, Tensor]:
    cos, sin = _basis(rows.shape[-1], bins, normalization)
    rows = rows if window is None else rows * window
    return rows @ cos.to(rows.dtype), rows @ -sin.to(rows.dtype)


@builtin(aten._fft_r2c.default)
def real_fft(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool, *, out: Tensor) -> Tensor:
    """The HTP has no FFT.

    Before: rfft(x)
    After:  complex(x @ cos, x @ -sin)
    """
    pair = _real_transform(as_rows(x, dims[-1]), out.shape[dims[-1]], normalization)
    z = torch.complex(*(from_rows(half, x, dims[-1]) for half in pair))
    return aten._fft_c2c(z, dims[:-1], normalization, True) if dims[:-1] else z


@builtin(aten._fft_c2c.default)
def complex_fft(z: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    """The HTP has no FFT.

    Before: fft(complex(a, b))
    After:  complex(a @ cos + b @ sin, b @ cos - a @ sin)
    """
    real, imag = parts(z)
    for dim in dims:
        cos, sin = (basis.to(real.dtype) for basis in _basis(z.shape[dim], z.shape[dim], normalization))
        a, b, sin = as_rows(real, dim), as_rows(imag, dim), -sin if forward else sin
        real, imag = from_rows(a @ cos - b @ sin, real, dim), from_rows(a @ sin + b @ cos, real, dim)
    return torch.complex(real, imag)


@builtin(aten._fft_c2r.default)
def inverse_real_fft(z: Tensor, dims: Sequence[int], normalization: int, size: int) -> Tensor:
    """The HTP has no FFT.

    Before: irfft(complex(a, b))
    After:  a @ cos - b @ sin
    """
    z = aten._fft_c2c(z, dims[:-1], normalization, False) if dims[:-1] else z
    bins = size // 2 + 1
    real, imag = (part(half, dims[-1], 0, bins) for half in parts(z))
    # Every bin but the first and the Nyquist one stands for its mirror image too.
    weight = torch.where(torch.arange(bins) * 2 % size == 0, 1.0, 2.0)
    cos, sin = ((basis * weight).t().to(real.dtype) for basis in _basis(size, bins, normalization))
    return from_rows(as_rows(real, dims[-1]) @ cos - as_rows(imag, dims[-1]) @ sin, real, dims[-1])


def _full_window(window: Tensor | None, length: int | None, size: int) -> Tensor:
    window = torch.ones(length or size) if window is None else window
    before = (size - len(window)) // 2
    return pad_axis(window, 0, before, size - len(window) - before)


@builtin(
    aten.stft.default,
    when=lambda call: not any(value.is_complex() for value in call.inputs) and not call["align_to_window"],
)
def stft(
    x: Tensor,
    size: int,
    hop: int | None,
    length: int | None,
    window: Tensor | None,
    normalized: bool,
    *unused: object,
    out: Tensor,
) -> Tensor:
    """Stock's STFT cannot be quantized, and gives no complex result.

    Before: stft(x, n, hop, window)
    After:  complex(frames @ cos, frames @ -sin), where frames = x.unfold(-1, n, hop) * window
    """
    frames = x.unfold(-1, size, hop or size // 4)
    pair = _real_transform(frames, out.shape[x.dim() - 1], int(normalized), _full_window(window, length, size))
    real, imag = (half.transpose(-1, -2) for half in pair)
    return torch.complex(real, imag) if out.is_complex() else torch.stack([real, imag], -1)


@builtin(aten.istft.default)
def inverse_stft(
    z: Tensor,
    size: int,
    hop: int | None,
    length: int | None,
    window: Tensor | None,
    center: bool,
    normalized: bool,
    *unused: object,
    out: Tensor,
) -> Tensor:
    """The HTP has no inverse STFT.

    Before: istft(z, n, hop, window)
    After:  overlap_add(irfft(z) * window) / overlap_add(window ** 2)
    """
    if out.is_complex():
        raise Decline("its result is complex")
    hop, window = hop or size // 4, _full_window(window, length, size)
    frames = aten._fft_c2r(z.reshape(-1, *z.shape[-2:]).transpose(1, 2), [2], 1 if normalized else 2, size) * window
    envelope = _overlap_add((window * window).expand(1, frames.shape[1], size), hop)
    start = size // 2 if center else 0
    stop = min(start + out.shape[-1], size + hop * (frames.shape[1] - 1))
    signal = part(_overlap_add(frames, hop), 1, start, stop) * part(envelope, 1, start, stop).reciprocal()
    return pad_axis(signal, 1, 0, out.shape[-1] - signal.shape[1]).reshape(out.shape)


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    shifts = -(-frames.shape[2] // hop)
    frames = pad_axis(frames, 2, 0, shifts * hop - frames.shape[2])
    terms = [
        pad_axis(part(frames, 2, shift * hop, (shift + 1) * hop), 1, shift, shifts - 1 - shift)
        for shift in range(shifts)
    ]
    return sum(terms[1:], terms[0]).flatten(1)
