"""Saved videos in the layouts that generators write: each gives the clean score, or an error whose remedy does."""

import av
import numpy as np
import pytest
import torch
from PIL import Image

import wmeval_sdk as wm
from wmeval_sdk.media import ArrayVideo


def make_video(seed=0, frame_count=12, size=(32, 48)):
    """Return uint8 (T, H, W, 3): a smooth random texture that moves one pixel a frame."""
    noise = np.random.default_rng(seed).integers(20, 236, (size[0] // 4, size[1] // 4, 3), np.uint8)
    image = np.asarray(Image.fromarray(noise).resize(size[::-1], Image.Resampling.BILINEAR))
    return np.stack([np.roll(image, index, 1) for index in range(frame_count)])


REAL = make_video()
GENERATED = REAL + 5
PSNR = pytest.approx(20 * np.log10(255 / 5))


class Colors(wm.Extractor):
    def load(self, runtime):
        return lambda frames: frames.float().mean((2, 3))


class NeverLoaded(wm.Extractor):
    def load(self, runtime):
        raise AssertionError("a network loaded before the input was rejected")


def evaluate(real, generated=None, *, metrics=("psnr",), model=None, image_set=None, **task_options):
    real, generated = ({"v": side} if isinstance(side, np.ndarray | ArrayVideo) else side for side in (real, generated))
    options = {f"task.{name}": value for name, value in task_options.items()} | {"dataset.image_set": image_set}
    recipe = wm.recipe("video-quality", data=real, metrics=list(metrics), options=options)
    return wm.evaluate(recipe, model, predictions=generated, progress=False)


def compute_psnr(real, generated, **options):
    return evaluate(real, generated, **options)["psnr"].value


def get_error(real, generated=None, **options):
    with pytest.raises(wm.UserError) as raised:
        evaluate(real, generated, metrics=["psnr", wm.metric("frechet_distance", extractor=NeverLoaded())], **options)
    return str(raised.value)


def format_option(name, value):
    return wm.format_setting(f"task.{name}", value)


def write_frames(directory, frames, template="{}"):
    directory.mkdir(parents=True, exist_ok=True)
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / f"{template.format(index)}.png")
    return directory


def write_video(path, frames, fps=10, times=None, crf=0):
    with av.open(path, "w") as container:
        size = {"height": frames.shape[1], "width": frames.shape[2]}
        stream = container.add_stream("libx264rgb", fps, {"crf": str(crf)}, pix_fmt="rgb24", **size)
        for time, image in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_gif(path, frames, delay=100):
    first, *others = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=others, duration=delay)
    return path


def to_grey(frames):
    """A GIF's palette represents grey frames exactly."""
    return frames[..., :1].repeat(3, -1)


@pytest.mark.parametrize(
    ("real", "generated", "options", "remedy"),
    [
        (REAL, GENERATED[4:], {}, {"context_frames": 4, "generated_context_frames": 0}),
        (REAL, GENERATED[4:], {"context_frames": 4}, {"generated_context_frames": 0}),
        (REAL, GENERATED[4:], {"context_frames": 4, "frames": 3}, {"generated_context_frames": 0}),
        (REAL[3:], GENERATED, {}, {"generated_context_frames": 3}),
        (REAL, GENERATED[:5], {}, {"frames": 5}),
        (REAL, np.concatenate([REAL[:2], GENERATED[2:]]), {}, {"context_frames": 2}),
        (REAL, np.concatenate([REAL[:3], GENERATED[3:]]), {"context_frames": 1}, {"context_frames": 3}),
        (REAL, np.concatenate([REAL, GENERATED], 2), {}, {"generated_crop": (0, 48, 32, 48)}),
        (REAL, np.concatenate([REAL, REAL, GENERATED], 1), {}, {"generated_crop": (64, 0, 32, 48)}),
        (REAL, np.pad(GENERATED, [(0, 0), (2, 2), (2, 2), (0, 0)]), {}, {"generated_crop": (2, 2, 32, 48)}),
        (ArrayVideo(REAL, 30), ArrayVideo(GENERATED, 10), {}, {"generated_fps": 30}),
        (REAL, GENERATED / 255, {"value_range": "0..255"}, {"value_range": "0..1"}),
    ],
)
def test_ambiguous_pair_is_rejected_with_working_remedy(real, generated, options, remedy):
    message = get_error(real, generated, **options)
    assert all(format_option(name, value) in message for name, value in remedy.items())
    assert compute_psnr(real, generated, **options | remedy) == PSNR


def test_other_aspect_ratio_requires_size():
    real, generated = np.full((6, 30, 50, 3), 100, np.uint8), np.full((6, 20, 20, 3), 105, np.uint8)
    assert format_option("size", (20, 20)) in get_error(real, generated)
    assert compute_psnr(real, generated, size=(20, 20)) == PSNR


def test_unpaired_metrics_accept_any_length_and_aspect_ratio():
    result = evaluate(REAL, make_video(1, 5, (20, 20)), metrics=[wm.metric("frechet_distance", extractor=Colors())])
    assert result["frechet_distance/colors/n_generated"].value == 5


def test_crop_outside_frame_is_rejected():
    assert "exceeds a frame of 32x48" in get_error(REAL, GENERATED, generated_crop=(0, 48, 32, 48))


def test_macroblock_size_is_resized_back():
    real = make_video(size=(36, 48))
    stretched = np.stack([Image.fromarray(frame).resize((48, 48), Image.Resampling.BICUBIC) for frame in real + 5])
    restored = np.stack([Image.fromarray(frame).resize((48, 36), Image.Resampling.BILINEAR) for frame in stretched])
    assert compute_psnr(real, stretched) == compute_psnr(real, restored)


@pytest.mark.parametrize(
    ("real", "generated", "options"),
    [
        (ArrayVideo(REAL, 30), ArrayVideo(GENERATED[::3], 10), {}),
        (ArrayVideo(REAL, 29.97), ArrayVideo(GENERATED[:9:3], 10), {}),
        (ArrayVideo(REAL, 25), ArrayVideo(GENERATED[[0, 3, 5, 8, 10]], 10), {}),
        (ArrayVideo(REAL[::2], 5), ArrayVideo(GENERATED, 10), {}),
        (ArrayVideo(REAL, 30), ArrayVideo(GENERATED[::3], 10), {"context_frames": 1}),
        (ArrayVideo(REAL, 30), ArrayVideo(GENERATED[4::3], 10), {"context_frames": 4, "generated_context_frames": 0}),
        (ArrayVideo(REAL, 30), GENERATED[::2], {"generated_fps": 15}),
    ],
)
def test_pair_with_two_frame_rates_is_aligned_in_time(real, generated, options):
    assert compute_psnr(real, generated, **options) == PSNR


def test_variable_frame_rate_is_aligned_in_time(tmp_path):
    stored_indices, shown_indices = [0, 1, 2, 6, 7], [0, 1, 2, 2, 2, 2, 6, 7]
    generated = write_video(tmp_path / "v.mp4", GENERATED[stored_indices], times=stored_indices)
    assert compute_psnr(ArrayVideo(REAL[shown_indices], 10), generated) == PSNR


@pytest.mark.parametrize("indices", [[0, 1, 1, 1, 2, 3], [0] * 6, [0, 0, 1, 1, 1, 1]])
def test_repeated_gif_frames_are_expanded(tmp_path, indices):
    real = {"paused": to_grey(REAL[indices]), "moving": to_grey(REAL[:6])}
    for name, frames in real.items():
        write_gif(tmp_path / f"{name}.gif", frames + 5)
    result = evaluate(real, tmp_path)
    assert (result["psnr"].value, result["psnr/frame_6"].n) == (PSNR, 2)


def test_single_gifs_are_aligned(tmp_path):
    still, real = to_grey(REAL[[0] * 12]), to_grey(make_video(frame_count=24))
    assert evaluate(still, write_gif(tmp_path / "v.gif", still + 5))["psnr/frame_12"].value == PSNR
    assert compute_psnr(ArrayVideo(real, 24), write_gif(tmp_path / "v.gif", real[::3] + 5, 125)) == PSNR


def test_identical_videos_and_predictable_frames_are_scored():
    assert evaluate(REAL, REAL, metrics=["ssim"])["ssim"].value == pytest.approx(1)
    frozen = evaluate(REAL[[0, 0, 0, 1, 2]], REAL[[0] * 5], context_frames=1)
    assert frozen["psnr/identical_frames"].value == 2
    almost_exact = np.concatenate([REAL[:-1], GENERATED[-1:]])
    assert format_option("generated_context_frames", 0) in get_error(REAL, almost_exact)
    assert evaluate(REAL, almost_exact, generated_context_frames=0)["psnr/identical_frames"].value == 11


def test_compressed_context_is_detected(tmp_path):
    generated = write_video(tmp_path / "v.mp4", np.concatenate([REAL[:3], make_video(1)[3:]]), crf=12)
    assert format_option("context_frames", 3) in get_error(REAL, generated)


def test_two_encodings_of_one_video_are_scored(tmp_path):
    real = write_video(tmp_path / "real.mp4", REAL)
    generated = write_video(tmp_path / "v.mp4", np.concatenate([REAL[:1], REAL[1:] + 1]))
    assert evaluate(real, generated)["psnr/identical_frames"].value == 1


@pytest.mark.parametrize("black", [REAL / 255 / 255, (REAL / 255).astype(np.uint8)])
def test_frames_scaled_twice_are_rejected(black):
    assert "task.value_range" in get_error(REAL, black)
    assert "dataset.value_range" in get_error(black, REAL)
    assert "task.value_range" in get_error({"other": REAL}, black)


def test_one_video_scaled_twice_is_rejected_but_one_black_failure_is_scored():
    real = {"a": REAL, "b": REAL}
    assert "videos b are black" in get_error(real, {"a": GENERATED, "b": REAL / 255 / 255})
    assert evaluate(real, {"a": GENERATED, "b": 0 * REAL})["psnr"].n == 2


def test_all_problems_are_reported_together(tmp_path):
    (tmp_path / "cut.mp4").write_bytes(b"\0\0\0\x18ftyp")
    generated = {"short": GENERATED[:5], "wide": np.tile(GENERATED, (1, 1, 2, 1)), "cut": tmp_path / "cut.mp4"}
    message = get_error(dict.fromkeys(generated, REAL), generated)
    assert all(text in message for text in ("3 problems", "'short'", "'wide'", "cut.mp4 is truncated"))
    assert "2 problems" in get_error(write_frames(tmp_path / "empty", []), REAL * 2.0)


def test_previews_on_both_sides_are_ignored_and_named(tmp_path):
    write_video(write_frames(tmp_path / "generated/v", GENERATED) / "video.mp4", REAL)
    write_frames(tmp_path / "real", REAL[:1], "sheet")
    write_video(tmp_path / "real/v.mp4", REAL)
    result = evaluate(tmp_path / "real", {"v": GENERATED})
    assert result["psnr"].value == PSNR and "sheet.png" in " ".join(result.warnings())
    result = evaluate(tmp_path / "real", tmp_path / "generated")
    assert result["psnr"].value == PSNR and "video.mp4" in " ".join(result.warnings())


def test_flat_clips_pair_with_directories(tmp_path):
    for seed in range(3):
        write_frames(tmp_path / f"real/drive_{seed}", make_video(seed))
        write_frames(tmp_path / "generated", make_video(seed) + 5, f"drive_{seed}_{{:04}}")
    result = evaluate(tmp_path / "real", tmp_path / "generated", context_frames=1)
    assert (result["psnr"].value, result["psnr"].n) == (PSNR, 3)


def test_unrelated_images_are_scored_as_set_and_frames_as_video(tmp_path):
    def count_vectors(real, generated, **options):
        result = evaluate(real, generated, metrics=[wm.metric("frechet_distance", extractor=Colors())], **options)
        return [result[f"frechet_distance/colors/n_{side}"].value for side in ("reference", "generated")]

    images = [make_video(seed, 1, (32, 32 + seed % 2 * 16))[0] for seed in range(45)]
    real, generated = write_frames(tmp_path / "a", images[:20]), write_frames(tmp_path / "b", images[20:], "s{}")
    (real / "7.png").rename(real / "700.png")
    assert count_vectors(real, generated) == [20, 25]
    assert "dataset.image_set" in get_error(real, generated, context_frames=1)
    real, generated = (write_frames(tmp_path / str(seed), make_video(seed, 20)) for seed in range(2))
    assert count_vectors(real, generated) == [16, 16]
    assert count_vectors(real, generated, image_set=True) == [20, 20]


class Brighter(wm.PixelAdapter):
    """Continues `make_video` 5 levels too bright, edits its input, and reuses its output buffer."""

    def __init__(self, max_steps=None, conditions=()):
        self.constraints = wm.Constraints(context=2, max_steps=max_steps, conditions=conditions)
        self._buffer = torch.zeros(1, 10, 3, 32, 48)

    def forecast(self, past, steps):
        frames = torch.stack([past.frames[:, -1].roll(step + 1, -1) for step in range(steps)], 1) + 5 / 255
        past.frames.zero_()
        return self._buffer[:, :steps].copy_(frames)


def test_model_input_and_output_are_copies():
    real = {"a": make_video(0), "b": make_video(1)}
    assert evaluate(real, model=Brighter())["psnr"].value == PSNR
    np.testing.assert_array_equal(real["a"], REAL)


def test_missing_condition_is_rejected():
    assert "actions" in get_error(REAL, model=Brighter(conditions=("actions",)))


def test_compare_requires_equal_scored_lengths_and_sizes():
    live = evaluate(REAL, model=Brighter())
    future_only = evaluate(REAL, REAL[2:] + 10, context_frames=2, generated_context_frames=0)
    assert wm.compare(live, future_only)["psnr"].value == pytest.approx(20 * np.log10(2))
    with pytest.raises(wm.UserError, match="scored frames per video"):
        wm.compare(live, evaluate(REAL, model=Brighter(max_steps=2)))
    with pytest.raises(wm.UserError, match="scored frame size"):
        wm.compare(live, evaluate(REAL, GENERATED[:, ::2, ::2], context_frames=2))
    with pytest.raises(wm.UserError, match="context frames"):
        wm.compare(live, evaluate(REAL, GENERATED, context_frames=3))
    distance = wm.metric("frechet_distance", extractor=Colors())
    large, small = (evaluate(REAL, {"w": video}, metrics=[distance]) for video in (REAL, REAL[:, ::2, ::2]))
    assert wm.compare(large, small)["frechet_distance/colors"].value is not None
