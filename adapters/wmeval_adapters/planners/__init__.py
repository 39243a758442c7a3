"""The baseline planners."""

import wmeval_sdk as wm


@wm.hookimpl
def wmeval_adapters() -> wm.Entries:
    """Register the baseline planners."""
    return {
        "constant-velocity": (f"{__name__}.baselines:ConstantVelocity", "Baseline: constant speed and heading."),
        "log-replay": (f"{__name__}.baselines:LogReplay", "Control: replays the recorded future."),
    }
