"""The report's pictures of a NAVSIM sample."""

import numpy as np
import torch

import wmeval_sdk as wm
from wmeval_plugins.driving import visualization
from wmeval_plugins.driving.episodes import get_episode
from wmeval_plugins.driving.motion import from_frame
from wmeval_plugins.driving.navsim.dataset import NavsimSample
from wmeval_plugins.driving.navsim.observations import build_road_map
from wmeval_plugins.driving.navsim.scene import AXLE_TO_CENTRE, DT, STEP_COUNT, NavsimScene, translate_forward
from wmeval_plugins.driving.navsim.simulator import track_paths
from wmeval_sdk.arrays import Array


def draw_sample(frame: NavsimSample, scene: NavsimScene, path: Array) -> wm.Picture:
    """Draw `path` (41, 3) and the reference at 0, 2 and 4 s. The ego's box is at the simulated state."""
    reference, name = (scene.reference, "PDM-Closed") if scene.human is None else (scene.human, "the recorded drive")
    assert reference is not None
    simulated = track_paths(*(torch.from_numpy(np.array([values], np.float64)) for values in (scene.start, path)))[
        0
    ].numpy()
    plan, simulated, reference = (
        translate_forward(from_frame(poses, scene.start), AXLE_TO_CENTRE) for poses in (path, simulated, reference)
    )
    lines = [
        *visualization.sketch_line("truth", np.vstack([plan[:1], reference])),
        *visualization.sketch_line("prediction", plan),
    ]
    road = get_episode(frame.recorded).get_road_map() if frame.recorded else build_road_map(scene)
    agents, panels = scene.agents, {}
    for step in (0, STEP_COUNT // 2, STEP_COUNT):
        subject = [*visualization.sketch_boxes("ego", simulated[step, None], np.array([scene.ego_size])), *lines]
        caption = f"plan and {name}, at {step * DT:g} s"
        panels[caption] = visualization.sketch_scene(road, agents.states[:, step], agents.sizes, subject)
    return panels
