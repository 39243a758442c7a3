"""Stateless metrics from torchmetrics objects: a row is the state after an update with one sample."""

import copy
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, override

import numpy as np
lazy import torch
lazy import torchmetrics
lazy from torch import Tensor

from wmeval_sdk.arrays import Array, is_tensor, to_numpy
from wmeval_sdk.contracts.batch import Batch, Field
from wmeval_sdk.contracts.metric import Better, Metric, Quantity
from wmeval_sdk.contracts.rows import Rows, Totals
from wmeval_sdk.errors import UserError
from wmeval_sdk.storage.digests import describe, digest

type _State = Mapping[str, Array]

_MAX_STATE_SIZE = 1 << 16
_MAX_SCORE_COUNT = 1024
_ADDITIVE_REDUCTIONS = frozenset({"sum", "mean"})
_MERGES: dict[str, Callable[[Any], Array]] = {
    "sum": lambda values: np.sum(values, 0),
    "mean": lambda values: np.sum(values, 0),  # only for a constant, such as PSNR's data_range: a sum of zeros
    "min": lambda values: np.min(values, 0),
    "max": lambda values: np.max(values, 0),
    "cat": lambda values: np.concatenate([value for value in values if len(value)] or [np.zeros(0)]),
}


def _get_reductions(metric: Any) -> dict[str, str]:
    """Return the `dist_reduce_fx` of each state, as the string that `add_state` received if it was one."""
    names = {getattr(torchmetrics.utilities.data, f"dim_zero_{name}"): name for name in _MERGES}
    return {state: names.get(function, repr(function)) for state, function in metric._reductions.items()}


def _build_error(metric: Any, reason: str) -> UserError:
    return UserError(f"Cannot wrap {type(metric).__name__}: {reason}")


def _validate_metric(metric: Any) -> None:
    """Raise `UserError` unless the declared reductions of `metric` merge the states of single samples."""
    if isinstance(metric, torchmetrics.MetricCollection):
        raise _build_error(metric, "it is a collection. Wrap each of its metrics.")
    if not isinstance(metric, torchmetrics.Metric):
        raise UserError(f"`metric` must be an instance of a torchmetrics.Metric, got {metric!r}.")
    if sum(isinstance(module, torchmetrics.Metric) for module in metric.modules()) > 1 or not metric._defaults:
        raise _build_error(metric, "it declares no state, or has it in other metrics. Wrap those instead.")
    if getattr(metric, "data_range", 1) is None:
        raise _build_error(metric, "with data_range=None it infers the range from each batch. Set `data_range`.")
    for name, default in metric._defaults.items():
        reduction = _get_reductions(metric)[name]
        if reduction not in _MERGES or isinstance(default, list) != (reduction == "cat"):
            raise _build_error(
                metric,
                f"its state '{name}' has dist_reduce_fx={reduction}. Only tensors "
                "with sum, min or max and lists with cat merge exactly. Write it as a wm.Metric.",
            )
        if not isinstance(default, list) and default.numel() > _MAX_STATE_SIZE:
            raise _build_error(
                metric,
                f"its state '{name}' has {default.numel():,} numbers, which every sample would store; the limit is "
                f"{_MAX_STATE_SIZE:,}. For a distance between sets, use the metric frechet_distance.",
            )


def _get_settings(metric: Any) -> dict[str, Any]:
    """Return the public attributes of `metric` that are not registered states."""
    excluded_names = {"update", "compute", "training", *metric._defaults}
    return {name: value for name, value in vars(metric).items() if name[0] != "_" and name not in excluded_names}


def _select_sample(values: Any, index: int) -> list[Tensor]:
    """Return a sample's entry of a field as batches: an array's slice, or the item or tuple of items of a list."""
    entry = values[index] if isinstance(values, list | tuple) else values[index : index + 1]
    items = entry if type(entry) is tuple else (entry,)
    return [torch.atleast_1d(item.clone() if is_tensor(item) else torch.tensor(np.array(item))) for item in items]


class _AdditiveTorchMetric(Metric):
    """A torchmetrics metric whose states are all sums. The arguments are those of `wrap_torchmetric`."""

    def __init__(
        self, metric: Any, fields: Sequence[Field], transform: Any, name: str, unit: str, better: Better, resample: bool
    ) -> None:
        self._metric, self._transform, self._reductions = metric, transform, _get_reductions(metric)
        vars(self).update(needs=tuple(fields), unit=unit, better=better, resample=resample)
        self.set_alias(name)

    @override
    def __wmeval_describe__(self) -> dict[str, Any]:
        options = {
            "metric": f"{type(self._metric).__name__} of torchmetrics {torchmetrics.__version__}",
            "settings": _get_settings(self._metric),
            "code and weights": digest([self._metric, list(self._metric.buffers()), self._transform])[:16],
            "fields": self.needs,
        }
        return {"name": self.name, "use": "wrap_torchmetric", "version": self.version, "options": describe(options)}

    def _create_instance(self) -> Any:
        """Return a copy of the metric with the initial state. It shares any network, and never synchronizes ranks."""
        instance = copy.copy(self._metric)
        vars(instance).update(copy.deepcopy(self._metric._defaults), _to_sync=False)
        return instance

    def _compute_state(self, arguments: Sequence[Tensor]) -> _State:
        """Return the state after one update. A sum excludes its initial value, which must count only once."""
        instance = self._create_instance()
        settings_digest = digest(_get_settings(instance))
        instance.update(*(argument.clone() for argument in arguments))
        if digest(_get_settings(instance)) != settings_digest:
            raise _build_error(
                instance,
                "`update` changes attributes that are not registered with `add_state`. "
                "If it infers a setting such as `num_classes`, pass that to its constructor.",
            )
        state = {}
        for name, default in self._metric._defaults.items():
            value = getattr(instance, name)
            if isinstance(default, list):
                state[name] = to_numpy(torchmetrics.utilities.dim_zero_cat(value)) if value else np.zeros(0)
            else:
                is_sum = self._reductions[name] in _ADDITIVE_REDUCTIONS
                state[name] = to_numpy(value).astype(np.float64) - (to_numpy(default) if is_sum else 0)
            if self._reductions[name] == "mean" and state[name].any():
                raise _build_error(instance, f"its state '{name}' is a mean over batches. Write it as a wm.Metric.")
        return state

    def _merge_states(self, columns: Mapping[str, Any]) -> _State:
        return {name: _MERGES[reduction](columns[name]) for name, reduction in self._reductions.items()}

    def _check_batch_invariance(self, samples: Sequence[Sequence[Tensor]], states: Sequence[_State]) -> None:
        """Compare the merged `states` with one update on all `samples`. A single sample is split in two instead."""
        if len({tuple(argument.shape[1:] for argument in sample) for sample in samples}) > 1:
            return
        if len(samples) > 1:
            expected = self._compute_state([torch.cat(values) for values in zip(*samples, strict=True)])
        elif min(map(len, samples[0])) > 1:
            expected = states[0]
            states = [self._compute_state([argument.chunk(2)[half] for argument in samples[0]]) for half in (0, 1)]
        else:
            return
        for name, actual in self._merge_states({name: [state[name] for state in states] for name in expected}).items():
            scale = sum(float(np.abs(state[name] * 1.0).max(initial=0)) for state in states)  # sums may cancel
            is_comparable = actual.size == expected[name].size
            if not (is_comparable and np.allclose(actual, expected[name], 1e-4, 1e-4 * scale, equal_nan=True)):
                raise _build_error(
                    self._metric,
                    f"its state '{name}' depends on how the data is split into batches, so it has no single value "
                    "on a dataset. Write it as a wm.Metric.",
                )

    def _compute_scores(self, state: _State, sample_count: int) -> dict[str, float] | str:
        """Return the output of the metric's `compute` on `state` by detail, or the reason that it has none."""
        instance = self._create_instance()
        instance._update_count = sample_count
        for name, default in self._metric._defaults.items():
            value = torch.tensor(state[name], device=instance.device)
            if self._reductions[name] in _ADDITIVE_REDUCTIONS:
                value = value + default
            if is_tensor(default) and not default.is_floating_point() and value.equal(value.round()):
                value = value.long()
            setattr(instance, name, value if is_tensor(default) else [value])
        try:
            with warnings.catch_warnings(action="ignore"):  # about absent classes, on every resample
                output = instance.compute()
        except ValueError as error:  # too few samples, as for R2Score
            return f"{type(instance).__name__}.compute raised: {error}"
        outputs = output if isinstance(output, Mapping) else {"": output}
        if any(isinstance(value, list | tuple | Mapping) for value in outputs.values()):
            raise _build_error(instance, "`compute` returns a curve or a nested value, not a tensor or a dict of them.")
        arrays = {key: to_numpy(value) for key, value in outputs.items()}
        if (score_count := sum(array.size for array in arrays.values())) > _MAX_SCORE_COUNT:
            raise _build_error(instance, f"`compute` returns {score_count:,} values, more than {_MAX_SCORE_COUNT:,}.")
        return {
            "/".join(filter(None, map(str, (key, *index)))): float(value)
            for key, array in arrays.items()
            for index, value in np.ndenumerate(array)
        }

    @override
    def measure(self, batch: Batch) -> Any:
        samples: list[list[Tensor]] = []
        for index in range(len(batch)):
            arguments = [tensor for field in self.needs for tensor in _select_sample(batch[field], index)]
            transformed: Any = self._transform(*arguments) if self._transform else arguments
            samples.append([transformed] if is_tensor(transformed) else list(transformed))
        if self._metric.device != samples[0][0].device:
            self._metric.to(samples[0][0].device)
        states = [self._compute_state(arguments) for arguments in samples]
        self._check_batch_invariance(samples, states)
        self._compute_scores(states[0], 1)  # rejects an unsupported output now, not at the end of the run
        columns = {name: [state[name] for state in states] for name in states[0]}
        defaults = self._metric._defaults
        return {name: np.stack(values) if is_tensor(defaults[name]) else values for name, values in columns.items()}

    @override
    def pool(self, totals: Totals) -> Mapping[str, Any]:
        counts = next(iter(totals.counts.values()))
        sample_counts = [int(count.max()) for count in counts]
        outputs = [
            self._compute_scores({name: sums[index] for name, sums in totals.sums.items()}, count) if count else ""
            for index, count in enumerate(sample_counts)
        ]
        scores = [output if isinstance(output, dict) else {} for output in outputs]
        details: Any = next(filter(None, scores), None)
        if details is None:  # no set has a score, but their union may, and every call must return the same keys
            union = {name: sums.sum(0) for name, sums in totals.sums.items()}
            details = self._compute_scores(union, sum(sample_counts))
        reason = outputs[0] if isinstance(outputs[0], str) else "`compute` returned NaN or infinity"
        return {
            detail: Quantity(np.array([score.get(detail, np.nan) for score in scores]), reason=reason)
            for detail in ([""] if isinstance(details, str) else details)
        }


class _TorchMetric(_AdditiveTorchMetric):
    """A torchmetrics metric that also has lists, minima or maxima among its states."""

    @override
    def summarize(self, rows: Rows) -> Mapping[str, Any]:
        output = self._compute_scores(self._merge_states(rows.columns), len(rows))
        return {"": Quantity(None, reason=output)} if isinstance(output, str) else output


def wrap_torchmetric(
    metric: Any,
    fields: Sequence[Field],
    *,
    transform: Callable[..., Any] | None = None,
    name: str | None = None,
    unit: str = "",
    better: Better | None = None,
    resample: bool = False,
) -> Metric:
    """Turn a torchmetrics metric into a stateless one, whose score is its `compute` on all samples.

    Args:
        metric: A `torchmetrics.Metric`. It is copied, and its accumulated state is ignored.
        fields: The fields to pass to `update`, in order. A sample of a batched field is passed as a batch of one, a
            video as a batch of frames, and a tuple as several arguments.
        transform: Maps those tensors to the arguments of `update`, for example to convert frames to floats.
        name: The key of the scores. By default, the class name in snake case.
        unit: Shown beside the scores, which are not rescaled.
        better: The direction of improvement. By default, from the metric's `higher_is_better`.
        resample: Whether a metric with list states gets intervals, at the cost of 1,000 more calls of `compute` on
            all the data. Any other metric always does.

    Raises:
        UserError: If the metric's states cannot be merged exactly. One that turns out to depend on the batching, or
            to keep unregistered state, is rejected when it first measures.
    """
    _validate_metric(metric)
    if isinstance(fields, str | Mapping) or not fields:
        raise UserError(f"`fields` must list the field for each argument of `update`, in order; got {fields!r}.")
    template = metric.clone().eval()
    template.reset()
    reductions = set(_get_reductions(template).values())
    directions: dict[bool | None, Better] = {True: "higher", False: "lower", None: "neither"}
    return (_AdditiveTorchMetric if reductions <= _ADDITIVE_REDUCTIONS else _TorchMetric)(
        template,
        fields,
        transform,
        name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(metric).__name__.replace("IoU", "Iou")).lower(),
        unit,
        better or directions[metric.higher_is_better],
        resample or "cat" not in reductions,
    )
