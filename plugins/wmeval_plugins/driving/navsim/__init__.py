"""NAVSIM's score: PDMS (v1.1), and EPDMS (v2) in one or two stages. `navsim.score` has the pure functions."""

import wmeval_sdk as wm


@wm.hookimpl
def wmeval_recipes() -> wm.Entries:
    """Register the NAVSIM recipes."""
    return {
        "navsim": (f"{__name__}.recipes:navsim", "PDMS or EPDMS of a metric cache, or their rules on scenes."),
        "navsim-two-stage": (f"{__name__}.recipes:navsim_two_stage", "The two-stage EPDMS of NAVSIM v2's leaderboard."),
    }


@wm.hookimpl
def wmeval_datasets() -> wm.Entries:
    """Register the metric cache datasets."""
    return {
        "navsim-cache": (f"{__name__}.dataset:MetricCache", "A metric cache of NAVSIM, or scenes with lanes."),
        "navsim-two-stage-cache": (f"{__name__}.two_stage.dataset:TwoStageCache", "A v2 cache, in groups of scenes."),
    }


@wm.hookimpl
def wmeval_tasks() -> wm.Entries:
    """Register the NAVSIM tasks."""
    return {
        "navsim": (f"{__name__}.task:Navsim", "A 4 s plan for each NAVSIM sample, and for the one before it."),
        "navsim-two-stage": (f"{__name__}.two_stage.task:TwoStageNavsim", "Plans for a group, in reactive traffic."),
    }


@wm.hookimpl
def wmeval_metrics() -> wm.Entries:
    """Register the PDM scores."""
    return {
        "pdms": (f"{__name__}.metrics:Pdms", "The PDM score of NAVSIM v1.1, with its sub-scores."),
        "epdms": (f"{__name__}.metrics:Epdms", "The one-stage extended PDM score of NAVSIM v2, with its sub-scores."),
        "two_stage_epdms": (f"{__name__}.two_stage.task:TwoStageEpdms", "EPDMS over original and synthetic scenes."),
        "scene_pdm": (f"{__name__}.metrics:ScenePdm", "The rules of EPDMS on recorded scenes. Not NAVSIM's score."),
    }
