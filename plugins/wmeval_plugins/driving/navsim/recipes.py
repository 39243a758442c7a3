"""The NAVSIM recipe."""

import wmeval_sdk as wm


def navsim() -> wm.Recipe:
    """Build the recipe that runs whichever of `pdms`, `epdms` and `scene_pdm` applies to the data."""
    return wm.Recipe(
        name="navsim",
        about="4 s plans, tracked by NAVSIM's controller through replayed traffic.",
        dataset="navsim-cache",
        task="navsim",
        metrics=["pdms", "epdms", "scene_pdm"],
        optional=["pdms", "epdms", "scene_pdm"],
        baselines=["constant-velocity"],
    )


def navsim_two_stage() -> wm.Recipe:
    """Build the recipe of NAVSIM v2's leaderboard."""
    return wm.Recipe(
        name="navsim-two-stage",
        about="4 s plans in reactive traffic, in original scenes and in the synthetic ones that follow them.",
        dataset="navsim-two-stage-cache",
        task="navsim-two-stage",
        metrics=[wm.metric("two_stage_epdms", name="epdms")],
        baselines=["constant-velocity"],
    )
