"""The scene model of the driving tasks: tracks, maps and boxes."""

lazy from wmeval_sdk.scenes.boxes import box_corners, box_distance, boxes_overlap, intersection_area, iou_3d, iou_bev
lazy from wmeval_sdk.scenes.records import (
    Kind,
    Lane,
    Light,
    LightState,
    RoadMap,
    Scene,
    StopLine,
    Tracks,
    view_read_only,
)

__all__ = [
    "Kind",
    "Lane",
    "Light",
    "LightState",
    "RoadMap",
    "Scene",
    "StopLine",
    "Tracks",
    "box_corners",
    "box_distance",
    "boxes_overlap",
    "intersection_area",
    "iou_3d",
    "iou_bev",
    "view_read_only",
]
