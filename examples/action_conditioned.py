"""Train a small action-conditioned network, and evaluate its rollouts against copying the last frame.

For your own data, replace `dataset` with `wm.dataset("lerobot", root=PATH)`.
"""

import torch

import wmeval_sdk as wm


def simulate_episode(frame_count=17):
    """Return a square that each action (dy, dx) moves, as frames (T, 3, 32, 32) and actions (T, 2)."""
    frame = torch.full((3, 32, 32), 0.2)
    frame[:, 12:20, 12:20] = torch.rand(3, 1, 1) / 2 + 0.5
    actions = torch.randint(-1, 2, (frame_count, 2))
    positions = actions.cumsum(0) - actions
    return {"frames": torch.stack([frame.roll(p.tolist(), (1, 2)) for p in positions]), "actions": actions.float()}


class Dynamics(torch.nn.Module):
    """Predicts a 3x3 kernel from the action, and applies it to the frame."""

    def __init__(self):
        super().__init__()
        self.kernel = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 9))

    def forward(self, frames, actions):
        neighbours = torch.nn.functional.pad(frames, (1, 1, 1, 1), "circular").unfold(2, 3, 1).unfold(3, 3, 1)
        return torch.einsum("bchwk,bk->bchw", neighbours.flatten(-2), self.kernel(actions).softmax(1))


class DynamicsAdapter(wm.PixelAdapter):
    constraints = wm.Constraints(context=1, max_steps=1, conditions=("actions",))

    def __init__(self, network):
        self.network = network

    def forecast(self, past, steps):  # one step at a time: wmeval rolls it out
        return self.network(past.frames[:, -1], past.conditions["actions"][:, 0])[:, None]


torch.manual_seed(0)
network = Dynamics()
optimizer = torch.optim.Adam(network.parameters(), 0.02)
for _ in range(120):
    frames, actions = simulate_episode().values()
    loss = torch.nn.functional.mse_loss(network(frames[:-1], actions[:-1]), frames[1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

dataset = wm.dataset("torch", dataset=[simulate_episode() for _ in range(10)], frames_key="frames")
task = wm.task("video-prediction", frames=8, clip_stride=4)
recipe = wm.Recipe(dataset=dataset, task=task, metrics=["psnr", "ssim", "delta_psnr"])
comparison = wm.compare(wm.evaluate(recipe, DynamicsAdapter(network)), wm.evaluate(recipe, "copy-last"))
print(comparison)
