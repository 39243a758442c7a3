"""The adversarial recipe."""

import wmeval_sdk as wm


def build_recipe() -> wm.Recipe:
    """Build the recipe `adversarial-safety`: collisions and time to collision for each kind of adversary."""
    return wm.Recipe(
        dataset="scenes",
        task="adversarial-safety",
        metrics=["collision_free_rate", "min_ttc", "progress", "on_route"],
        baselines=("constant-velocity", "idm"),
        about="Stopping early or leaving the route also avoids an adversary: read progress and on_route as well.",
    )
