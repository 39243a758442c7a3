"""Dense forecasting: segmentation, depth and features of future frames."""

import wmeval_sdk as wm


@wm.hookimpl
def wmeval_recipes() -> wm.Entries:
    """Register the forecasting recipes."""
    recipes = f"{__name__}.recipes"
    return {
        "cityscapes-seg": (f"{recipes}:build_cityscapes_seg", "Segmentation of Cityscapes, 3 and 9 frames ahead."),
        "vspw-seg": (
            f"{recipes}:build_vspw_seg",
            "Segmentation of VSPW or videos in its layout, 3 and 9 frames ahead.",
        ),
        "kitti-depth": (f"{recipes}:build_kitti_depth", "Depth on KITTI's Eigen split, 2 and 6 frames ahead."),
        "feature-forecast": (f"{recipes}:build_feature_forecast", "Features of any videos, with no labels."),
        "intuitive-physics": (
            f"{__name__}.intuitive_physics.recipes:build_intuitive_physics",
            "Surprise at impossible videos: IntPhys, IntPhys 2, GRASP, InfLevel or your own pairs.",
        ),
        "demo-seg": (f"{recipes}:build_demo_seg", "Segmentation of a synthetic street."),
        "demo-depth": (f"{recipes}:build_demo_depth", "Depth of a synthetic street."),
    }


@wm.hookimpl
def wmeval_suites() -> wm.Entries:
    """Register the forecasting suites."""
    return {
        "dino-world": (f"{__name__}.suites:build_dino_world", "VSPW, Cityscapes and KITTI, with the published rows."),
    }


@wm.hookimpl
def wmeval_datasets() -> wm.Entries:
    """Register the forecasting datasets."""
    datasets = f"{__name__}.datasets"
    return {
        "cityscapes": (f"{datasets}.cityscapes:Cityscapes", "leftImg8bit_sequence and gtFine."),
        "vspw": (f"{datasets}.vspw:Vspw", "VSPW, or labelled videos in its layout."),
        "kitti": (f"{datasets}.kitti:Kitti", "KITTI's raw drives with annotated depth."),
        "footage": (f"{datasets}.video_directory:VideoDirectory", "A directory of unlabelled videos."),
        "physics-pairs": (f"{__name__}.intuitive_physics.dataset:PhysicsPairs", "Possible and impossible videos."),
        "synthetic-street": (f"{datasets}.street:Street", "Synthetic drives, with labels and depth."),
    }


@wm.hookimpl
def wmeval_tasks() -> wm.Entries:
    """Register the forecasting tasks."""
    return {
        "segmentation": (f"{__name__}.segmentation:Segmentation", "Forecast the class of each pixel."),
        "depth": (f"{__name__}.depth:Depth", "Forecast the depth of each pixel."),
        "surprise": (f"{__name__}.intuitive_physics.task:Surprise", "Measure surprise along pairs of videos."),
        "features": (f"{__name__}.features:Features", "Forecast an encoder's features."),
    }


@wm.hookimpl
def wmeval_metrics() -> wm.Entries:
    """Register the forecasting metrics."""
    metrics = f"{__name__}.metrics"
    surprise = f"{__name__}.intuitive_physics.metrics"
    return {
        "miou": (f"{metrics}:MeanIou", "Mean IoU, with weighted, movable-object and per-class IoU."),
        "rmse": (f"{metrics}:Rmse", "Root mean squared depth error: mean of images, and pooled."),
        "abs_rel": (f"{metrics}:AbsRel", "Depth error relative to the true depth."),
        "delta1": (f"{metrics}:Delta1", "Percentage of depths within a factor of 1.25."),
        "relative_accuracy": (f"{surprise}:RelativeAccuracy", "Pairs whose impossible video is more surprising."),
        "absolute_accuracy": (f"{surprise}:AbsoluteAccuracy", "Videos that a surprise threshold classifies correctly."),
        "surprise_auroc": (f"{surprise}:SurpriseAuroc", "AUROC of surprise, over possible and impossible videos."),
        "surprise": (f"{surprise}:SurpriseCurves", "Mean surprise, with each pair's curves over time."),
        "feature_distance": (f"{metrics}:FeatureDistance", "Cosine, L1 and squared distance to the true features."),
    }
