"""Frame selection, resizing, sliding windows, position embeddings and pixel generation."""

lazy from wmeval_sdk.geometry.conditions import advance_conditions, cut_conditions, select_conditions
lazy from wmeval_sdk.geometry.fit import Fit, Size, resize, resize_labels, scale_to_short_side
lazy from wmeval_sdk.geometry.generation import (
    Generation,
    as_floats,
    format_future_id,
    generate_frames,
    generate_pixels,
    roll_out,
    validate_forecast,
)
lazy from wmeval_sdk.geometry.positions import resize_positions
lazy from wmeval_sdk.geometry.selection import Selection, select_frames
lazy from wmeval_sdk.geometry.windows import Windows, compute_window_starts

__all__ = [
    "Fit",
    "Generation",
    "Selection",
    "Size",
    "Windows",
    "advance_conditions",
    "as_floats",
    "compute_window_starts",
    "cut_conditions",
    "format_future_id",
    "generate_frames",
    "generate_pixels",
    "resize",
    "resize_labels",
    "resize_positions",
    "roll_out",
    "scale_to_short_side",
    "select_conditions",
    "select_frames",
    "validate_forecast",
]
