"""Camera-based driving evaluation: traffic light recognition, and action following in generated video."""

import wmeval_sdk as wm


@wm.hookimpl
def wmeval_datasets() -> wm.Entries:
    """Register the datasets."""
    return {
        "commanded-drives": (f"{__name__}.action_dataset:CommandedDrives", "Commanded paths, cameras and real videos."),
        "signals": (f"{__name__}.signal_dataset:Signals", "Labelled traffic lights, tagged by conditions."),
    }


@wm.hookimpl
def wmeval_tasks() -> wm.Entries:
    """Register the tasks."""
    return {
        "action-following": (
            f"{__name__}.action_task:ActionFollowing",
            "Estimates the path driven in generated video.",
        ),
        "signal-recognition": (f"{__name__}.signal_task:SignalRecognition", "Classifies each traffic light's signal."),
    }


@wm.hookimpl
def wmeval_extractors() -> wm.Entries:
    """Register the ego-motion extractor."""
    return {"road-plane": (f"{__name__}.ego_motion:RoadPlane", "Ego-motion in metres, from the road plane.")}


@wm.hookimpl
def wmeval_metrics() -> wm.Entries:
    """Register the metrics."""
    return {
        "path_error": (f"{__name__}.action_metrics:PathError", "Final displacement error over path length."),
        "readable_steps": (f"{__name__}.action_metrics:ReadableSteps", "Percentage of steps with a motion estimate."),
        "signal_accuracy": (f"{__name__}.signal_metrics:SignalAccuracy", "Signal accuracy, overall and by subset."),
        "signal_confusion": (f"{__name__}.signal_metrics:SignalConfusion", "The confusion matrix of signals."),
    }


@wm.hookimpl
def wmeval_recipes() -> wm.Entries:
    """Register the recipes."""
    return {
        "action-following": (
            f"{__name__}.recipes:build_action_following",
            "Agreement of generated video with a commanded path.",
        ),
        "signal-recognition": (
            f"{__name__}.recipes:build_signal_recognition",
            "Traffic light classification, overall and by condition.",
        ),
    }
