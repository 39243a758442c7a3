import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import interpolate

import wmeval_sdk as wm
from wmeval_sdk.geometry import Fit, Windows, as_floats, resize, resize_positions, select_frames

sides = st.integers(8, 70)


@given(sides, sides, st.integers(8, 40), st.integers(3, 8), st.sampled_from([4, 7]))
def test_windows_merge_equals_average_of_upsampled_windows(height, width, crop, stride, patch):
    windows = Windows(Fit((height, width), (height, width)), patch, crop, stride)
    values = torch.randn(2, len(windows), *windows.tokens, 3, generator=torch.Generator().manual_seed(0))
    total, overlap_count = torch.zeros(2, 3, height, width), torch.zeros(height, width)
    (rows, columns), (top, _, left, _) = windows.window, windows.padded.pad
    for index, (y, x) in enumerate((y, x) for y in windows.get_starts(0) for x in windows.get_starts(1)):
        upsampled = interpolate(values[:, index].movedim(-1, 1), windows.padded.size, mode="bilinear")
        total[..., y : y + rows, x : x + columns] += upsampled[..., top : top + rows, left : left + columns]
        overlap_count[y : y + rows, x : x + columns] += 1
    torch.testing.assert_close(windows.merge(values, (height, width)).movedim(-1, 1), total / overlap_count)
    expected = interpolate(total / overlap_count, (90, 100), mode="bilinear")
    bands = [
        band.clone()
        for band in windows.merge_in_bands(values, (90, 100), torch.empty(7 * 100 * values[:, 0, 0, 0].numel() + 3))
    ]
    torch.testing.assert_close(torch.cat(bands, 1).movedim(-1, 1), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(windows.merge(values, (90, 100)).movedim(-1, 1), expected, atol=1e-4, rtol=0)


def test_windows_pad_kitti_symmetrically_with_imagenet_mean():
    windows = Windows(Fit((352, 1216), (352, 1216)), 14)
    crop = windows.extract_crops(torch.ones(1, 3, 352, 1216))[0, 0]
    assert (crop.shape[1:], windows.tokens, windows.padded.pad) == ((364, 1218), (26, 87), (6, 6, 1, 1))
    assert crop[:, 6:358, 1:1217].eq(1).all()
    assert crop[:, 5, 600].tolist() == crop[:, 100, 1217].tolist() == pytest.approx([0.485, 0.456, 0.406])


@given(sides, sides, st.sampled_from(["stretch", "letterbox"]))
def test_fit_round_trips_smooth_frame(height, width, fit_mode):
    y, x = np.meshgrid(np.linspace(60, 200, height), np.linspace(60, 200, width), indexing="ij")
    frame = np.stack([x, y, (x + y) / 2], axis=-1).astype(np.uint8)
    fit = Fit.of((height, width), wm.Constraints(size=(150, 170), fit=fit_mode, patch=16))
    fitted = fit.apply(frame)
    assert fitted.shape == (160, 176, 3)
    restored = fit.invert(as_floats(torch.tensor(fitted))[None], (height, width))[0].movedim(0, -1) * 255
    assert np.abs(restored.numpy() - frame)[1:-1, 1:-1].max() < 2


def test_fit_invert_matches_resize():
    frame = np.random.default_rng(0).integers(256, size=(60, 90, 3), dtype=np.uint8)
    tensor = Fit((60, 90), (60, 90)).invert(as_floats(torch.tensor(frame))[None], (25, 40))[0].movedim(0, -1) * 255
    assert np.abs(tensor.numpy() - resize(frame, (25, 40))).max() <= 1


@pytest.mark.parametrize(
    ("constraints", "context", "steps"),
    [
        ({}, [1, 4, 7, 10], 3),
        ({"context": 9, "spacing": 1}, list(range(2, 11)), 9),
        ({"context": 3, "context_multiple": 2}, [7, 10], 3),
    ],
)
def test_select_frames_follows_constraints(constraints, context, steps):
    selection = select_frames([1, 4, 7, 10], 19, wm.Constraints(**constraints))
    assert (list(selection.context), selection.steps, selection.future[-1]) == (context, steps, 19)


@pytest.mark.parametrize("constraints", [{"spacing": 2}, {"max_steps": 2}])
def test_select_frames_rejects_unreachable_target(constraints):
    with pytest.raises(wm.UserError, match="ahead"):
        select_frames([1, 4, 7, 10], 19, wm.Constraints(**constraints))


def test_resize_positions_preserves_leading_axes():
    table = torch.arange(2.0)[:, None, None, None] * 100 + torch.arange(2.0)[:, None] + torch.zeros(2, 3, 2, 1)
    resized = resize_positions(table, (5, 4))
    assert resized.shape == (2, 5, 4, 1)
    assert resized[1, 3, :, 0].tolist() == pytest.approx([100, 100.25, 100.75, 101])
