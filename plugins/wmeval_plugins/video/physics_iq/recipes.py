"""The physics-iq recipe."""

import wmeval_sdk as wm


def build_recipe() -> wm.Recipe:
    """Build the recipe of the Physics-IQ scores and their frozen-frame baseline."""
    return wm.Recipe(
        dataset="physics-iq",
        task="physics-iq",
        metrics=["physics_iq", "physics_iq_frozen"],
        about="Scores are relative to a second real take. physics_iq_frozen repeats the last conditioning frame.",
    )
