"""Open-loop planning: trajectory accuracy, the nuScenes protocols and long horizons."""

import wmeval_sdk as wm


@wm.hookimpl
def wmeval_metrics() -> wm.Entries:
    """Register the trajectory, collision and behaviour metrics."""
    return {
        "ade": (f"{__name__}.accuracy:Ade", "Mean distance from the ground truth."),
        "fde": (f"{__name__}.accuracy:Fde", "Distance from the ground truth at the horizon."),
        "argoverse": (f"{__name__}.accuracy:Argoverse", "minADE, minFDE, miss rate and Brier, as in Argoverse."),
        "nuscenes": (f"{__name__}.accuracy:NuScenes", "minADE, minFDE and miss rate, as in nuScenes prediction."),
        "dtw": (f"{__name__}.accuracy:Dtw", "Squared distance after banded dynamic time warping."),
        "heading_error": (f"{__name__}.accuracy:HeadingError", "Angle from the ground-truth direction of travel."),
        "exact": (f"{__name__}.protocols:Exact", "nuScenes planning with exact oriented boxes."),
        "uniad": (f"{__name__}.protocols:UniAD", "nuScenes planning as UniAD scores it."),
        "stp3": (f"{__name__}.protocols:STP3", "nuScenes planning as ST-P3 scores it."),
        "vad": (f"{__name__}.protocols:VAD", "nuScenes planning as VAD scores it."),
        "sparsedrive": (f"{__name__}.protocols:SparseDrive", "nuScenes planning as SparseDrive scores it."),
        "smoothness": (f"{__name__}.behaviour:Smoothness", "RMS acceleration, jerk and yaw rate of a plan."),
        "comfort_rate": (f"{__name__}.behaviour:ComfortRate", "Percentage of plans within comfort bounds."),
        "expert_similarity": (f"{__name__}.behaviour:ExpertSimilarity", "Embedding cosine of plan and recording."),
        "expert_indistinguishability": (
            f"{__name__}.indistinguishability:ExpertIndistinguishability",
            "Accuracy of a classifier of plans and recordings; 50% is ideal.",
        ),
    }


@wm.hookimpl
def wmeval_extractors() -> wm.Entries:
    """Register the default behaviour encoder."""
    return {"kinematic": (f"{__name__}.behaviour:KinematicEncoder", "Behaviour encoder: speed and acceleration.")}


@wm.hookimpl
def wmeval_datasets() -> wm.Entries:
    """Register the dataset of driving scenes."""
    return {
        "scenes": ("wmeval_plugins.driving.datasets:Scenes", "CommonRoad, nuScenes, Argoverse 2, npz, JSON or CSV.")
    }


@wm.hookimpl
def wmeval_tasks() -> wm.Entries:
    """Register the open-loop tasks."""
    return {
        "trajectory": (f"{__name__}.tasks:Trajectory", "A plan compared with the recorded trajectory."),
        "nuscenes-planning": (f"{__name__}.tasks:NuScenesPlanning", "Six waypoints among the recorded agents."),
    }


@wm.hookimpl
def wmeval_recipes() -> wm.Entries:
    """Register the open-loop recipes."""
    return {
        "trajectory": (f"{__name__}.recipes:trajectory", "ADE, FDE, best of K modes, DTW, heading and smoothness."),
        "nuscenes-planning": (f"{__name__}.recipes:nuscenes_planning", "L2 and collision rate under five protocols."),
        "long-horizon-planning": (
            f"{__name__}.recipes:long_horizon_planning",
            "Displacement, comfort and expert similarity over 8 s.",
        ),
    }
