"""Forecasting an encoder's features, which needs no labels and no head."""

from collections.abc import Iterator
from pathlib import Path
from typing import override

import attrs

import wmeval_sdk as wm
from wmeval_plugins.forecasting.examples import build_street_example
from wmeval_plugins.forecasting.feature_encoder import FeatureEncoder
from wmeval_plugins.forecasting.frame_fields import FRAME_FIELDS
from wmeval_plugins.forecasting.inference import ForecastingJob
from wmeval_plugins.forecasting.probe import Probe
from wmeval_plugins.forecasting.stream import PRESENT, ForecastBatch
from wmeval_plugins.forecasting.task import ForecastingTask, Readout


def _read_features(forecasts: ForecastBatch) -> Iterator[wm.Batch]:
    if forecasts.horizon != PRESENT:
        fields = {
            "predicted_features": forecasts.predicted_features[:, 0],
            "true_features": forecasts.true_features[:, 0],
        }
        if forecasts.context_features is not None:
            fields["context_features"] = forecasts.context_features[:, 0]
        yield wm.Batch(forecasts.samples, fields, forecasts.horizon)


@attrs.frozen(kw_only=True)
class Features(ForecastingTask):
    """Forecast the features (B, h, w, D) of full frames.

    Distances between the features of different encoders are not comparable, so the encoder is part of the protocol.
    """

    fields = ("predicted_features", "true_features", "context_features", *FRAME_FIELDS)
    context_field = "context_features"
    model_options = ("prediction_type", "axes", "value_range")
    protocol_setup = ("space", "space_probe")

    @override
    def build_readout(self, job: ForecastingJob, encoder: FeatureEncoder) -> Readout:
        policy = self.build_geometry_policy(job.model)
        fit_suffix = f", {policy.format_fit()}" if policy.fixed_size else ""
        job.record_setup("space", f"{encoder.name} ({encoder.signature[-12:]}){fit_suffix}")
        if encoder.is_user_defined:
            size = policy.compute_geometry(job.samples[0].episode.size).windows.window
            probe = job.ranks.gather(Probe.measure(encoder, size))[0]
            job.record_setup("space_probe", {"probe_values": probe.values, "probe_tolerance": probe.tolerance})
        return _read_features

    @classmethod
    @override
    def examples(cls, folder: Path) -> Iterator[wm.Example]:
        yield build_street_example(cls)
