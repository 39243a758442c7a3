import subprocess
import sys
import threading
import tracemalloc
from collections import Counter

import attrs
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import wmeval_sdk as wm
from wmeval_plugins.video.streaming import PAIR, stack_frames, start_extraction
from wmeval_sdk.media import ArrayVideo, Video

CALLS = Counter()


def make_ramp(frame_count, start=0, size=(16, 24)):
    """Return uint8 (T, H, W, 3) in which each frame's level is `start` plus its index."""
    return np.broadcast_to(
        np.arange(start, start + frame_count, dtype=np.uint8)[:, None, None, None], (frame_count, *size, 3)
    )


@attrs.frozen
class Levels(wm.Extractor):
    span: int = 1
    step: int = 1
    source: wm.Extractor | None = None

    def load(self, runtime):
        def extract_levels(frames):
            if isinstance(frames, tuple):
                return torch.cat([extract_levels(side) for side in frames], 1)
            CALLS[self, frames[0].shape[-1]] += len(frames)
            values = torch.cat(frames) if self.source else frames[:, 0, 0, 0].float()
            return values.unfold(0, self.span, self.step)

        return extract_levels


@attrs.frozen
class Boxes(wm.Extractor):
    def load(self, runtime):
        return lambda frames: [{"boxes": np.full((int(frame.max()) % 3, 4), frame.max().item())} for frame in frames]


class Spy(wm.Metric):
    """Records the fields that it receives."""

    def __init__(self, *needs):
        self.needs, self._received = needs, {}

    def options(self):
        return {}

    def measure(self, batch):
        self._received[batch.part, batch.samples[0].id] = [batch[need][0] for need in self.needs]
        return [0]


@attrs.frozen(eq=False)
class RecordingVideo(Video):
    array: np.ndarray
    rate: float | None = None
    _decoded: list = attrs.field(factory=list)

    cacheable = True

    def __len__(self):
        return len(self.array)

    @property
    def fps(self):
        return self.rate

    def decoders(self, positions):
        self._decoded.extend(positions)
        return (lambda index=index: self.array[index].copy() for index in positions)


def evaluate_videos(real, generated, metrics, model=None, out=None, **options):
    recipe = wm.Recipe(
        dataset=wm.dataset("videos", root=real), task=wm.task("video-generation", **options), metrics=metrics
    )
    return wm.evaluate(recipe, model, predictions=generated, out=out)


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 12), st.none() | st.integers(1, 20), st.booleans())
def test_chunked_extraction_equals_unchunked(length, span, step, frames, has_source):
    extractor = Levels(span, min(step, span), Levels() if has_source else None)
    need, runtime = wm.Extracted("generated_frames", extractor, frames=frames), wm.Runtime("cpu")
    videos = {
        "generated": ArrayVideo(make_ramp(length, size=(200, 200))),
        "reference": ArrayVideo(make_ramp(length + 2, 9)),
    }
    unpaired, paired = start_extraction(videos, [(("generated",), need), (PAIR, need)], runtime)().values()
    if len(need.select_frame_indices(length)) < span:
        assert unpaired == paired == []
    else:
        assert torch.equal(unpaired, need.compute(stack_frames(make_ramp(length)), runtime))
        assert torch.equal(
            paired, need.compute((stack_frames(make_ramp(length)), stack_frames(make_ramp(length, 9))), runtime)
        )


def test_frames_are_decoded_and_passed_to_source_once(empty_cache):
    real, generated, source = (
        RecordingVideo(make_ramp(30, 60)),
        RecordingVideo(make_ramp(30, 10)),
        Levels(step=1, span=1),
    )
    needs = [wm.Extracted("generated_frames", Levels(span, 1, source)) for span in (2, 5)]
    CALLS.clear()
    spy = Spy(*needs, wm.Extracted("paired_frames", Levels(source=source)))
    result = evaluate_videos({"a": real}, {"a": generated}, [spy, "flow_consistency", "psnr", "ssim"])
    # Validation reads the first frame too.
    assert list(filter(None, generated._decoded)) == list(filter(None, real._decoded)) == list(range(1, 30))
    assert CALLS[source, 24] == 60
    assert result["psnr/frame_30"].value == pytest.approx(20 * np.log10(255 / 50))


def test_memory_does_not_grow_with_length():
    def measure_peak(length):
        tracemalloc.start()
        evaluate_videos(
            {"a": RecordingVideo(make_ramp(1))},
            {"b": RecordingVideo(frames[:length])},
            [Spy(wm.Extracted("generated_frames", Levels(3)))],
        )
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    frames = np.zeros((400, 128, 128, 3), np.uint8)
    assert measure_peak(400)[0] < measure_peak(200)[0] + 20 * frames[0].nbytes


def test_cached_reference_is_not_decoded_until_key_changes(empty_cache):
    def run_and_inspect(array, frames=None, **options):
        real, spy = (
            RecordingVideo(array),
            Spy(wm.Extracted("generated_frames", Levels(), frames=frames), boxes, "frame_size"),
        )
        result = evaluate_videos({"a": real}, {"b": make_ramp(9, 5)}, [spy, "flow_consistency"], **options)
        return any(real._decoded), repr(spy._received["reference", "a"]), result.scalars()

    boxes = wm.Extracted("generated_frames", Boxes())
    cold, warm = run_and_inspect(make_ramp(9, 2)), run_and_inspect(make_ramp(9, 2))
    assert cold[0] and not warm[0] and cold[1:] == warm[1:]
    assert run_and_inspect(make_ramp(9, 3))[0] and run_and_inspect(make_ramp(9, 2), frames=4)[0]
    assert run_and_inspect(make_ramp(9, 2), context_frames=1)[0] and run_and_inspect(make_ramp(9, 2), size=(20, 20))[0]
    next((empty_cache / "wmeval-v1" / "reference-videos").iterdir()).write_bytes(b"damaged")
    assert run_and_inspect(make_ramp(9, 2))[1:] == cold[1:]


def test_custom_video_class_is_not_cached(empty_cache):
    class Private(Video):
        def __init__(self, frames):
            self._frames = frames

        def __len__(self):
            return len(self._frames)

        def decoders(self, positions):
            return (self._frames[index].copy for index in positions)

    spy = Spy(wm.Extracted("generated_frames", Levels()))
    evaluate_videos(
        {name: Private(make_ramp(1, level)) for level, name in enumerate("abcdef")}, {"z": make_ramp(2)}, [spy]
    )
    assert [spy._received["reference", name][0].item() for name in "abcdef"] == list(range(6))


def test_next_video_decodes_during_scoring():
    decoding, overlapped = [threading.Event() for _ in range(6)], []

    class Signalling(ArrayVideo):
        def decoders(self, positions):
            decoding[self.array[0, 0, 0, 0]].set()
            return super().decoders(positions)

    class BlockingExtractor(wm.Extractor):
        def load(self, runtime):
            def wait(frames):
                overlapped.extend(event.wait(20) for event in decoding[int(frames[0, 0, 0, 0]) + 1 :][:1])
                return np.zeros(len(frames))

            return wait

    generated = [Signalling(make_ramp(2, level)) for level in range(6)]  # more than one work unit
    evaluate_videos({"real": make_ramp(2, 9)}, generated, [Spy(wm.Extracted("generated_frames", BlockingExtractor()))])
    assert overlapped == [True] * 5


def test_compare_accepts_different_generated_names():
    real = {f"real{i}": make_ramp(2, i) for i in range(12)}

    def evaluate_names(names, start, metrics=("psnr",), real=real):
        distance = wm.metric("frechet_distance", extractor=Levels())
        return evaluate_videos(
            real, {name: make_ramp(2, start + i) for i, name in enumerate(names)}, [distance, *metrics]
        )

    near, far = evaluate_names("abcdefghijkl", 1), evaluate_names("mnopqrstuvwx", 100)
    difference = wm.compare(near, far)["frechet_distance/levels"]
    assert difference.value == pytest.approx(1 - 100**2)
    assert difference.verdict == "better" and "unpaired" in difference.reason
    assert wm.compare(evaluate_names(real, 2), far)["frechet_distance/levels"].value == pytest.approx(4 - 100**2)
    first_names, last_names = list(real)[:11], list(real)[1:]
    assert (
        wm.compare(evaluate_names(first_names, 1), evaluate_names(last_names, 1, metrics=()))[
            "frechet_distance/levels"
        ].value
        == 0
    )
    for first, second, cause in [
        (near, evaluate_names("abcdefghijk", 1), "generated videos"),
        (near, evaluate_names("abcdefghijkl", 1, real=real | {"real0": make_ramp(2, 50)}), "real videos"),
        (evaluate_names(first_names, 1), evaluate_names(last_names, 1), "pairs"),
    ]:
        with pytest.raises(wm.UserError, match=cause):
            wm.compare(first, second)


def test_recipe_import_defers_heavy_dependencies():
    code = "import sys, wmeval_sdk as wm; wm.recipe('video-quality'); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torchvision", "transformers", "scipy.linalg", "scipy.optimize"} & set(imported)


def test_batch_fields_contain_complete_videos():
    unpaired, paired = (
        Spy("generated_frames", "frame_size", "frame_count", "fps"),
        Spy("reference_frames", "paired_frames"),
    )
    paired.name = "paired"
    real = {"both": RecordingVideo(make_ramp(7, 50, (40, 60)), 8), "real": make_ramp(5)}
    result = evaluate_videos(
        real, {"both": RecordingVideo(make_ramp(7), 8), "generated": make_ramp(6)}, [unpaired, paired], context_frames=2
    )
    assert unpaired._received.keys() == {("", "both"), ("", "generated"), ("reference", "both"), ("reference", "real")}
    frames, size, count, fps = unpaired._received["reference", "both"]
    assert (frames[:, 0, 0, 0].tolist(), size.tolist(), count, fps) == (list(range(52, 57)), [40, 60], 5, 8)
    ((reference, (first, second)),) = paired._received.values()
    assert (
        torch.equal(reference, frames)
        and torch.equal(first, stack_frames(make_ramp(5, 2)))
        and torch.equal(second, first + 50)
    )
    assert "two sizes" in " ".join(result.warnings())


def test_unpaired_frame_rates_are_reported():
    result = evaluate_videos(
        {"a": RecordingVideo(make_ramp(3), 30)}, {"b": RecordingVideo(make_ramp(3), 8)}, [Spy("fps")]
    )
    assert "(8 fps) than the real ones (30 fps)" in " ".join(result.warnings())


def test_psnr_reports_curve_and_identical_frames():
    generated = {"a": np.concatenate([make_ramp(1), make_ramp(4, 6)]), "b": make_ramp(2, 51), "c": make_ramp(5)}
    result = evaluate_videos({"a": make_ramp(5), "b": make_ramp(2)}, generated, ["psnr"], generated_context_frames=0)
    near, far = 20 * np.log10(255 / 5), 20 * np.log10(255 / 51)
    assert (result["psnr"].value, result["psnr"].n) == (pytest.approx(((100 + 4 * near) / 5 + far) / 2), 2)
    assert [result[f"psnr/frame_{t}"].value for t in (1, 2, 5)] == pytest.approx(
        [(100 + far) / 2, (near + far) / 2, near]
    )
    assert result["psnr/identical_frames"].value == 1
    assert any("missing on the other side" in text and text.endswith(": 1") for text in result.warnings())
    assert result.pictures[0]["sample"] == "b" and result.pictures[0]["panels"].keys() == {"generated", "reference"}
    assert evaluate_videos(make_ramp(5), make_ramp(5), ["psnr"])["psnr"].value == 100
    unpaired = evaluate_videos({"a": make_ramp(5)}, {"b": make_ramp(5)}, ["ssim"])["ssim"]
    assert unpaired.value is None and "relative name" in unpaired.reason


def test_short_videos_are_reported():
    generated = {"still": make_ramp(3), "gone": make_ramp(2), "fine": make_ramp(6)}
    result = evaluate_videos({"real": make_ramp(6)}, generated, ["flow_consistency"], context_frames=2, axes="THWC")
    assert result["flow_consistency"].n == 1 and next(iter(result)) == "flow_consistency"
    assert result.coverage["skipped"] == {"no frame to score": 1}
    notes = " ".join(result.coverage["notes"])
    assert "flow_consistency, which needs 2 frames to score (generated still)" in notes and "(generated gone)" in notes


def test_cli_scores_directories_and_reports_errors(wmeval, tmp_path):
    (tmp_path / "real" / "city" / "a").mkdir(parents=True)
    (tmp_path / "generated" / "city").mkdir(parents=True)
    for index, frame in enumerate(make_ramp(11)):
        Image.fromarray(frame).save(tmp_path / "real" / "city" / "a" / f"{index}.png")
    generated_path = tmp_path / "generated" / "city" / "a.npy"
    np.save(generated_path, make_ramp(11, 5) / 127.5 - 1)
    command = ["run", "video-quality", "--data", tmp_path / "real", "--metrics", "psnr", "--predictions"]
    assert "--set task.value_range" in wmeval.error(*command, tmp_path / "generated")
    command[2:2] = ["--set", "task.value_range=-1..1"]
    for predictions in (generated_path, tmp_path / "generated"):
        assert wmeval.json(*command, predictions)["scores"]["psnr"]["value"] == pytest.approx(20 * np.log10(51))

    command += [tmp_path / "generated", "--out", tmp_path / "run"]
    wmeval(*command)
    assert wm.load(tmp_path / "run").by("folder")["city"]["psnr"].n == 1
    np.save(generated_path, make_ramp(11, 6))
    assert "predictions" in wmeval.error(*command)

    (tmp_path / "generated" / "cut.mp4").write_bytes(b"\0\0\0\x18ftyp")
    assert "cut.mp4 is truncated" in wmeval.error(*command[:-2])
    assert wmeval.json(*command[:-2], "--allow-failures", "0.5")["coverage"]["skipped"] == {"failed": 1}
    Image.new("RGB", (20, 20)).save(tmp_path / "real" / "city" / "a" / "3.png")
    assert "Frame 3 of the reference video is 20x20" in wmeval.error(*command[:-3], generated_path)


def test_pixel_model_receives_only_context():
    class Counting(wm.PixelAdapter):
        constraints = wm.Constraints(context=2, size=(32, 32), fit="letterbox", max_steps=4)

        def forecast(self, past, steps):
            assert past.future is None and past.frames.shape == (1, 2, 3, 32, 32)
            return past.frames[:, -1:] + torch.arange(1, steps + 1)[:, None, None, None] / 255

    for context in (None, 3):
        result = evaluate_videos(make_ramp(9, 20), None, ["psnr"], Counting(), context_frames=context)
        assert result["psnr/identical_frames"].value == 4
    with pytest.raises(wm.UserError, match=r'"task\.context_frames": 2'):
        evaluate_videos(make_ramp(9), None, ["psnr"], Counting(), context_frames=1)


def test_extractor_without_declared_span_is_rejected():
    class Differences(wm.Extractor):
        def load(self, runtime):
            return lambda frames: frames.diff(dim=0)

    with pytest.raises(wm.UserError, match="declares `span`"):
        evaluate_videos(make_ramp(5), make_ramp(5), [Spy(wm.Extracted("generated_frames", Differences()))])


def test_example_runs_and_recipe_round_trips(tmp_path):
    (example,) = type(wm.task("video-generation")).examples(tmp_path)
    result = wm.evaluate(wm.Recipe(dataset=example.dataset, task=example.task, metrics=["ssim"]), example.model)
    assert 0 < result["ssim"].value < 1
    metrics = ["fid", "fvd", "flow_consistency", wm.metric("kernel_distance", extractor="i3d", name="kvd")]
    options = {"task.size": (64, 96), "fid.frames": None, "flow_consistency.flow": "raft"}
    recipe = wm.recipe("video-quality", data=tmp_path, metrics=metrics, options=options)
    recipe.save(tmp_path / "recipe.toml")
    assert wm.recipe(tmp_path / "recipe.toml") == recipe
