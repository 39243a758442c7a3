"""Whatever can change a model's return_values makes it another model."""

import dataclasses
import types

import pytest
import torch

import wmeval_sdk as wm
from tests.fake_plugins import apply, guessing
from wmeval_sdk.engine.model_state import load_adapter
from wmeval_sdk.storage import describe

GAIN = 1


@dataclasses.dataclass(slots=True)
class Settings:
    steps: int = 1


class Wrapped(wm.ModelAdapter):
    def __init__(self, directory=None, note=""):
        self.settings, self.dtype = Settings(), torch.float32
        self._trainer = types.SimpleNamespace(network=torch.nn.BatchNorm1d(1).double())

    def guess(self, ids, truth):
        return GAIN * apply(self._trainer.network, truth)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, *_: model._trainer.network.bias.data.add_(1),
        lambda model, *_: setattr(model._trainer.network, "eps", 0.5),
        lambda model, *_: setattr(model.settings, "steps", 2),
        lambda model, *_: setattr(model, "dtype", torch.float16),
        lambda _, directory, __: (directory / "weights").write_text("new"),
        lambda _, __, patch: patch.setitem(Wrapped.guess.__globals__, "GAIN", 2),
    ],
)
def test_describe_reflects_model_change(change, tmp_path, monkeypatch):
    (tmp_path / "weights").write_text("old")
    model = Wrapped(tmp_path)
    before = describe(model)
    assert describe(Wrapped(tmp_path)) == before
    change(model, tmp_path, monkeypatch)
    assert describe(model) != before


def test_nested_network_runs_in_eval_mode():
    model = Wrapped()
    assert wm.evaluate(guessing(), model)["error"].value < 1e-4
    assert model._trainer.network.training and model._trainer.network.running_mean.item() == 0


def test_setting_option_that_would_drop_weights_raises():
    with pytest.raises(wm.UserError, match="without the weights"):
        wm.adapter(Wrapped(), note="new")


@pytest.mark.parametrize("level", ["high", "medium"])
def test_run_disables_and_restores_matmul_precision(level):
    class Checks(wm.ModelAdapter):
        def guess(self, ids, truth):
            return truth + (torch.get_float32_matmul_precision() != "highest") + torch.backends.cudnn.allow_tf32

    torch.set_float32_matmul_precision(level)
    try:
        assert wm.evaluate(guessing(), Checks())["error"].value == 0
        assert torch.get_float32_matmul_precision() == level and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("offloaded", "moves"), [(False, ["meta", "cpu"]), (True, [])])
def test_load_adapter_moves_and_restores_network_unless_offloaded(offloaded, moves):
    model, moved = Wrapped(), []
    network = model._trainer.network
    network.to = lambda device: moved.append(device.type)
    if offloaded:
        network._hf_hook = object()
    with load_adapter(model, wm.Runtime("meta"), wm.Ranks()):
        pass
    assert moved == moves
