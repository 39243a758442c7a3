"""The forecasting recipes."""

import wmeval_sdk as wm

_BASELINES = ("copy-last", "extrapolate")
_DEPTH_METRICS = ("rmse", "abs_rel", "delta1")
_DEMO_SIZE = (168, 336)
_DEMO_ENCODER = {"use": "dinov2", "size": "small"}


def build_cityscapes_seg() -> wm.Recipe:
    """Build the recipe for segmentation of Cityscapes, 3 and 9 frames ahead at 17 Hz."""
    task = wm.task("segmentation", frame_rate=17.0, typical_size=(1024, 2048))
    return wm.Recipe(dataset="cityscapes", task=task, metrics=["miou"], baselines=_BASELINES)


def build_vspw_seg() -> wm.Recipe:
    """Build the recipe for segmentation of videos in VSPW's layout, 3 and 9 frames ahead at 15 Hz."""
    return wm.Recipe(dataset="vspw", task="segmentation", metrics=["miou"], baselines=_BASELINES)


def build_kitti_depth() -> wm.Recipe:
    """Build the recipe for depth on KITTI's Eigen split, 2 and 6 frames ahead at 10 Hz."""
    return wm.Recipe(dataset="kitti", task="depth", metrics=_DEPTH_METRICS, baselines=_BASELINES)


def build_feature_forecast() -> wm.Recipe:
    """Build the recipe for features of unlabelled videos, 3 and 9 frames ahead at 15 Hz."""
    return wm.Recipe(dataset="footage", task="features", metrics=["feature_distance"], baselines=_BASELINES)


def _build_demo(task: wm.Task, metrics: tuple[str, ...], real_data_arguments: str) -> wm.Recipe:
    about = f"The data is synthetic. On real data: wmeval run {real_data_arguments} --model copy-last"
    dataset = wm.dataset("synthetic-street", size=_DEMO_SIZE)
    return wm.Recipe(dataset=dataset, task=task, metrics=metrics, baselines=_BASELINES, about=about)


def build_demo_seg() -> wm.Recipe:
    """Build the recipe for segmentation of the synthetic street, with DINOv2 ViT-S."""
    task = wm.task("segmentation", encoder=_DEMO_ENCODER, short_side=None, crop=336, typical_size=_DEMO_SIZE)
    return _build_demo(task, ("miou",), "vspw-seg --data /data/VSPW")


def build_demo_depth() -> wm.Recipe:
    """Build the recipe for depth of the synthetic street, with DINOv2 ViT-S."""
    task = wm.task("depth", encoder=_DEMO_ENCODER, typical_size=_DEMO_SIZE)
    return _build_demo(task, _DEPTH_METRICS, "kitti-depth --data /data/kitti")
