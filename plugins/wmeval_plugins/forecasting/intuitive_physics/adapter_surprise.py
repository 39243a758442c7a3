"""The surprise that an adapter defines itself, on sliding windows as in jepa-intuitive-physics."""

import itertools
from collections.abc import Mapping, Sequence

import attrs
import torch
from torch import Tensor
from torch.nn.functional import interpolate

import wmeval_sdk as wm
from wmeval_plugins.forecasting.intuitive_physics.dataset import Settings
from wmeval_plugins.forecasting.intuitive_physics.windows import Schedule, Window
from wmeval_sdk.geometry import as_floats
from wmeval_sdk.media import Frame


def build_window_schedule(settings: Settings, stride: int, model: wm.SurpriseAdapter) -> Schedule:
    """Return the schedule of windows of `settings.window` sampled frames.

    Raises:
        UserError: If a context fills the window, or a length is not a multiple of the model's `frame_multiple`.
    """
    window, lengths, multiple = settings.window, settings.context_lengths, model.frame_multiple
    names = f"{wm.format_setting('task.window')} and {wm.format_setting('task.context_lengths')}"
    if max(lengths) >= window:
        raise wm.UserError(f"The context length {max(lengths)} must be less than the window, {window}. Set {names}.")
    if any(length % multiple for length in (window, *lengths)):
        raise wm.UserError(f"For {model.name}, {names} must be multiples of {multiple}; got {window} and {lengths}.")
    leading_contexts = range(2, max(lengths), 2) if settings.has_leading_contexts else ()
    return Schedule(
        offsets=tuple(range(0, window * settings.frame_step, settings.frame_step)),
        stride=stride,
        context_lengths=lengths,
        leading_contexts=tuple(length for length in leading_contexts if length % multiple == 0),
        crops_to_square=settings.crops_to_square,
    )


@attrs.frozen(eq=False, kw_only=True)
class AdapterScorer:
    """A `WindowScorer` that calls `SurpriseAdapter.measure_surprise` on frames with the side `resolution`."""

    model: wm.SurpriseAdapter
    schedule: Schedule
    resolution: int
    runtime: wm.Runtime

    def get_chunk_size(self) -> int:
        """Return a count that gives a GPU about 64 frames of each video."""
        return self.runtime.batch_size(cpu=1, gpu=max(64 // len(self.schedule.offsets), 1))

    def prepare_frame(self, frame: Frame) -> Tensor:
        """Stretch `frame` to (3, H, W) as the published protocol does: without antialiasing or rounding."""
        return interpolate(as_floats(torch.tensor(frame))[None], self.resolution, mode="bilinear")[0]

    def score_windows(self, windows: Sequence[Window], frames: Mapping[bytes, Tensor]) -> list[dict[int, float]]:
        """Return the surprise of each window by context length."""
        leading_contexts = self.schedule.leading_contexts if windows[0].window_index == 0 else ()
        lengths = tuple(sorted({*self.schedule.context_lengths, *leading_contexts}))
        surprises = []
        for batch in itertools.batched(windows, 2 * self.get_chunk_size(), strict=False):
            keys = [window.frame_keys for window in batch]
            clips = torch.stack([frames[key] for key in itertools.chain(*keys)]).to(self.runtime.device)
            clips, shape = torch.unflatten(clips, 0, (len(batch), -1)), (len(batch), len(lengths))
            output = self.model.measure_surprise(
                wm.SurpriseInput(frames=clips, frame_keys=keys, context_lengths=lengths)
            )
            if not isinstance(output, Tensor) or output.shape != shape:
                actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
                raise wm.UserError(
                    f"`measure_surprise` of {self.model.name} must return a tensor of shape (B, context lengths) = "
                    f"{shape}, got {actual}."
                )
            if not output.isfinite().all():
                raise wm.UserError(f"`measure_surprise` of {self.model.name} returned NaN or infinity.")
            surprises += [dict(zip(lengths, row, strict=True)) for row in output.tolist()]
        return surprises
