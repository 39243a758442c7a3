"""NAVSIM's submission file: a pickle of plans by token."""

from pathlib import Path

import wmeval_sdk as wm
from wmeval_plugins.driving.navsim.unpickler import (
    decode_array,
    decode_scalar,
    decode_string,
    load_pickle,
    translate_read_errors,
)
from wmeval_plugins.driving.readers.trajectories import Trajectories, parse_trajectories


def read_submission(path: str | Path, *, with_second_stage: bool = False) -> Trajectories:
    """Read a submission without executing any code from it. Of v2, only the first stage unless `with_second_stage`."""
    path = Path(path).expanduser()
    with translate_read_errors(path, "a NAVSIM submission"), path.open("rb") as file:
        content = load_pickle(file)
        seeds = content.get("first_stage_predictions", content.get("predictions"))
        if isinstance(seeds, dict):  # v1.0 stores the plans of one seed without a list
            seeds = [seeds]
        if not isinstance(seeds, list):
            raise ValueError("it has no dict or list under 'predictions' or 'first_stage_predictions'")
        second_stage = content.get("second_stage_predictions", []) if with_second_stage else []
        if len(seeds) != 1 or len(second_stage) > 1:
            seed_count = max(len(seeds), len(second_stage))
            raise wm.UserError(f"{path} has the plans of {seed_count} seeds, expected 1. Save one file per seed.")
        entries = {
            decode_string(token): {
                "trajectory": decode_array(plan.poses),
                "interval": decode_scalar(plan.trajectory_sampling.interval_length),
            }
            for stage in (*seeds, *second_stage)
            for token, plan in stage.items()
        }
    return parse_trajectories(entries, path)
