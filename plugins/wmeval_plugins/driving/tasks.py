"""The base classes of tasks that score plans on recorded scenes: sample listing, and a validated plan for each."""

import io
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, override

import attrs
import numpy as np
from attrs.validators import ge, gt, optional

import wmeval_sdk as wm
from wmeval_plugins.driving.coordinate_frames import CoordinateFrame
from wmeval_plugins.driving.episodes import (
    DrivingEpisode,
    ListedItem,
    build_time_grid,
    extract_windows,
    get_episode,
    iterate_batches,
    list_samples,
    require_driving_episode,
)
from wmeval_plugins.driving.motion import TIME_TOLERANCE
from wmeval_plugins.driving.observations import list_declared_inputs, observe, observe_past
from wmeval_plugins.driving.predictions import SavedPlans, check_start, validate_plans
from wmeval_sdk.arrays import Array
from wmeval_sdk.storage import write_atomic

_MAX_STEPS = 100_000
PLANNER_BATCH_SIZE = 256

type _PlanningJob = wm.Job[wm.PlannerAdapter | SavedPlans]


@attrs.frozen(eq=False, kw_only=True)
class PlanBatch:
    """B samples with their plans, in map coordinates."""

    samples: Sequence[wm.Sample]
    times: Array
    """(T,) Seconds from the current time, all positive."""
    start: Array
    """(B, 4) The ego's current state."""
    ground_truth: Array
    """(B, T, 4) The ego's recorded states, NaN where the recording has none."""
    plans: wm.Plans


def get_planner_batch_size(runtime: wm.Runtime) -> int:
    """Return the number of samples in one call of a planner or a world model."""
    # Querying the device imports torch, which a model without a network does not need.
    return (
        runtime.batch_size(cpu=PLANNER_BATCH_SIZE, gpu=PLANNER_BATCH_SIZE)
        if "torch" in sys.modules
        else PLANNER_BATCH_SIZE
    )


@attrs.frozen(kw_only=True)
class PlanInputTask(wm.Task):
    """A task whose plans come from a planner or from saved predictions."""

    frame: CoordinateFrame = "map"
    """The coordinate frame of saved predictions."""
    offsets: bool = False
    """Whether x and y in saved predictions are offsets from step to step."""
    prediction_interval: float | None = attrs.field(default=None, validator=optional(gt(0)))
    """The seconds between the steps of saved predictions that state no times. By default, the task's interval."""
    partial: bool = False
    """Whether to skip the samples that are missing from saved predictions."""
    check_frame: bool = True
    """Whether to reject plans that appear to be in another coordinate frame."""

    version = 2
    accepts = (wm.PlannerAdapter, SavedPlans)
    model_options: ClassVar[tuple[str, ...]] = ("frame", "offsets", "prediction_interval", "partial", "check_frame")

    @override
    def read_predictions(self, predictions: Any) -> wm.ModelAdapter:
        return SavedPlans(predictions)

    @override
    def list_privileged_inputs(self, model: wm.ModelAdapter) -> Sequence[str]:
        return list_declared_inputs(model)

    def list_required_plans(self, samples: Sequence[wm.Sample]) -> tuple[Sequence[str], Array]:
        """Return the ids that need a plan for `samples` to be scored, and the (T,) future times in seconds."""
        raise NotImplementedError


@attrs.frozen(kw_only=True)
class PlanningTask(PlanInputTask):
    """Gets the ego's future from a planner or from saved predictions. A subclass implements `score`."""

    horizon: float | None = attrs.field(default=None, validator=optional(gt(0)))
    """The seconds to plan. This and the next three options default to the format's values."""
    interval: float | None = attrs.field(default=None, validator=optional(gt(0)))
    """The seconds between steps."""
    history: float | None = attrs.field(default=None, validator=optional(ge(0)))
    """The seconds of past that the planner observes."""
    stride: float | None = attrs.field(default=None, validator=optional(gt(0)))
    """Seconds between the samples of one ego."""

    model_options = ("history", *PlanInputTask.model_options)
    reads_boxes: ClassVar[bool] = True

    def score(self, plan_batch: PlanBatch, job: wm.Job) -> Iterator[wm.Batch | wm.Skip | wm.Note]:
        """Yield the batches for the samples and plans in `plan_batch`."""
        raise NotImplementedError

    def adapt_episode(self, episode: DrivingEpisode) -> DrivingEpisode:
        """Return `episode` adapted to this protocol."""
        return episode

    def get_times(self, episode: DrivingEpisode) -> tuple[Array, Array]:
        """Return the history times (H,), which end at 0, and the future times (T,), in seconds."""
        default_times = episode.default_times
        past, future = default_times[default_times < TIME_TOLERANCE], default_times[default_times > TIME_TOLERANCE]
        history, horizon = -past[0] if self.history is None else self.history, self.horizon or future[-1]
        interval = self.interval or future[0]
        if not (history + horizon) / interval <= _MAX_STEPS:
            raise wm.UserError(
                f"The task would have over {_MAX_STEPS:,} steps, the limit. "
                f"Use a longer step with {wm.format_setting('task.interval', 'SECONDS')}."
            )
        if self.interval or self.horizon:
            future = build_time_grid(interval, horizon, interval)
            if not len(future) or horizon - future[-1] > TIME_TOLERANCE:
                raise wm.UserError(
                    f"The horizon of {horizon:g} s is no multiple of {interval:g} s. "
                    f"Use a step that divides it, with {wm.format_setting('task.interval', 'SECONDS')}."
                )
        return build_time_grid(-history, 0, interval) if self.interval or self.history is not None else past, future

    def list_episode_samples(self, episode: DrivingEpisode, horizon: float) -> Iterator[ListedItem]:
        """List the samples of one episode, whose plans reach `horizon` seconds ahead."""
        return episode.samples(future=horizon, stride=self.stride)

    @override
    def samples(self, dataset: wm.Dataset, model: wm.ModelAdapter) -> Iterator[ListedItem]:
        saved = model if isinstance(model, SavedPlans) else None
        checked_times = first_times = None
        matched_count = 0

        def list_episode(episode: wm.Episode) -> Iterator[ListedItem]:
            nonlocal checked_times, first_times
            episode = self.adapt_episode(require_driving_episode(episode))
            if first_times is None or episode.default_times is not checked_times:
                times = self.get_times(episode)[1]
                first_times = times if first_times is None else first_times
                if first_times.shape != times.shape or np.abs(first_times - times).max() > TIME_TOLERANCE:
                    horizon, interval = (
                        wm.format_setting(f"task.{name}", "SECONDS") for name in ("horizon", "interval")
                    )
                    raise wm.UserError(
                        f"The data mixes formats with different time steps. Pass {horizon} and {interval}."
                    )
                checked_times = episode.default_times
            if episode.caveat and self.reads_boxes:
                yield wm.Note(episode.caveat)
            yield from self.list_episode_samples(episode, float(first_times[-1]))

        for item in list_samples(dataset, list_episode):
            if saved is not None and not isinstance(item, wm.Note):
                matched_count += item.id in saved
                if self.partial and isinstance(item, wm.Sample) and item.id not in saved:
                    item = wm.Skip(item.id, "no prediction")
            yield item
        if saved is not None:
            yield wm.Note("predictions for samples that the task does not score", len(saved) - matched_count)

    @override
    def list_required_plans(self, samples: Sequence[wm.Sample]) -> tuple[Sequence[str], Array]:
        return [sample.id for sample in samples], self.get_times(get_episode(samples[0]))[1]

    @override
    def get_work_unit_size(self, model: wm.ModelAdapter) -> tuple[int, int]:
        return (4096, 4096) if isinstance(model, SavedPlans) else (512, 1024)

    @override
    def plan(self, model: wm.ModelAdapter) -> dict[str, Any]:
        timing = {name: getattr(self, name) for name in ("history", "horizon", "interval", "stride")}
        return {
            name: "the format's default" if seconds is None else f"{seconds:g} s" for name, seconds in timing.items()
        }

    def _select_planner(
        self, job: _PlanningJob, history: Array, times: Array
    ) -> Callable[[Sequence[wm.Sample], Array], wm.Plans]:
        """Return the function that maps samples and their ego states (B, 4) to plans."""
        model = job.model
        if isinstance(model, SavedPlans):
            saved_times = model.resolve_times(times, self.prediction_interval)
            return lambda batch, start: model.get_plans(
                model.list_keys(batch), start, saved_times, times, self.frame, self.offsets
            )

        def call_planner(batch: Sequence[wm.Sample], start: Array) -> wm.Plans:
            if np.isnan(start[:, 0]).any() and not model.privileged:
                raise wm.UserError(
                    "The data has no position at time 0 to plan from. Add it, or if the data is in the ego's frame, "
                    f"pass {wm.format_setting('dataset.frame', 'x-forward')} (or y-forward)."
                )
            observation = observe(batch, [job.seed_of(sample.id) for sample in batch], model, history, times)
            ids = [sample.id for sample in batch]
            return validate_plans(model.plan(observation, times.copy()), ids, len(times), f"The planner {model.name}")

        return call_planner

    @override
    def prepare(self, job: _PlanningJob) -> wm.Runner:
        history, times = self.get_times(get_episode(job.samples[0]))
        planner, saved = (
            self._select_planner(job, history, times),
            job.model if isinstance(job.model, SavedPlans) else None,
        )

        def evaluate_samples(samples: Sequence[wm.Sample]) -> Iterator[wm.Batch | wm.Skip | wm.Note]:
            if saved is None:
                batches = iterate_batches(samples, get_planner_batch_size(job.runtime))
            else:
                batches = (batch for chunk in iterate_batches(samples) for batch in saved.partition(chunk))
            for batch in batches:
                ego = extract_windows(batch, np.concatenate([[0], times]), agents=False).ego
                start, ground_truth = ego[:, 0], ego[:, 1:]
                plans = planner(batch, start)
                if self.check_frame:
                    reference_states = np.where(np.isnan(start[:, :1]), ground_truth[:, 0], start)
                    check_start(plans.poses[:, :, 0], times[0], reference_states, [sample.id for sample in batch])
                if (
                    saved is None
                    and not job.model.privileged
                    and (unknown_speed_count := int(np.isnan(start[:, 3]).sum()))
                ):
                    yield wm.Note("samples with no history, whose speed the planner is not given", unknown_speed_count)
                yield from self.score(
                    PlanBatch(samples=batch, times=times, start=start, ground_truth=ground_truth, plans=plans), job
                )

        return evaluate_samples

    @override
    def export(self, samples: Sequence[wm.Sample], model: wm.ModelAdapter, out: Path) -> None:
        """Write `observations-N.npz`: the sample ids, the times to predict, and the arrays of `wm.Observation`."""
        history, times = self.get_times(get_episode(samples[0]))
        for index, batch in enumerate(iterate_batches(samples)):
            past = attrs.asdict(observe_past(batch, history), recurse=False)
            arrays = {name: past[name] for name in ("now", "ego", "ego_size", "agents", "agent_sizes", "agent_kinds")}
            np.savez(file := io.BytesIO(), ids=[sample.id for sample in batch], history=history, times=times, **arrays)
            write_atomic(out / f"observations-{index:04}.npz", file.getvalue())
