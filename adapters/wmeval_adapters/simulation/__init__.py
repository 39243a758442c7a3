"""Rule-based worlds and a rule-based policy for closed-loop driving."""

import wmeval_sdk as wm


@wm.hookimpl
def wmeval_adapters() -> wm.Entries:
    """Register the kinematic worlds and the IDM policy."""
    return {
        "kinematic": (f"{__name__}.world:KinematicWorld", "World: a bicycle model in replayed traffic."),
        "kinematic-idm": (f"{__name__}.world:ReactiveWorld", "World: a bicycle model in reactive traffic."),
        "idm": (f"{__name__}.policy:IdmPolicy", "Baseline: follows its lane, and obeys lights and signs."),
    }
