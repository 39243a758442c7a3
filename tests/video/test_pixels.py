import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

import wmeval_sdk as wm
from wmeval_plugins.video.networks.winograd import build_winograd_convolution
from wmeval_plugins.video.pixels import _compute_ssim_map, find_unoccluded_pixels, psnr, ssim, warp_errors


def make_noise(*shape, seed=0):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)


def compute_reference_ssim(a, b):
    """Equation 13 of Wang et al. 2004 in float64, for two uint8 (C, H, W) images."""

    def blur(image):
        return gaussian_filter(image, 1.5, radius=5, axes=(1, 2))[:, 5:-5, 5:-5]

    a, b, c1, c2 = a.double().numpy(), b.double().numpy(), (0.01 * 255) ** 2, (0.03 * 255) ** 2
    product, squares = blur(a) * blur(b), blur(a) ** 2 + blur(b) ** 2
    covariance, variances = blur(a * b) - product, blur(a * a + b * b) - squares
    return np.mean((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2)))


@given(st.sampled_from([1, 3]), st.integers(11, 90), st.sampled_from([11, 40, 1100]), st.sampled_from([1, 32, 128]))
def test_ssim_equals_reference_formula_on_rough_and_on_flat_bright_frames(channel_count, height, width, flatness):
    a, b = (255 - make_noise(1, channel_count, height, width, seed=seed) // flatness for seed in (0, 1))
    expected = pytest.approx(compute_reference_ssim(a[0], b[0]), abs=1e-5)
    assert ssim(a, b).item() == expected
    with torch.autocast("cpu"):  # as a GPU computes it, in a caller's training loop
        assert _compute_ssim_map(a.movedim(1, -1), b.movedim(1, -1), 255).mean().item() == expected
    assert ssim(a, a).item() == 1


def test_warp_errors_stay_on_their_device():
    """A tensor without data fails at any copy to the host."""
    frames, flow = make_noise(3, 3, 16, 16).to("meta"), torch.empty(2, 2, 16, 16, device="meta")
    errors = warp_errors(frames, flow, flow)
    assert errors.is_meta and errors.shape == (2, 4)


def test_psnr_of_constant_error_matches_closed_form():
    frames = make_noise(2, 3, 8, 8) // 2
    assert psnr(frames, frames + 5).tolist() == pytest.approx([20 * np.log10(255 / 5)] * 2)
    assert psnr(frames, frames).isinf().all()


@pytest.mark.parametrize("compare", [psnr, ssim])
def test_invalid_frame_scale_or_layout_is_rejected(compare):
    frames = make_noise(2, 3, 16, 16)
    for a, b in [(frames, frames / 255), (frames, frames[:1]), (frames * 1.0,) * 2, (frames.movedim(1, -1),) * 2]:
        with pytest.raises(wm.UserError, match="frames must"):
            compare(a, b)


def test_warp_errors_are_zero_under_true_flow():
    scene = make_noise(3, 20, 43)
    frames, flow = torch.stack([scene[..., 3:], scene[..., :-3]]), torch.zeros(1, 2, 20, 40)
    flow[:, 0] = 3
    ((l1, _, valid_fraction, magnitude),) = warp_errors(frames, flow, -flow).tolist()
    assert (l1, valid_fraction, magnitude) == pytest.approx((0, 37 / 40, 3), abs=1e-5)
    assert warp_errors(frames, -flow)[0, 0] > 0.3
    assert not find_unoccluded_pixels(flow, flow).any()
    assert warp_errors(frames, 100 * flow)[0, [0, 2]].tolist() == [1, 0]


@given(st.integers(1, 3), st.integers(1, 21), st.sampled_from([1, 6, 8, 301]))
def test_winograd_convolution_equals_conv2d(batch_size, height, width):
    x, weight, bias = (
        make_noise(batch_size, 64, height, width) / 255,
        make_noise(5, 64, 3, 3) / 255 - 0.5,
        make_noise(5) / 255,
    )
    expected = torch.nn.functional.conv2d(x, weight, bias, padding=1)
    torch.testing.assert_close(build_winograd_convolution(weight, bias)(x), expected, atol=1e-4, rtol=0)
