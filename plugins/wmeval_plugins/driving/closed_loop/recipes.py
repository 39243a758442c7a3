"""The closed-loop recipes."""

import wmeval_sdk as wm
from wmeval_plugins.driving.rules.task import RULE_NAMES

_DRIVING_METRICS = ("success", "collision_free", "progress", "comfort")
_BASELINE_WORLDS = ("kinematic", "kinematic-idm")


def build_recipe() -> wm.Recipe:
    """Build the recipe `closed-loop`: the driving scores, the world model's drift, and every built-in rule."""
    metrics = [*_DRIVING_METRICS, "drift", "overall", *RULE_NAMES]
    return wm.Recipe(dataset="scenes", task="closed-loop", metrics=metrics, baselines=_BASELINE_WORLDS)


def build_demo_recipe() -> wm.Recipe:
    """Build the recipe `demo-closed-loop`: the policy `idm` on synthetic scenes."""
    return wm.Recipe(
        dataset="crossroads",
        task=wm.task("closed-loop", horizon=15),
        metrics=[*_DRIVING_METRICS, "overall", "red_light", "stop_sign"],
        baselines=_BASELINE_WORLDS,
        about="The idm policy on synthetic scenes. The scores say nothing of real roads.",
    )
