import numpy as np
import pytest
import torch

import wmeval_sdk as wm
from wmeval_sdk.geometry import generate_frames, generate_pixels, select_conditions


class RepeatingModel(wm.PixelAdapter):
    """Repeats the last context frame into one reused buffer."""

    constraints = wm.Constraints(size=(16, 16), fit="letterbox", conditions=("actions", "prompt"))
    optional_conditions = ("prompt",)

    def __init__(self):
        self.buffer = torch.empty(1, 2, 3, 16, 16)

    def forecast(self, past, steps):
        self.past = past
        return self.buffer.copy_(past.frames[:, -1:])


def test_generate_pixels_fits_seeds_copies_and_restores():
    model = RepeatingModel()
    job = wm.Job(dataset=None, model=model, metrics=(), samples=(), runtime=wm.Runtime("cpu"))
    clips, conditions = np.full((1, 3, 16, 32, 3), 90, np.uint8), [{"actions": np.ones((2, 3)), "weather": "rain"}]
    first = generate_pixels(job, ["a"], clips, 2, future=clips, conditions=conditions)
    assert (model.past.seeds, model.past.future, list(model.past.conditions)) == ([job.seed_of("a")], None, ["actions"])
    assert model.past.frames[0, 0, 0, :, 0].tolist() == pytest.approx([0] * 4 + [90 / 255] * 8 + [0] * 4)
    generate_pixels(job, ["b"], 0 * clips, 2, conditions=conditions)
    np.testing.assert_array_equal(first.restore_video(0, (16, 32)), clips[0, :2])
    torch.testing.assert_close(first.restore_step(-1, (4, 8)), torch.full((1, 3, 4, 8), 90 / 255))


def test_generate_frames_rejects_signed_output_and_clamps_overshoot():
    frames = torch.linspace(0.3, 1, 3 * 16 * 16).view(1, 1, 3, 16, 16)
    with pytest.raises(wm.UserError, match=r"values from -0.4 to 1"):
        generate_frames(RepeatingModel(), wm.Past(ids=["a"], seeds=[0], frames=2 * frames - 1), 2)
    frames[..., 0, 0] = -0.3
    output = generate_frames(RepeatingModel(), wm.Past(ids=["a"], seeds=[0], frames=1.1 * frames), 2)
    assert [value.item() for value in output.aminmax()] == [0, 1]


def test_select_conditions_rejects_only_missing_required_conditions():
    conditions = [{"actions": np.ones(3), "prompt": "a street"}, {"actions": np.zeros(3)}]
    selected = select_conditions(RepeatingModel(), ["a", "b"], conditions)
    assert (selected["prompt"], selected["actions"].tolist()) == (["a street", None], [[1, 1, 1], [0, 0, 0]])
    with pytest.raises(wm.UserError, match=r"'actions', which the data lacks for b \(available: weather\)"):
        select_conditions(RepeatingModel(), ["a", "b"], [conditions[0], {"weather": "rain"}])
