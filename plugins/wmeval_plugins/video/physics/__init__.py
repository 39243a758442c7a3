"""Physical plausibility of videos: whether objects persist, and whether they pass through each other."""

import wmeval_sdk as wm


@wm.hookimpl
def wmeval_metrics() -> wm.Entries:
    """Register the physics metrics."""
    return {
        "object_permanence": (f"{__name__}.metrics:ObjectPermanence", "Object persistence and identity over time."),
        "collision_rate": (f"{__name__}.metrics:CollisionRate", "Frames with overlapping 3D boxes, in %."),
    }


@wm.hookimpl
def wmeval_extractors() -> wm.Entries:
    """Register the object detector."""
    return {"detr": (f"{__name__}.detr:Detr", "DETR ResNet-50: image boxes of COCO's classes.")}
