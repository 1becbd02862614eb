import pytest
import torch
from torch import fft

from support import assert_gradients_lowered, assert_lowered, joined


def transforms(x, z):
    return (
        fft.fft(x), fft.ifft(z, dim=0), fft.fftn(z, norm="ortho"), fft.ifft2(x, norm="forward"),
        fft.fft(z, n=7), fft.rfft(x, dim=1), fft.rfftn(x, dim=(2, 0), norm="forward"), fft.ihfft(x),
        fft.irfft(z), fft.irfft(z, n=5, dim=1), fft.irfftn(z, norm="ortho"), fft.hfft(z),
    )  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_transforms(dtype):
    assert_lowered(
        transforms, torch.randn(3, 4, 5, dtype=dtype), torch.randn(3, 4, 5, dtype=dtype.to_complex())
    )


def test_gradients():
    def function(x):
        return fft.irfft(fft.rfft(x) * 2j, n=5), fft.fft2(x).abs()

    assert_gradients_lowered(joined(function), torch.randn(3, 5), rtol=1e-4, atol=1e-4)
