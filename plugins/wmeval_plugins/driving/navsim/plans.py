"""Conversion of a planner's or a file's plans to the paths that the controller tracks."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.motion import TIME_TOLERANCE, infer_yaw, prepend_start, resample, resize_channels, to_frame
from wmeval_plugins.driving.navsim.dataset import NavsimSample
from wmeval_plugins.driving.navsim.observations import build_observation
from wmeval_plugins.driving.navsim.scene import AXLE_TO_CENTRE, PLAN_TIMES, STEP_TIMES, NavsimScene, translate_forward
from wmeval_plugins.driving.predictions import SavedPlans, check_start, select_most_likely_mode, validate_plans
from wmeval_plugins.driving.tasks import PlanInputTask
from wmeval_sdk.arrays import Array

type _Scenes = Mapping[NavsimSample, NavsimScene]


def _stack_start_states(scenes: _Scenes) -> Array:
    return np.array([scene.start for scene in scenes.values()])


class PlanSource:
    """The plans of a run's model, which is a planner or saved predictions.

    Args:
        task: The task, whose options describe saved predictions.
        job: The run.
        frames: The frames that need a plan.
    """

    def __init__(
        self, task: PlanInputTask, job: wm.Job[wm.PlannerAdapter | SavedPlans], frames: Sequence[NavsimSample]
    ) -> None:
        self._task, self._job = task, job
        self._source_times, self._axle_offset = PLAN_TIMES, AXLE_TO_CENTRE
        self._predict: Callable[[_Scenes, list[str]], wm.Plans]
        if isinstance(job.model, SavedPlans):
            self._predict = functools.partial(self._read_saved_plans, job.model)
            self._source_times = job.model.resolve_times(PLAN_TIMES, task.prediction_interval)
            if frames[0].recorded is None:  # a submission has rear-axle poses; all other plans have box centres
                self._axle_offset = 0.0
        else:
            self._predict = functools.partial(self._call_planner, job.model)
        self._times = self._source_times[self._source_times > TIME_TOLERANCE]

    def _read_saved_plans(self, saved: SavedPlans, scenes: _Scenes, ids: list[str]) -> wm.Plans:
        origin = translate_forward(_stack_start_states(scenes), self._axle_offset)
        return saved.get_plans(ids, origin, self._source_times, self._times, self._task.frame, self._task.offsets)

    def _call_planner(self, planner: wm.PlannerAdapter, scenes: _Scenes, ids: list[str]) -> wm.Plans:
        output = planner.plan(build_observation(scenes, list(map(self._job.seed_of, ids)), planner), PLAN_TIMES.copy())
        return validate_plans(output, ids, len(PLAN_TIMES), f"The planner {planner.name}")

    def predict(self, scenes: _Scenes) -> wm.Plans:
        """Return the validated plans for `scenes`, in the map's frame."""
        ids = [frame.token for frame in scenes]
        plans = self._predict(scenes, ids)
        if self._task.check_frame:
            check_start(plans.poses[:, :, 0], self._times[0], _stack_start_states(scenes), ids)
        return plans

    def to_paths(self, plans: wm.Plans, scenes: _Scenes) -> dict[NavsimSample, Array]:
        """Convert the most likely mode of each plan to rear-axle poses (41, 3) in the ego's frame."""
        poses = resize_channels(to_frame(select_most_likely_mode(plans), _stack_start_states(scenes)[:, None]), 3)
        poses, times = prepend_start(poses, self._times, np.array([self._axle_offset, 0, 0]))
        paths = resample(translate_forward(infer_yaw(poses, times), -self._axle_offset), times, STEP_TIMES)
        return dict(zip(scenes, paths, strict=True))
