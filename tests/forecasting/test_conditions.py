"""Actions, states and prompts in `feature-forecast` and its exports."""

import json

import numpy as np
import pytest
import torch

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import Clip, ClipDataset
from wmeval_plugins.forecasting.examples import PatchColour
from wmeval_sdk.media import ArrayVideo

NAMES = ("actions", "context_actions", "context_states", "prompt")
OPTIONS = {"task.encoder": PatchColour(), "task.short_side": None}


def write_episode(directory, name, seed, action_width=1):
    """Write a video whose brightness changes by each action."""
    actions = np.random.default_rng(seed).integers(-4, 5, (22, action_width))
    states = 128 + np.concatenate([[0], actions[:-1, 0].cumsum()])
    np.save(directory / f"{name}.npy", np.broadcast_to(states[:, None, None, None], (22, 14, 21, 3)).astype(np.uint8))
    np.save(directory / f"{name}.actions.npy", actions)
    np.save(directory / f"{name}.states.npy", states[:, None])
    (directory / f"{name}.txt").write_text(f"prompt {name}")
    return actions, states


class Integrator:
    def __init__(self, conditions=NAMES, **constraints):
        self.constraints, self._received = wm.Constraints(conditions=conditions, **constraints), {}

    def integrate(self, past):
        for index, forecast_id in enumerate(past.ids):
            self._received[forecast_id] = {name: values[index] for name, values in past.conditions.items()}
        return past.conditions["actions"].sum(2).cumsum(1) / 255


class LatentIntegrator(Integrator, wm.LatentAdapter):
    def forecast(self, past, steps):
        return past.latents[:, -1] + self.integrate(past)[:, -1, None, None, None]


class PixelIntegrator(Integrator, wm.PixelAdapter):
    def forecast(self, past, steps):
        return past.frames[:, -1:] + self.integrate(past)[..., None, None, None]


@pytest.mark.parametrize("model", [LatentIntegrator(), PixelIntegrator(), PixelIntegrator(max_steps=2)])
def test_model_that_integrates_its_actions_is_exact(tmp_path, model):
    actions, states = write_episode(tmp_path, "a", 0)
    write_episode(tmp_path, "b", 1)
    result = wm.evaluate(wm.recipe("feature-forecast", data=tmp_path, options=OPTIONS), model)
    assert [result[f"{h}/feature_distance/l1"].value for h in ("short", "mid")] == pytest.approx([0, 0], abs=1e-6)
    received = model._received["a/20/short"]
    assert received["actions"].tolist() == [actions[17:20, 0].tolist()]
    assert received["context_actions"].tolist() == actions[8:17].reshape(3, 3).tolist()
    assert received["context_states"][:, 0].tolist() == states[8:18:3].tolist()
    assert received["prompt"] == "prompt a"


def test_export_contains_conditions(tmp_path, wmeval):
    (tmp_path / "data").mkdir()
    actions, states = write_episode(tmp_path / "data", "a", 0)
    wmeval("export", "feature-forecast", "--data", tmp_path / "data", "--out", tmp_path / "export")
    forecasts = json.loads((tmp_path / "export/manifest.json").read_text())["forecasts"]
    (forecast,) = (forecast for forecast in forecasts if forecast["id"] == "a/19/mid")
    arrays = np.load(tmp_path / "export" / forecast["arrays"])
    assert forecast["conditions"] == {"prompt": "prompt a"}
    assert arrays["actions"].tolist() == actions[10:19].reshape(3, 3).tolist()
    assert arrays["context_actions"].tolist() == actions[1:10].reshape(3, 3).tolist()
    assert arrays["context_states"][:, 0].tolist() == states[1:11:3].tolist()


def test_context_actions_before_the_first_frame_are_rejected(tmp_path):
    write_episode(tmp_path, "a", 0)
    with pytest.raises(wm.UserError, match=r"task\.window"):
        wm.evaluate(wm.recipe("feature-forecast", data=tmp_path, options=OPTIONS), LatentIntegrator(context=6))


def test_actions_of_different_widths_are_rejected(tmp_path):
    write_episode(tmp_path, "a", 0)
    write_episode(tmp_path, "b", 1, action_width=2)
    with pytest.raises(wm.UserError, match=r"several shapes: \(1, 3\) for a, \(1, 6\) for b"):
        wm.evaluate(wm.recipe("feature-forecast", data=tmp_path, options=OPTIONS), LatentIntegrator())


def test_uneven_stride_is_rejected_with_a_remedy_that_works():
    class ActionClip(Clip):
        def read_condition(self, name):
            return np.zeros((40, 1), np.float32)

    class Videos(ClipDataset):
        def episodes(self):
            yield ActionClip("a", video=ArrayVideo(np.zeros((40, 7, 7, 3), np.uint8), rate=24.0))

    def evaluate(**options):
        task = wm.task("features", encoder=PatchColour(), short_side=None, **options)
        recipe = wm.Recipe(dataset=Videos(), task=task, metrics=["feature_distance"])
        return wm.evaluate(recipe, LatentIntegrator(("actions",)))

    with pytest.raises(wm.UserError, match=r"task\.frame_rate"):
        evaluate()
    assert evaluate(frame_rate=None).coverage["scored"] == 21


@pytest.mark.parametrize(("name", "reader"), [("v30_video", "footage"), ("v21_image", "lerobot")])
def test_lerobot_cameras_form_episodes_with_their_actions(shared, name, reader):
    expected, model = np.load(shared / f"oracles/lerobot/{name}.npz"), LatentIntegrator()
    dataset = wm.dataset(reader, root=shared / "oracles/lerobot" / name)
    task = wm.task("features", encoder=PatchColour(), short_side=None)
    result = wm.evaluate(wm.Recipe(dataset=dataset, task=task, metrics=["feature_distance"]), model)
    assert {row["episode"] for row in result.rows()} == {f"episode_{index:06}" for index in range(3)}
    assert result.coverage["scored"] == 2 * (60 - 3 * 13)
    actions = expected["action"][expected["episode_index"] == 1]
    for camera in ("top", "wrist"):
        received = model._received[f"episode_000001/observation.images.{camera}/15/mid"]
        assert torch.equal(received["actions"].cpu(), torch.tensor(actions[9:15]).reshape(3, -1))
