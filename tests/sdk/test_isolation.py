"""Plugins cannot affect each other's scores, and the caller's global settings cannot affect theirs."""

import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch

import wmeval_sdk as wm
from tests.fake_plugins import Guesser, Numbers, error, guessing
from wmeval_sdk.arrays import copy_arrays
from wmeval_sdk.testing import check_metric

GROUND_TRUTH = np.concatenate([episode.values for episode in Numbers().episodes()])


class Clipped(wm.Metric):
    needs = ("truth",)

    def measure(self, batch):
        return np.clip(batch["truth"], 0, 0.1, out=batch["truth"])


def test_metric_that_edits_its_input_does_not_change_other_scores():
    result = wm.evaluate(guessing().with_metrics([Clipped(), error]), Guesser())
    assert result.scalars() == pytest.approx(
        {"clipped": GROUND_TRUTH.clip(0, 0.1).mean(), "error": np.abs(GROUND_TRUTH).mean()}
    )


def test_copy_arrays_copies_nested_arrays_and_tensors():
    original = {"plans": [wm.Plans(np.ones(2))], "pair": (torch.ones(2), "name")}
    copied = copy_arrays(original)
    copied["plans"][0].poses.fill(0)
    copied["pair"][0].zero_()
    assert (original["plans"][0].poses.sum(), original["pair"][0].sum(), copied["pair"][1]) == (2, 2, "name")


def test_extractor_that_reuses_its_output_buffer_gives_each_sample_its_output():
    @attrs.frozen
    class Double(wm.Extractor):
        def load(self, runtime):
            buffer = np.zeros(())
            return lambda value: np.multiply(value, 2, out=buffer)

    class Doubled(wm.Metric):
        needs = (wm.Extracted("truth", Double()),)

        def measure(self, batch):
            return batch[self.needs[0]]

    result = wm.evaluate(guessing().with_metrics([Doubled()]), Guesser())
    assert result["doubled"].value == pytest.approx(2 * GROUND_TRUTH.mean())


class RunningMean(torch.nn.Module):
    """Keeps its state as torchmetrics does: in tensors that are neither parameters nor buffers."""

    def __init__(self):
        super().__init__()
        self.total, self.count = torch.zeros(()), torch.zeros(())


def make_stateful_metric(get_state):
    class Stateful(wm.Metric):
        needs = ("truth",)

        def __init__(self):
            self.state = RunningMean()

        def measure(self, batch):
            get_state(self).total += batch["truth"].sum()
            get_state(self).count += len(batch)
            return np.zeros(len(batch))

        def summarize(self, rows):
            return {"": float(get_state(self).total / get_state(self).count)}

    return Stateful()


@pytest.mark.parametrize("is_global", [False, True])
def test_stateful_metric_fails_check_and_run(is_global):
    shared_state = RunningMean()
    metric = make_stateful_metric(lambda metric: shared_state if is_global else metric.state)
    with pytest.raises(wm.UserError, match="keeps state"):
        check_metric(metric)
    with pytest.raises(wm.UserError, match="keeps state"):
        wm.evaluate(guessing().with_metrics([metric]), Guesser())


def get_float32_precisions():
    backends = torch.backends
    leaves = (
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
    )
    return [backend.fp32_precision for backend in leaves]


def test_run_disables_tf32_that_is_inherited_from_generic_switch():
    class Checks(wm.ModelAdapter):
        def guess(self, ids, truth):
            return truth + (set(get_float32_precisions()) != {"ieee"})

    initial = get_float32_precisions()
    with torch.backends.flags(fp32_precision="tf32"):
        before = get_float32_precisions()
        assert wm.evaluate(guessing(), Checks())["error"].value == 0
        assert get_float32_precisions() == before and "tf32" in before
    assert get_float32_precisions() == initial


DEFERRED_TORCH = """
import sys, wmeval_sdk as wm
from tests import fake_plugins

class Model(wm.ModelAdapter):
    def guess(self, ids, truth):
        import torch
        return torch.rand(len(ids)).numpy() + 100 * torch.is_grad_enabled()

assert wm.evaluate(fake_plugins.guessing(), fake_plugins.Guesser()) and "torch" not in sys.modules
errors = [wm.evaluate(fake_plugins.guessing(), Model())["error"].value for _ in range(2)]
print(*errors, sys.modules["torch"].is_grad_enabled())
"""


def test_torch_imported_during_run_is_seeded_and_has_no_gradients():
    output = subprocess.check_output([sys.executable, "-c", DEFERRED_TORCH], text=True, cwd=Path(__file__).parents[2])
    first, second, is_grad_enabled_after = output.split()
    assert first == second and float(first) < 10 and is_grad_enabled_after == "True"
