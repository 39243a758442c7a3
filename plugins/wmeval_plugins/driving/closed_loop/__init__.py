"""Closed-loop driving: a policy acts, and a world model steps the state."""

import wmeval_sdk as wm

_ADVERSARIAL = "wmeval_plugins.driving.adversarial"


@wm.hookimpl
def wmeval_metrics() -> wm.Entries:
    """Register the closed-loop metrics."""
    return {
        "success": (f"{__name__}.metrics:Success", "Percentage of rollouts that reach the goal collision-free."),
        "collision_free": (f"{__name__}.metrics:CollisionFree", "Percentage of rollouts with no collision."),
        "progress": (f"{__name__}.metrics:Progress", "Percentage of the route that a rollout covers."),
        "comfort": (f"{__name__}.metrics:Comfort", "Percentage of rollouts within comfort bounds."),
        "drift": (f"{__name__}.metrics:Drift", "A world model's distance from the kinematic bicycle."),
        "collision_free_rate": (f"{_ADVERSARIAL}.metrics:CollisionFreeRate", "Adversarial variants survived, by kind."),
        "min_ttc": (f"{_ADVERSARIAL}.metrics:MinTtc", "Minimum time to collision with an adversary, by kind."),
        "on_route": (f"{_ADVERSARIAL}.metrics:OnRoute", "Percentage of adversarial variants driven near the route."),
    }


@wm.hookimpl
def wmeval_datasets() -> wm.Entries:
    """Register the dataset `crossroads`."""
    return {"crossroads": ("wmeval_plugins.driving.synthetic:Crossroads", "Synthetic scenes at a junction.")}


@wm.hookimpl
def wmeval_tasks() -> wm.Entries:
    """Register the closed-loop tasks."""
    return {
        "closed-loop": (f"{__name__}.task:ClosedLoop", "A policy drives in the world that the model steps."),
        "adversarial-safety": (f"{_ADVERSARIAL}.task:AdversarialSafety", "A planner drives past a scripted adversary."),
    }


@wm.hookimpl
def wmeval_recipes() -> wm.Entries:
    """Register the closed-loop recipes."""
    return {
        "closed-loop": (f"{__name__}.recipes:build_recipe", "Success, collisions, progress, comfort and the rules."),
        "demo-closed-loop": (f"{__name__}.recipes:build_demo_recipe", "The closed loop on synthetic scenes."),
        "adversarial-safety": (f"{_ADVERSARIAL}.recipes:build_recipe", "Collisions and TTC in adversarial variants."),
    }
