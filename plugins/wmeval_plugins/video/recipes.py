"""The video recipes."""

import wmeval_sdk as wm

_PHYSICS_METRICS = ("object_permanence", "collision_rate")


def video_quality() -> wm.Recipe:
    """Build the recipe of FID, FVD, temporal consistency and physical plausibility."""
    return wm.Recipe(
        dataset="videos",
        task="video-generation",
        metrics=["fid", "fvd", "lpips_temporal", "flow_consistency", *_PHYSICS_METRICS],
        optional=_PHYSICS_METRICS,
        baselines=("copy-last", "frozen", "shuffled", "flickering", "blurred"),
    )


def build_video_prediction() -> wm.Recipe:
    """Build the recipe that scores predicted clips against the recorded ones."""
    return wm.Recipe(
        dataset="lerobot",
        task="video-prediction",
        metrics=["psnr", "ssim", "lpips", "feature_error", "fid", "fvd", "diversity"],
        optional=("diversity",),
        baselines=("copy-last",),
    )
