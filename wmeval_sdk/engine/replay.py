"""Recording a model's frames or plans, and replaying them in a later run.

Both wrap the adapter's one capability, so they work with every task. A prediction is keyed by its id and by a digest
of the model's input, so it is never replayed for other data, another seed or another horizon.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, override

import attrs
import numpy as np
lazy import torch

from wmeval_sdk.arrays import Array, is_tensor, to_numpy
from wmeval_sdk.contracts.adapter import ModelAdapter
from wmeval_sdk.contracts.forecasters import Constraints, Past, PixelAdapter
from wmeval_sdk.contracts.planner import Observation, PlannerAdapter, Plans
from wmeval_sdk.engine.prediction_store import PredictionStore
from wmeval_sdk.errors import Refusal, UserError, format_setting
from wmeval_sdk.storage.digests import digest
from wmeval_sdk.storage.lazy import Files


class Replay(ModelAdapter):
    """Replays the predictions of a run directory, or records those of `model` into it.

    Attributes:
        is_recording: Whether outputs are written. It is off while a resumed run verifies its stored rows.
    """

    declared_attributes: ClassVar[tuple[str, ...]]
    """What tasks read from an adapter of this capability, besides its constraints."""

    def __init__(self, run_directory: Path, manifest: dict[str, Any], model: Any = None) -> None:
        self._store, self._model, self.is_recording = PredictionStore(run_directory), model, False
        vars(self).update({name: manifest[name] for name in ("name", "privileged", *self.declared_attributes)})
        if "constraints" in manifest:
            fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in manifest["constraints"].items()}
            vars(self)["constraints"] = Constraints(**fields)
        self._manifest = manifest

    @override
    def __wmeval_describe__(self) -> dict[str, Any]:
        options = {"predictions": digest(Files(self._store.list_files()))[:16]}
        return {"name": self.name, "version": self.version, "options": options}

    def write_manifest(self) -> None:
        """Mark the run directory as one that saves its predictions."""
        self._store.write_manifest(self._manifest)

    def _write(self, arrays: dict[str, Array]) -> None:
        if self.is_recording:
            self._store.write(arrays)

    def _call_model(self, method: str, keys: Sequence[str], *arguments: Any) -> Any:
        try:
            return getattr(self._model, method)(*arguments)
        except Refusal as refusal:
            if len(keys) == 1:
                self._write({f"{keys[0]}/refusal": np.frombuffer(str(refusal).encode(), np.uint8)})
            raise

    def _read(self, keys: list[str], ids: Sequence[str]) -> list[Any]:
        arrays = self._store.read(keys)
        for key, prediction_id, array in zip(keys, ids, arrays, strict=True):
            if array is None:
                if (refusal := self._store.read([f"{key}/refusal"])[0]) is not None:
                    raise Refusal(refusal.tobytes().decode())
                raise UserError(
                    f"{self._store.path} has no prediction for {prediction_id} with this input. Use the data, the "
                    f"task options, {format_setting('seed')} and {format_setting('limit')} of that run."
                )
        return arrays


class _PixelReplay(Replay, PixelAdapter):
    declared_attributes = ("optional_conditions",)

    @override
    def forecast(self, past: Past, steps: int) -> torch.Tensor:
        # Rounding removes the difference between devices in the division by 255.
        contexts = (past.frames * 255).round().to(torch.uint8).cpu()
        conditions = [[values[index] for values in past.conditions.values()] for index in range(len(past.ids))]
        inputs = zip(past.ids, past.seeds, contexts, conditions, strict=True)
        keys = [f"{prediction_id}/{digest([steps, *rest])[:16]}" for prediction_id, *rest in inputs]
        if self._model is None:
            arrays = self._read(keys, past.ids)
            is_mixed = len({array.dtype for array in arrays}) > 1
            frames = [torch.from_numpy(array) for array in arrays]
            return torch.stack([f / 255 if is_mixed and f.dtype == torch.uint8 else f for f in frames])
        output = self._call_model("forecast", keys, past, steps)
        if is_tensor(output) and len(output) == len(keys):  # the task reports any other output
            self._write(dict(zip(keys, to_numpy(output), strict=True)))
        return output


class _PlannerReplay(Replay, PlannerAdapter):
    declared_attributes = ("takes_agents", "takes_command", "takes_light_schedule")

    @override
    def plan(self, observation: Observation, times: Array) -> Array | Plans:
        states, times_digest = observation.ego[:, -1].round(6) + 0.0, digest(np.round(times, 6))
        inputs = zip(observation.ids, observation.seeds, states.tolist(), strict=True)
        keys = [f"{plan_id}/{digest([times_digest, *rest])[:16]}" for plan_id, *rest in inputs]
        probability_keys = [f"{key}/probabilities" for key in keys]
        if self._model is None:
            poses, probabilities = np.stack(self._read(keys, observation.ids)), self._store.read(probability_keys)
            if poses.ndim == 3:
                return poses
            return Plans(poses, None if probabilities[0] is None else np.array(probabilities))
        output = self._call_model("plan", keys, observation, times)
        plans = output if isinstance(output, Plans) else Plans(output)
        arrays = dict(zip(keys, np.atleast_1d(to_numpy(plans.poses)), strict=False))
        if plans.probabilities is not None:
            arrays |= zip(probability_keys, np.atleast_1d(to_numpy(plans.probabilities)), strict=False)
        if all(array.dtype.kind in "fiu" for array in arrays.values()):  # the task reports any other output
            self._write(arrays)
        return output


_REPLAYS: dict[str, tuple[type[ModelAdapter], type[Replay]]] = {
    "frames": (PixelAdapter, _PixelReplay),
    "plans": (PlannerAdapter, _PlannerReplay),
}


def make_recorder(model: ModelAdapter, run_directory: Path) -> Replay:
    """Wrap `model`, so that its outputs are saved in `run_directory`."""
    for kind, (capability, replay_class) in _REPLAYS.items():
        if isinstance(model, capability):
            names = ("name", "privileged", *replay_class.declared_attributes)
            manifest = {"kind": kind} | {name: getattr(model, name) for name in names}
            if isinstance(model, PixelAdapter):
                manifest["constraints"] = attrs.asdict(model.constraints)
            return replay_class(run_directory, manifest, model)
    raise UserError(
        f"{format_setting('save_predictions', True)} saves the frames of a PixelAdapter or the plans of a "
        f"PlannerAdapter, and {model.name} is neither."
    )


def load_replay(run_directory: Path) -> Replay:
    """Return an adapter that replays the predictions saved in `run_directory`."""
    manifest = PredictionStore(run_directory).read_manifest()
    if not (run_directory / "result.json").exists():
        raise UserError(f"The run in {run_directory} is not finished. Finish it before scoring its predictions.")
    return _REPLAYS[manifest["kind"]][1](run_directory, manifest)
