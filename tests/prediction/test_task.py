"""Clips, conditions, rollouts, several futures and controllability."""

import itertools
import json
import random

import attrs
import numpy as np
import pytest
import torch

import wmeval_sdk as wm
from tests.prediction import squares
from tests.prediction.squares import Roll, build_recipe, compute_psnr, make_episodes
from tests.sdk.test_processes import flatten_scores, get_launcher, list_work_units, run_to_completion
from wmeval_plugins.video.distances import frechet_distance
from wmeval_sdk.media import Video, read_image
from wmeval_sdk.testing import check_metric

ALL_CONDITIONS = ("actions", "context_actions", "context_states", "prompt")


class MeanColour(wm.Extractor):
    def load(self, runtime):
        return lambda frames: frames[..., :12, :12].float().mean((2, 3))


class Patches(wm.Encoder):
    patch = 28

    def load(self, runtime):
        return lambda frames: torch.nn.functional.avg_pool2d(frames, 28).movedim(1, -1)


def test_clips_have_strided_frames_and_all_skipped_actions():
    episodes, model = make_episodes(2, 12), Roll(context=2, conditions=ALL_CONDITIONS)
    recipe = build_recipe(["psnr"], episodes, context_frames=3, frames=2, frame_stride=2, clip_stride=3)
    result = wm.evaluate(recipe, model)
    assert [call["id"] for call in model._calls] == ["0/000000", "0/000003", "1/000000", "1/000003"]
    call, episode = model._calls[3], episodes[1]  # the frames 3, 5, 7 and then 9, 11
    assert call["batch_size"] == 4 and call["prompt"] == "push 1"
    np.testing.assert_array_equal(call["context"], episode["frames"][[5, 7]])
    np.testing.assert_array_equal(call["actions"], episode["actions"][7:11].reshape(2, 4))
    np.testing.assert_array_equal(call["context_actions"], episode["actions"][5:7].reshape(1, 4))
    np.testing.assert_array_equal(call["context_states"], episode["states"][[5, 7]])
    assert result["psnr/identical_frames"].value == 8 and (result["psnr"].n, result["psnr"].episodes) == (4, 2)


def test_copy_last_curve_matches_direct_calculation_and_short_episode_is_skipped():
    episodes = [*make_episodes(), *make_episodes(1, 4)]
    result = wm.evaluate(build_recipe(["psnr"], episodes, clip_stride=1), "copy-last")
    expected = [compute_psnr(e["frames"][s], e["frames"][s + 1 : s + 5]) for e in episodes[:3] for s in range(5)]
    assert [result[f"psnr/frame_{t}"].value for t in range(1, 5)] == pytest.approx(np.mean(expected, 0))
    assert "psnr/best" not in result and sum(result.coverage["skipped"].values()) == 1


def test_overlapping_clips_decode_and_encode_each_real_frame_once():
    decoded_indices, encoded_counts = [], []

    @attrs.frozen(eq=False)
    class CountingVideo(Video):
        frame_array: np.ndarray

        def __len__(self):
            return len(self.frame_array)

        def decoders(self, indices):
            decoded_indices.extend(indices)
            return (lambda index=index: self.frame_array[index] for index in indices)

    class CountingPatches(Patches):
        def load(self, runtime):
            encode = super().load(runtime)
            return lambda frames: (encoded_counts.append(len(frames)), encode(frames))[1]

    class OneVideo(wm.Dataset):
        def episodes(self):
            from wmeval_plugins.video.dataset import VideoEpisode

            yield VideoEpisode("a", CountingVideo(frames))

    frames = make_episodes(1)[0]["frames"]
    recipe = build_recipe([wm.metric("feature_error", encoder=CountingPatches(), distance="l1")], clip_stride=1)
    result = wm.evaluate(attrs.evolve(recipe, dataset=OneVideo()), "copy-last")
    assert decoded_indices == list(range(9)) and sum(encoded_counts) == 5 * 4 + 8
    resized = torch.nn.functional.interpolate(torch.from_numpy(frames).movedim(-1, 1) / 255, 224, mode="bilinear")
    features = torch.nn.functional.avg_pool2d(resized, 28)
    expected = np.mean([(features[s] - features[s + 1 : s + 5]).abs().mean() for s in range(5)])
    assert result["feature_error"].value == pytest.approx(expected, rel=1e-4)


def test_rollout_continues_generated_frames_with_state_and_new_seeds():
    (episode,), model = make_episodes(1), Roll(noise=9, max_steps=2, context=3, conditions=ALL_CONDITIONS)
    result = wm.evaluate(build_recipe(["psnr"], [episode], context_frames=3, frames=5), model)
    assert [call["call_count"] for call in model._calls] == [1, 2, 3]
    assert len({call["seed"] for call in model._calls}) == 3
    video = np.concatenate([episode["frames"][:3], *(call["output"] for call in model._calls)])
    states = np.concatenate([episode["states"][:3], np.full((5, 2), np.nan)])
    for offset, call in zip((0, 2, 4), model._calls, strict=True):
        np.testing.assert_array_equal(call["context"], video[offset : offset + 3])
        np.testing.assert_array_equal(call["actions"], episode["actions"][:7][offset + 2 : offset + 4])
        np.testing.assert_array_equal(call["context_actions"], episode["actions"][offset : offset + 2])
        np.testing.assert_array_equal(call["context_states"], states[offset : offset + 3])
    assert result["psnr"].value == pytest.approx(compute_psnr(video[3:], episode["frames"][3:8]).mean()) != 100


def test_best_of_k_diversity_and_set_distance_match_independent_calculation():
    episodes, model = make_episodes(), Roll(noise=25)
    metrics = ["psnr", "diversity", wm.metric("frechet_distance", extractor=MeanColour())]
    result = wm.evaluate(build_recipe([*metrics, wm.metric("feature_error", encoder=Patches())], sample_count=5), model)
    futures = np.array([call["output"] for call in model._calls]).reshape(3, 5, 4, 32, 32, 3)
    real = np.array([episode["frames"][1:5] for episode in episodes])
    scores = compute_psnr(futures, real[:, None]).mean(2)
    assert result["psnr"].value == pytest.approx(scores.mean())
    assert result["psnr/best"].value == pytest.approx(scores.max(1).mean()) != result["psnr"].value
    assert result["feature_error/best"].value < result["feature_error"].value
    pairs = itertools.combinations(futures.swapaxes(0, 1) / 255, 2)
    squared_differences = np.mean([np.square(a - b).mean((2, 3, 4)) for a, b in pairs], 0)
    assert result["diversity"].value == pytest.approx(np.sqrt(squared_differences).mean())
    colours = (videos[..., :12, :12, :].mean((-3, -2)).reshape(-1, 3) for videos in (futures, real))
    assert result["frechet_distance/mean-colour"].value == pytest.approx(frechet_distance(*colours), rel=1e-4)
    single_model = Roll(noise=25)
    wm.evaluate(build_recipe(["psnr"]), single_model)
    assert [call["seed"] for call in single_model._calls] == [call["seed"] for call in model._calls[::5]]


def test_set_distance_interval_counts_episodes_and_not_clips():
    metric = wm.metric("frechet_distance", extractor=MeanColour())
    score = wm.evaluate(build_recipe([metric], clip_stride=1), "copy-last")["frechet_distance/mean-colour"]
    assert score.low is None and "one has 3" in score.reason


def test_delta_psnr_substitutes_actions_of_another_episode():
    episodes, model = make_episodes(), Roll(noise=5)
    result = wm.evaluate(build_recipe(["delta_psnr"]), model)
    differences = []
    for episode, substituted, factual in zip(episodes, model._calls[:3], model._calls[3:], strict=True):
        assert (substituted["id"], substituted["seed"]) == (factual["id"], factual["seed"])
        windows = [e["actions"][s : s + 4].tolist() for e in episodes if e is not episode for s in range(5)]
        assert substituted["actions"].tolist() in windows
        scores = [compute_psnr(call["output"], episode["frames"][1:5]) for call in (factual, substituted)]
        differences.append(scores[0] - scores[1])
    assert result["delta_psnr"].value == pytest.approx(np.mean(differences)) and np.mean(differences) > 5


def test_delta_psnr_is_zero_for_model_that_ignores_actions_and_seeds():
    class Noisy(wm.PixelAdapter):
        constraints = wm.Constraints(conditions=("actions",), max_steps=3)

        def forecast(self, past, steps):
            noise = torch.rand(len(past.ids), steps, 3, 32, 32) * np.random.rand() * random.random()
            return past.frames * noise.to(past.frames.device)

    for model in (Noisy(), "copy-last"):
        assert wm.evaluate(build_recipe(["delta_psnr"], sample_count=2), model)["delta_psnr"].value == 0


def test_saved_run_replays_rollouts_futures_and_counterfactuals(tmp_path):
    recipe = build_recipe(["psnr", "delta_psnr", "diversity"], sample_count=3)
    live = wm.evaluate(recipe, Roll(noise=9, max_steps=3), out=tmp_path / "run", save_predictions=True)
    replayed = wm.evaluate(recipe, predictions=tmp_path / "run")
    assert flatten_scores(replayed.to_json()) == flatten_scores(live.to_json())
    assert live["diversity"].value > 0 < live["delta_psnr"].value


def test_resumed_and_two_rank_runs_match_single_run(tmp_path):
    recipe = squares.build_stochastic_recipe()
    expected = flatten_scores(wm.evaluate(recipe, squares.NoisyRoll(), out=tmp_path).to_json())
    for file in [*sorted(list_work_units(tmp_path))[1::2], tmp_path / "result.json"]:
        file.unlink()
    model = squares.NoisyRoll()
    assert flatten_scores(wm.evaluate(recipe, model, out=tmp_path).to_json()) == pytest.approx(expected)
    assert 0 < len(model._calls) < 18 * 16 * 2 * 2
    arguments = ["run", f"{squares.__file__}:build_stochastic_recipe", "--model", f"{squares.__file__}:NoisyRoll"]
    document = run_to_completion([*get_launcher(2), "-m", "wmeval_sdk", *arguments, "--json"])
    assert flatten_scores(document) == pytest.approx(expected)


class LatentRoll(wm.LatentAdapter):
    def __init__(self, max_steps=None, joint=False):
        self.constraints = wm.Constraints(max_steps=max_steps, joint=joint, conditions=("actions",))

    def encode(self, frames):
        return frames.movedim(1, -1)

    def forecast(self, past, steps):
        assert past.conditions["actions"].shape[1] == steps <= (self.constraints.max_steps or steps)
        last = self.encode(past.frames[:, -1]) if self.constraints.joint else past.latents[:, -1]
        shifts = past.conditions["actions"].sum(1).int().tolist()
        return torch.stack([latents.roll(shift, (0, 1)) for latents, shift in zip(last, shifts, strict=True)]) + 0.1


@pytest.mark.parametrize(
    ("options", "expected"), [({}, [0.1] * 4), ({"joint": True}, [0.1] * 4), ({"max_steps": 3}, [0.1, 0.1, 0.1, 0.2])]
)
def test_latent_model_is_scored_in_its_feature_space(options, expected):
    recipe = build_recipe([wm.metric("feature_error", encoder=Patches(), distance="l1")], sample_count=2)
    result = wm.evaluate(recipe, LatentRoll(**options))
    assert [result[f"feature_error/frame_{t}"].value for t in range(1, 5)] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(wm.UserError, match="encoder"):
        wm.compare(result, wm.evaluate(recipe, "copy-last"))


def test_latent_and_pixel_copies_of_last_frame_score_equally():
    class LatentCopy(wm.LatentAdapter):
        def forecast(self, past, steps):
            return past.latents[:, -1]

    recipe = build_recipe([wm.metric("feature_error", encoder=Patches())], clip_stride=2)
    comparison = wm.compare(wm.evaluate(recipe, "copy-last"), wm.evaluate(recipe, LatentCopy()))
    assert comparison["feature_error"].value == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize(
    ("recipe", "model", "message"),
    [
        (build_recipe(["psnr"]), Roll(context=2), r'"task\.context_frames": 2'),
        (build_recipe(["psnr"]), Roll(conditions=("reward",)), "declares the condition 'reward'"),
        (build_recipe(["psnr"], frames=9), Roll(), "shorter than a clip of 10 frames"),
        (build_recipe(["psnr"]), LatentRoll(), "no frames for psnr"),
        (build_recipe(["feature_error"]), LatentRoll(2, joint=True), r'"task\.frames": 2'),
        (build_recipe(["diversity"]), Roll(), "needs several futures"),
        (build_recipe(["flow_magnitude"], sample_count=2), Roll(), "reads one future"),
        (build_recipe(["delta_psnr"], make_episodes(1)), Roll(), "of another episode"),
    ],
)
def test_invalid_setup_is_rejected(recipe, model, message):
    with pytest.raises(wm.UserError, match=message):
        wm.evaluate(recipe, model)


@pytest.fixture
def episode_directory(tmp_path):
    (tmp_path / "data").mkdir()
    for index, episode in enumerate(make_episodes()):
        np.save(tmp_path / "data" / f"e{index}.npy", episode["frames"])
        np.save(tmp_path / "data" / f"e{index}.actions.npy", episode["actions"])
        (tmp_path / "data" / f"e{index}.txt").write_text(episode["prompt"])
    return tmp_path / "data"


def predict_from_export(export_directory, output_directory):
    """Apply the exact dynamics to each exported forecast, and darken future k by k levels."""
    forecasts = json.loads((export_directory / "manifest.json").read_text())["forecasts"]
    for forecast in forecasts:
        frame, arrays = (
            read_image(export_directory / forecast["context"][-1]),
            np.load(export_directory / forecast["arrays"]),
        )
        for prefix in ("", "counterfactual_"):
            for index, name in enumerate(forecast.get(f"{prefix}predictions", ())):
                shifts = arrays[f"{prefix}actions"].cumsum(0).astype(int)
                (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
                np.save(output_directory / name, [np.roll(frame, tuple(shift), (0, 1)) - index for shift in shifts])
    return forecasts


def test_export_round_trips_with_several_futures(episode_directory, tmp_path, wmeval):
    arguments = ["video-prediction", "--data", episode_directory, "--set", "task.frames=4"]
    sample_count = ["--set", "task.sample_count=2"]
    wmeval("export", *arguments, *sample_count, "--out", tmp_path / "export")
    assert predict_from_export(tmp_path / "export", tmp_path / "output")[1]["conditions"]["prompt"] == "push 1"
    command = ["run", *arguments, "--predictions", tmp_path / "output", "--metrics", "psnr,delta_psnr"]
    scores = wmeval.json(*command, *sample_count)["scores"]
    assert scores["psnr/best"]["value"] == 100 and scores["delta_psnr"]["value"] > 20
    assert scores["psnr"]["value"] == pytest.approx(50 + 10 * np.log10(255))
    assert "task.sample_count=2" in wmeval.error(*command)


def test_saved_predictions_of_ambiguous_length_or_shape_are_rejected():
    clips = {f"{index}/000000": episode["frames"][:5] for index, episode in enumerate(make_episodes())}
    with pytest.raises(wm.UserError, match=r'"task\.generated_context_frames": 1'):
        wm.evaluate(build_recipe(["psnr"]), predictions=clips)
    recipe = build_recipe(["psnr"], generated_context_frames=1)
    assert wm.evaluate(recipe, predictions=clips)["psnr"].value == 100
    for edit, message in (
        (lambda clip: clip[:4], r'"task\.frames": 3'),
        (lambda clip: np.concatenate([clip, clip], 2), "aspect ratios differ"),
        (lambda clip: clip // 200, "scaled twice"),
    ):
        with pytest.raises(wm.UserError, match=message):
            wm.evaluate(recipe, predictions={name: edit(clip) for name, clip in clips.items()})


def test_video_quality_passes_conditions_rolls_out_and_exports(episode_directory, tmp_path, wmeval):
    recipe, model = wm.recipe("video-quality", data=episode_directory, metrics=["psnr"]), Roll(max_steps=3)
    assert wm.evaluate(recipe, model)["psnr/identical_frames"].value == 3 * 3
    assert wm.evaluate(recipe.with_options({"task.frames": 7}), model)["psnr/identical_frames"].value == 3 * 7
    arguments = ["video-quality", "--data", episode_directory, "--set", "task.context_frames=2"]
    wmeval("export", *arguments, "--out", tmp_path / "export")
    predict_from_export(tmp_path / "export", tmp_path / "output")
    options = {"task.context_frames": 2, "task.generated_context_frames": 0}
    result = wm.evaluate(recipe.with_options(options), predictions=tmp_path / "output")
    assert result["psnr/identical_frames"].value == 3 * 7


def test_prediction_metrics_pass_plugin_checks():
    for metric in ("delta_psnr", "diversity", wm.metric("feature_error", encoder=Patches())):
        check_metric(metric)


def test_encoder_weights_name_an_option_that_exists(tmp_path):
    recipe = build_recipe(["feature_error"])
    (weights,) = recipe.metrics[0].required_weights()
    (local,) = recipe.with_options({weights.option: tmp_path / "local.safetensors"}).metrics[0].required_weights()
    assert local.name == "local.safetensors"
