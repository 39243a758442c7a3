"""Training crops: their pixels against Pillow, and the reuse of decoded frames."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance

import wmeval_sdk as wm
from tests.forecasting import layouts
from wmeval_plugins.forecasting import augmentation
from wmeval_plugins.forecasting.clips import VOID, Clip
from wmeval_plugins.forecasting.crops import POOL_SIZE, CropSampler
from wmeval_plugins.forecasting.frame_geometry import GeometryPolicy
from wmeval_plugins.forecasting.uploads import upload_arrays
from wmeval_sdk.media import ArrayVideo


@pytest.mark.parametrize("seed", range(6))
def test_render_crops_matches_pillow(seed):
    view, rng, device = layouts.render_view(seed, 0, (96, 160)), np.random.default_rng(seed), wm.Runtime().device
    crop = augmentation.sample_scaled_crop(view.labels, (48, 80), (48, 48), rng)
    source = upload_arrays([view.frame], device), upload_arrays([view.labels], device), crop
    frames, labels = (tensor[0].cpu().numpy() for tensor in augmentation.render_crops([source], (48, 48), VOID))

    def crop_with_pillow(image, resample, fill_value):
        resized = Image.fromarray(image[crop.rows, crop.columns]).resize(crop.size[::-1], resample)
        padded = np.full((48, 48, *image.shape[2:]), fill_value)
        padded[: crop.size[0], : crop.size[1]] = np.asarray(resized)[:, :: -1 if crop.is_mirrored else 1]
        return padded

    expected = crop_with_pillow(view.frame, Image.Resampling.BILINEAR, 0)
    np.testing.assert_allclose(255 * frames.transpose(1, 2, 0), expected, atol=1.01)
    # The two may round a sample that lies on the border of two pixels differently.
    assert np.mean(labels != crop_with_pillow(view.labels, Image.Resampling.NEAREST, VOID)) < 0.005


@pytest.mark.parametrize("factors", [(1.1, 1, 1), (1, 0.5, 1), (1, 1, 1.5), (0.9, 1.4, 0.6)])
def test_jitter_colours_matches_pillow(factors):
    image = Image.fromarray(frame := layouts.render_view(0, 0, (48, 80)).frame)
    for enhancer, factor in zip(
        (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), factors, strict=True
    ):
        image = enhancer(image).enhance(factor)
    actual = augmentation.jitter_colours(torch.tensor(frame).movedim(-1, 0)[None] / 255, torch.tensor([factors]))
    # Pillow truncates to 8 bits after each of the three steps.
    np.testing.assert_allclose(255 * actual[0].movedim(0, -1), image, atol=3)


def list_crops(crop_count, indices):
    """Return the frame index and the parameters of each crop, and the number of frames that were decoded."""
    clip, decoded = Clip("a", video=ArrayVideo(np.zeros((3000, 4, 8, 3), np.uint8))), []
    sampler = CropSampler(
        frames=[(clip, index) for index in range(3000)],
        crop_count=crop_count,
        geometry_policy=GeometryPolicy(constraints=wm.Constraints(), generates_pixels=False, patch=1, short_side=None),
        max_crop_size=(2, 2),
        read_ground_truth=lambda _, index, size: decoded.append(index) or np.full(size, index, np.float32),
        void_value=0,
        jitters_colours=False,
        jitters_scale=False,
        derive_seed=len,
    )
    sources = sampler.iterate_sources(indices, torch.device("cpu"))
    return [(int(values[0, 0, 0]), crop) for _, values, crop in sources], len(decoded)


def test_long_training_decodes_a_frame_for_ten_crops():
    crops, decode_count = list_crops(20_000, range(20_000))
    assert 2 * decode_count / len(crops) < 0.25  # a frame and its labels
    assert len({frame_index for frame_index, _ in crops}) == decode_count
    assert len({frame_index for frame_index, _ in crops[5000 : 5000 + POOL_SIZE]}) == POOL_SIZE
    # A resumed rank gets the same crops.
    indices = [index for index in range(19_000, 20_000) if index % POOL_SIZE % 3 == 1]
    assert list_crops(20_000, indices)[0] == [crops[index] for index in indices]


def test_short_training_draws_a_new_frame_for_each_crop():
    assert len({frame_index for frame_index, _ in list_crops(600, range(600))[0]}) == 600
