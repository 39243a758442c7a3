"""The action-following and signal-recognition recipes."""

import wmeval_sdk as wm


def build_action_following() -> wm.Recipe:
    """Compare the path estimated from a generated video with the commanded path."""
    return wm.Recipe(
        dataset="commanded-drives",
        task="action-following",
        metrics=["ade", "fde", "path_error", "dtw", "heading_error", "readable_steps"],
        about="Paths are read from the pixels. Scores under reference/ are the real videos': the reader's own error.",
    )


def build_signal_recognition() -> wm.Recipe:
    """Score traffic light classification, overall and in each tagged subset."""
    return wm.Recipe(dataset="signals", task="signal-recognition", metrics=["signal_accuracy", "signal_confusion"])
