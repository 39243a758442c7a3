"""The small runs on which `wmeval check` tests forecasting plugins."""

from collections.abc import Callable
from typing import Any, override

import attrs
from torch import Tensor
from torch.nn.functional import avg_pool2d

import wmeval_sdk as wm
from wmeval_plugins.forecasting.datasets.street import Street
from wmeval_plugins.forecasting.training import Training

SHORT_TRAINING = Training(steps=10, crops=4, learning_rate=0.3)


@attrs.frozen
class PatchColour(wm.Encoder):
    """The mean colour of each patch: an encoder that needs no weights."""

    patch = 7

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Tensor], Tensor]:
        return lambda frames: avg_pool2d(frames, self.patch).movedim(1, -1)


def build_street_example(task: type[wm.Task], **options: Any) -> wm.Example:
    """Return a run of `copy-last` on four samples of the synthetic street, for `task` with `options`."""
    dataset = Street(drives=2, samples_per_drive=2, training_drives=2, size=(56, 84))
    return wm.Example(
        dataset, wm.task(task, encoder=PatchColour(), short_side=None, **options), wm.adapter("copy-last")
    )
