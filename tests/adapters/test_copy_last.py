import numpy as np
import pytest

import wmeval_sdk as wm

VIDEO = np.broadcast_to(np.arange(0, 60, 10, dtype=np.uint8)[:, None, None, None], (6, 16, 16, 3))


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        ((wm.PixelAdapter,), wm.PixelAdapter),
        ((wm.PixelAdapter, wm.LatentAdapter), wm.LatentAdapter),
        ((wm.LatentAdapter, wm.PixelAdapter, wm.SavedPredictions), wm.PixelAdapter),
        ((wm.ModelAdapter,), wm.LatentAdapter),
    ],
)
def test_copy_last_adapts_to_last_listed_capability(capabilities, expected):
    adapter = wm.adapter("copy-last").adapt_to(capabilities)
    assert isinstance(adapter, expected)
    assert adapter.name == "copy-last"


def test_pixel_copy_last_matches_closed_form_and_replays(tmp_path):
    recipe = wm.recipe("video-quality", data={"fade": VIDEO}, metrics=["psnr"], options={"task.context_frames": 2})
    assert recipe.baselines[0] == "copy-last"
    result = wm.evaluate(recipe, "copy-last", out=tmp_path, save_predictions=True)
    assert result["psnr"].value == pytest.approx(np.mean(20 * np.log10(255 / np.array([10, 20, 30, 40]))))
    assert wm.evaluate(recipe, predictions=tmp_path).scalars() == result.scalars()
