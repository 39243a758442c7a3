"""Train a small dynamics model on recorded tracks, and evaluate a policy with it as the world.

    python examples/learned_dynamics.py DATA

DATA is anything that the dataset `scenes` reads, such as a directory of CommonRoad files.
"""

import sys

import numpy as np
import torch

import wmeval_sdk as wm

DT = 0.1
WHEELBASE_FRACTION = 0.6
"""The wheelbase over the vehicle's length, as in the closed loop."""


def load_transitions(data):
    """Return the features (N, 3) and the motion (N, 4) of each recorded step of a moving vehicle.

    A recording has no control inputs, so the action is inferred from the changes of speed and yaw.
    """
    inputs, motions = [], []
    for episode in wm.dataset("scenes", root=data).episodes():
        tracks = episode.scene(with_map=False).tracks
        states, change = tracks.states[:, :-1], np.diff(tracks.states, axis=1)
        yaw, speed = states[..., 2], states[..., 3]
        longitudinal = change[..., 0] * np.cos(yaw) + change[..., 1] * np.sin(yaw)
        lateral = change[..., 1] * np.cos(yaw) - change[..., 0] * np.sin(yaw)
        yaw_change = np.angle(np.exp(1j * change[..., 2]))
        steering = np.arctan2(WHEELBASE_FRACTION * tracks.sizes[:, :1] * yaw_change, speed * DT)
        is_usable = np.isfinite(change).all(-1) & np.isclose(np.diff(tracks.times), DT) & (speed > 0.5)
        inputs.append(
            build_features(speed, change[..., 3] / DT, steering, WHEELBASE_FRACTION * tracks.sizes[:, :1])[is_usable]
        )
        motions.append(np.stack([longitudinal, lateral, yaw_change, change[..., 3]], axis=-1)[is_usable])
    return np.concatenate(inputs), np.concatenate(motions)


def build_features(speed, acceleration, steering, wheelbase):
    return np.stack([speed, acceleration, speed * np.tan(steering) / wheelbase], axis=-1)


class Dynamics(torch.nn.Module):
    """Maps speed and action to one step's change of x, y, yaw and speed, in the vehicle's coordinate frame."""

    def __init__(self, inputs, motions):
        super().__init__()
        self.register_buffer("input_scale", inputs.square().mean(0).sqrt().clamp(min=1e-3))
        self.register_buffer("motion_scale", motions.square().mean(0).sqrt().clamp(min=1e-3))
        self.linear = torch.nn.Linear(3, 4, bias=False)
        self.residual = torch.nn.Sequential(torch.nn.Linear(3, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))

    def forward(self, inputs):
        scaled = inputs / self.input_scale
        return (self.linear(scaled) + 0.1 * self.residual(scaled)) * self.motion_scale


def train(data, step_count=400):
    torch.manual_seed(0)
    inputs, motions = (torch.as_tensor(array, dtype=torch.float32) for array in load_transitions(data))
    if not len(inputs):
        raise SystemExit(f"{data} has no moving vehicle with a recorded yaw and speed, at steps of {DT} s.")
    network = Dynamics(inputs, motions)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for _ in range(step_count):
        batch = torch.randint(len(inputs), (512,))
        loss = ((network(inputs[batch]) - motions[batch]) / network.motion_scale).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return network


class LearnedDynamics(wm.WorldAdapter):
    """Moves the ego by the network. Its state is the ego's (B, 4), so it needs no `start` or `decode`."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def step(self, state, action, observation):
        if not np.isclose(action.dt, DT):
            raise wm.UserError(f"The network was trained on steps of {DT} s. Set task.interval={DT}.")
        x, y, yaw, speed = state.T
        inputs = build_features(speed, action.acceleration, action.steering, action.wheelbase)
        motion = self.network(torch.as_tensor(inputs).to(self.network.input_scale))
        # Map coordinates stay in float64: in float32, UTM positions are accurate only to 0.5 m.
        longitudinal, lateral, yaw_change, speed_change = motion.double().cpu().numpy().T
        cos, sin = np.cos(yaw), np.sin(yaw)
        next_state = (
            x + longitudinal * cos - lateral * sin,
            y + longitudinal * sin + lateral * cos,
            yaw + yaw_change,
            np.maximum(speed + speed_change, 0),
        )
        return np.stack(next_state, axis=-1)


def main(data):
    learned = LearnedDynamics(train(data))
    keys = ("success", "collision_free", "collision_free/log", "progress", "comfort", "overall", "drift/final")
    print(" " * 38, *keys, sep="  ")
    results = []
    for policy in ("idm", "constant-velocity"):
        recipe = wm.recipe("closed-loop", data=data, options={"task.policy": policy})
        for world in ("kinematic", "kinematic-idm", learned):
            result = wm.evaluate(recipe, world, progress=False)
            scores = result.scalars()
            cells = (f"{scores[key]:.2f}".rjust(len(key)) if key in scores else "n/a".rjust(len(key)) for key in keys)
            print(result.model.ljust(38), *cells, sep="  ")
            results.append(result)
    return results


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    main(sys.argv[1])
