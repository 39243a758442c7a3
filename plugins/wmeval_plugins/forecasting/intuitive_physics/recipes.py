"""The intuitive-physics recipe."""

import wmeval_sdk as wm


def build_intuitive_physics() -> wm.Recipe:
    """Build the recipe for surprise on pairs of possible and impossible videos."""
    return wm.Recipe(
        dataset="physics-pairs",
        task="surprise",
        metrics=["relative_accuracy", "absolute_accuracy", "surprise_auroc", "surprise"],
        baselines=("copy-last", "extrapolate"),
    )
