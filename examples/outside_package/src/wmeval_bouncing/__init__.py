"""A third-party plugin. After `pip install examples/outside_package`: `wmeval run bouncing --model shift`."""

import wmeval_sdk as wm


@wm.hookimpl
def wmeval_datasets():
    return {"squares": ("wmeval_bouncing.parts:Squares", "A bright square that bounces off the edges.")}


@wm.hookimpl
def wmeval_adapters():
    return {"shift": ("wmeval_bouncing.parts:Shift", "Repeats the last translation of the frame.")}


@wm.hookimpl
def wmeval_metrics():
    return {"position_error": ("wmeval_bouncing.parts:position_error", "Distance from the true position.")}


@wm.hookimpl
def wmeval_recipes():
    return {"bouncing": ("wmeval_bouncing.parts:bouncing", "Eight frames of a square, from two.")}
