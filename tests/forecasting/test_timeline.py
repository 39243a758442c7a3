import json
from fractions import Fraction

import av
import numpy as np
import pytest

import wmeval_sdk as wm
from wmeval_plugins.forecasting.examples import PatchColour

LEVELS_PER_SECOND = 120


def save_fade(path, rate, ticks):
    """Write a lossless video whose grey level is proportional to time, so that `l1` of copy-last measures the lag."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", rate=rate, width=14, height=14, pix_fmt="bgr0")
        for tick in ticks:
            frame = av.VideoFrame.from_ndarray(
                np.full((14, 14, 3), tick * LEVELS_PER_SECOND // rate, np.uint8), "rgb24"
            )
            frame.pts, frame.time_base = tick, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def build_recipe(root, **options):
    options = {"task.encoder": PatchColour(), "task.short_side": None} | options
    return wm.recipe("feature-forecast", data=root, options=options)


def get_lags(result):
    return [result[f"{name}/feature_distance/l1"].value * 255 / LEVELS_PER_SECOND for name in ("short", "mid")]


@pytest.mark.parametrize(
    ("rate", "ticks", "expected_lags", "expected_count"),
    [
        (15, range(30), [0.2, 0.6], 11),
        (60, range(120), [0.2, 0.6], 11),
        (10, range(20), [0.2, 0.6], 7),
        (24, range(48), [5 / 24, 14 / 24], 11),
        (60, [*range(0, 60, 4), *range(60, 120)], [0.2, 0.6], 11),
    ],
)
def test_horizons_are_times_at_any_stated_frame_rate(tmp_path, rate, ticks, expected_lags, expected_count):
    save_fade(tmp_path / "fade.mkv", rate, ticks)
    result = wm.evaluate(build_recipe(tmp_path), "copy-last")
    assert get_lags(result) == pytest.approx(expected_lags, abs=1e-5)
    assert result.coverage == {"listed": expected_count, "scored": expected_count, "skipped": {}}


def test_window_that_needs_a_dropped_frame_is_skipped(tmp_path):
    save_fade(tmp_path / "fade.mkv", 15, [tick for tick in range(30) if tick != 22])
    result = wm.evaluate(build_recipe(tmp_path), "copy-last")
    assert get_lags(result) == pytest.approx([0.2, 0.6], abs=1e-5)
    assert result.coverage["skipped"] == {"a frame of the window is missing": 2}  # the targets 25 and 28


def test_frame_rate_too_low_for_the_horizons_is_rejected_with_working_remedies(tmp_path):
    save_fade(tmp_path / "fade.mkv", 12, range(24))
    with pytest.raises(wm.UserError, match=r'12 fps.*"task.frame_rate": 12.0.*250 ms.*"task.frame_rate": None'):
        wm.evaluate(build_recipe(tmp_path), "copy-last")
    for rate in (12.0, None):
        result = wm.evaluate(build_recipe(tmp_path, **{"task.frame_rate": rate}), "copy-last")
        assert get_lags(result) == pytest.approx([0.25, 0.75], abs=1e-5)


def test_export_without_video_frames_is_scored_only_by_index(tmp_path, wmeval):
    save_fade(tmp_path / "data/fade.mkv", 30, range(39))
    output_directory = tmp_path / "export"
    wmeval(
        "export",
        "feature-forecast",
        "--data",
        tmp_path / "data",
        "--out",
        output_directory,
        "--set=task.frame_rate=none",
    )
    manifest = json.loads((output_directory / "manifest.json").read_text())
    for item in manifest["forecasts"]:
        level = 4 * item.pop("video_frames")[-1]
        (output_directory / item["prediction"]).parent.mkdir(parents=True, exist_ok=True)
        np.save(output_directory / f"{item['prediction']}.npy", np.full((item["steps"], 14, 14, 3), level, np.uint8))
    (output_directory / "manifest.json").write_text(json.dumps(manifest))
    layout = {"task.axes": "THWC"}
    with pytest.raises(wm.UserError, match="another context for fade/38/short"):
        wm.evaluate(build_recipe(tmp_path / "data", **layout), predictions=output_directory)
    result = wm.evaluate(
        build_recipe(tmp_path / "data", **layout, **{"task.frame_rate": None}), predictions=output_directory
    )
    assert get_lags(result) == pytest.approx([0.1, 0.3], abs=1e-5)
