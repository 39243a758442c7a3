"""Episodes in which actions move a square, and models of them."""

import numpy as np
import torch

import wmeval_sdk as wm

SIDE = 32


def render_square(position):
    frame = np.full((SIDE, SIDE, 3), 40, np.uint8)
    frame[8:14, 8:14] = (250, 30, 90)
    return np.roll(frame, tuple(position.astype(int)), (0, 1))


def make_episodes(episode_count=3, frame_count=9):
    random, episodes = np.random.default_rng(0), []
    for index in range(episode_count):
        actions = random.integers(-3, 4, (frame_count, 2)).astype(np.float32)
        states = np.cumsum(actions, 0) - actions
        frames = np.stack(list(map(render_square, states)))
        episodes.append({"frames": frames, "actions": actions, "states": states, "prompt": f"push {index}"})
    return episodes


def build_recipe(metrics, episodes=None, **options):
    dataset = wm.dataset("torch", dataset=episodes or make_episodes(), frames_key="frames")
    return wm.Recipe(dataset=dataset, task=wm.task("video-prediction", **{"frames": 4} | options), metrics=metrics)


class Roll(wm.PixelAdapter):
    """The exact dynamics, plus a seeded offset of up to `noise` levels. It overwrites its input."""

    def __init__(self, noise=0, max_steps=None, context=1, conditions=("actions",)):
        self.noise, self._calls = noise, []
        self.constraints = wm.Constraints(context=context, max_steps=max_steps, conditions=conditions)

    def forecast(self, past, steps):
        conditions = {name: v.cpu().numpy().copy() if torch.is_tensor(v) else v for name, v in past.conditions.items()}
        videos = []
        for index, (seed, state) in enumerate(zip(past.seeds, past.states, strict=True)):
            shifts = conditions["actions"][index].reshape(steps, -1, 2).sum(1).cumsum(0).astype(int)
            video = torch.stack([past.frames[index, -1].roll(shift.tolist(), (1, 2)) for shift in shifts])
            videos.append(video - np.random.default_rng(seed).integers(self.noise + 1) / 255)
            state["call_count"] = state.get("call_count", 0) + 1
            self._calls.append(
                {name: values[index] for name, values in conditions.items()}
                | {"id": past.ids[index], "seed": seed, "batch_size": len(past.ids), **state}
                | {"context": to_frames(past.frames[index]), "output": to_frames(videos[-1])}
            )
        past.frames.zero_()
        past.conditions["actions"].zero_()
        return torch.stack(videos)


def to_frames(frames):
    return (frames * 255).round().clamp(0, 255).byte().movedim(-3, -1).cpu().numpy()


def compute_psnr(first, second):
    mse = np.square(first.astype(float) - second).mean((-3, -2, -1))
    return 10 * np.log10(255**2 / np.maximum(mse, 255**2 * 1e-10))


def build_stochastic_recipe():
    return build_recipe(["psnr", "delta_psnr", "diversity"], make_episodes(6), sample_count=16, frames=2)


class NoisyRoll(Roll):
    def __init__(self):
        super().__init__(noise=9, max_steps=1)
