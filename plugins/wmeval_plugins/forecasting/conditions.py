"""The actions, states and prompt of a forecast."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import ClipSample
from wmeval_plugins.forecasting.timeline import Timeline
from wmeval_sdk.geometry import Selection, cut_conditions, select_conditions

CONDITION_SOURCES = {"actions": "actions", "context_actions": "actions", "context_states": "states", "prompt": "prompt"}
"""The condition of an episode that each condition of a forecast is cut from."""


def _check_even_spacing(sample: ClipSample, name: str, frame_indices: Sequence[int], timeline: Timeline) -> None:
    strides = {later - earlier for earlier, later in itertools.pairwise(frame_indices)}
    if len(strides) == 1 and 0 not in strides:
        return
    remedy = f"{wm.format_setting('task.frame_rate', None)} to count frames regardless of time"
    if frame_indices[0] == frame_indices[1] == 0 or timeline.frame_rate is None:
        remedy = f"a {wm.format_setting('task.window')} that contains the model's context"
    raise wm.UserError(
        f"The condition '{name}' needs equally many actions in each step, and {sample.id} has its steps at the frames "
        f"{list(frame_indices)}. Pass {remedy}."
    )


def read_conditions(
    sample: ClipSample, selection: Selection, timeline: Timeline, names: Collection[str]
) -> dict[str, Any]:
    """Return the clip's tags, and those of the conditions `names` that it provides for one forecast.

    Args:
        sample: The sample.
        selection: The window indices that the model reads and predicts.
        timeline: The mapping from window indices to frames.
        names: The requested conditions; see `cut_conditions`. No other is read.

    Raises:
        UserError: If actions are requested for frames that are not evenly spaced.
    """
    clip, sources = sample.episode, {CONDITION_SOURCES[name] for name in names if name in CONDITION_SOURCES}
    episode = {source: values for source in sources if (values := clip.read_condition(source)) is not None}
    if not episode:
        return dict(clip.tags)
    context, future = (timeline.locate_frames(clip, sample.locator, i) for i in (selection.context, selection.future))
    for name, frame_indices in {"actions": context[-1:] + future, "context_actions": context + future}.items():
        if name in names and "actions" in episode:
            _check_even_spacing(sample, name, frame_indices, timeline)
    return {**clip.tags, **cut_conditions(episode, context, future, names)}


def validate_conditions(
    model: wm.PixelAdapter | wm.LatentAdapter,
    samples: Sequence[ClipSample],
    horizons: Mapping[str, Selection],
    timeline: Timeline,
) -> None:
    """Check that each sample has the conditions that `model` declares, in shapes that can be batched."""
    if not (names := model.constraints.conditions):
        return
    available_by_clip: dict[str, Mapping[str, Any]] = {}
    clips_by_shape: dict[tuple[str, str], dict[tuple[int, ...], str]] = {}
    with wm.ErrorCollector() as errors:
        for clip, clip_samples in itertools.groupby(samples, key=lambda sample: sample.episode):
            with errors.catch():
                for sample, horizon in itertools.product(clip_samples, horizons):
                    conditions = read_conditions(sample, horizons[horizon], timeline, names)
                    available_by_clip[clip.name] = dict.fromkeys(conditions)
                    for name, values in conditions.items():
                        if isinstance(values, np.ndarray):
                            clips_by_shape.setdefault((name, horizon), {}).setdefault(values.shape, clip.name)
        if mixed := next((item for item in clips_by_shape.items() if len(item[1]) > 1), None):
            (name, _), clip_names = mixed
            shapes = wm.first_few(f"{shape} for {clip_name}" for shape, clip_name in clip_names.items())
            errors.add(
                f"The condition '{name}' has several shapes: {shapes}. Store equally many columns for all videos. "
                f"If their frame rates differ, pass {wm.format_setting('task.frame_rate', None)}."
            )
        select_conditions(model, list(available_by_clip), list(available_by_clip.values()))
