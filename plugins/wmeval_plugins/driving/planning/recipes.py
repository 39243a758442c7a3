"""The open-loop recipes."""

import wmeval_sdk as wm

_BASELINES = ("constant-velocity", "log-replay")


def trajectory() -> wm.Recipe:
    """Build the recipe for displacement in both benchmarks' conventions, DTW, heading and smoothness."""
    return wm.Recipe(
        dataset="scenes",
        task="trajectory",
        metrics=["ade", "fde", "argoverse", "nuscenes", "dtw", "heading_error", "smoothness"],
        baselines=_BASELINES,
    )


def nuscenes_planning() -> wm.Recipe:
    """Build the recipe for L2 and collision rate under five protocols."""
    return wm.Recipe(
        dataset=wm.dataset("scenes", frame="y-forward", interval=0.5),
        task="nuscenes-planning",
        metrics=["exact", "uniad", "stp3", "vad", "sparsedrive"],
        baselines=_BASELINES,
        about="The protocols differ in averaging, geometry and obstacles: compare a number only within its protocol.",
    )


def long_horizon_planning() -> wm.Recipe:
    """Build the recipe for displacement, comfort and expert similarity over 8 s."""
    return wm.Recipe(
        dataset="scenes",
        task=wm.task("trajectory", horizon=8, interval=0.5, encoder="kinematic"),
        metrics=["ade", "fde", "comfort_rate", "expert_similarity"],
        baselines=_BASELINES,
        about="Open loop over 8 s. This is not NAVSIM's score, which the recipe navsim gives.",
    )
