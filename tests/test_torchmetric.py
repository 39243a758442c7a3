import numpy as np
import pytest
import torch
import torchmetrics as tm
from torchmetrics import classification, image

import wmeval_sdk as wm
from wmeval_sdk.testing import check_metric

GENERATOR = torch.Generator().manual_seed(0)
SCORES = torch.rand(24, 3, 5, generator=GENERATOR)
FIELDS = {
    "scores": SCORES.softmax(1),
    "labels": torch.randint(3, (24, 5), generator=GENERATOR),
    "predicted": SCORES[:, 0, 0],
    "true": (SCORES[:, 0, 0] + SCORES[:, 1, 0]).numpy(),
    "predicted_pairs": SCORES[:, 0, :2],
    "true_pairs": SCORES[:, 0, :2] + SCORES[:, 1, :2],
}
CLASSIFICATION, REGRESSION = ("scores", "labels"), ("predicted", "true")


class Indices(wm.Dataset):
    def episodes(self):
        return [wm.Episode(str(index), tags={"parity": str(index % 2)}) for index in range(24)]


class Lookup(wm.Task):
    fields = tuple(FIELDS)

    def get_work_unit_size(self, model):
        return 5, 5

    def prepare(self, job):
        def run_samples(samples):
            indices = [int(sample.id) for sample in samples]
            yield wm.Batch(samples, {name: values[indices] for name, values in FIELDS.items()})

        return run_samples


def evaluate(metric, **options):
    return wm.evaluate(wm.Recipe(dataset=Indices(), task=Lookup(), metrics=[metric]), wm.ModelAdapter(), **options)


def compute_directly(metric, fields, rows=slice(None)):
    metric = metric.clone()
    metric.update(*(torch.as_tensor(FIELDS[field][rows]) for field in fields))
    return metric.compute().flatten().tolist()


class SmoothedSum(tm.Metric):
    def __init__(self, reduction="sum"):
        super().__init__()
        self.add_state("total", torch.tensor(10.0), reduction)

    def update(self, values):
        self.total += values.sum()

    def compute(self):
        return self.total


class SumOfBatchMeans(SmoothedSum):
    def update(self, values):
        self.total += values.mean()


class UnregisteredCounter(SmoothedSum):
    count = 0

    def update(self, values):
        self.count += len(values)


@pytest.mark.parametrize(
    ("metric", "fields", "has_interval"),
    [
        (classification.MulticlassJaccardIndex(3), CLASSIFICATION, True),
        (classification.MulticlassF1Score(3, average=None), CLASSIFICATION, True),
        (classification.MulticlassAUROC(3), CLASSIFICATION, False),
        (classification.MulticlassCalibrationError(3), CLASSIFICATION, False),
        (tm.MeanSquaredError(squared=False), REGRESSION, True),
        (tm.R2Score(multioutput="raw_values"), ("predicted_pairs", "true_pairs"), True),
        (tm.SpearmanCorrCoef(), REGRESSION, False),
        (tm.MaxMetric(), ("predicted",), True),
        (SmoothedSum(), ("predicted",), True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_scores_match_torchmetrics_on_all_data(metric, fields, has_interval):
    result = evaluate(wm.wrap_torchmetric(metric, fields))
    assert list(result.scalars().values()) == pytest.approx(compute_directly(metric, fields), rel=1e-5)
    assert all((score.low is not None) == has_interval for score in result.values())
    assert not metric.update_called


def test_slices_resume_and_identity(tmp_path):
    metric = classification.MulticlassAccuracy(3)
    metric.update(FIELDS["labels"], FIELDS["labels"])  # accumulated state must not leak into the scores
    result = evaluate(wm.wrap_torchmetric(metric, CLASSIFICATION), out=tmp_path)
    metric.reset()
    score = result.by("parity")["1"]["multiclass_accuracy"]
    assert [score.value] == pytest.approx(compute_directly(metric, CLASSIFICATION, slice(1, None, 2)))
    assert score.better == "higher"
    assert dict(evaluate(wm.wrap_torchmetric(metric, CLASSIFICATION), out=tmp_path)) == dict(result)
    with pytest.raises(wm.UserError, match="average"):
        evaluate(wm.wrap_torchmetric(type(metric)(3, average="micro"), CLASSIFICATION), out=tmp_path)


def test_resample_gives_list_states_an_interval():
    score = evaluate(wm.wrap_torchmetric(tm.SpearmanCorrCoef(), REGRESSION, name="rho", resample=True))["rho"]
    assert score.low < score.value < score.high


@pytest.mark.parametrize(
    ("metric", "fields", "message"),
    [
        (tm.PearsonCorrCoef(), REGRESSION, "dist_reduce_fx=None"),
        (tm.MetricCollection([tm.R2Score()]), REGRESSION, "collection"),
        (tm.R2Score() + tm.R2Score(), REGRESSION, "other metrics"),
        (tm.R2Score, REGRESSION, "must be an instance"),
        (tm.R2Score(), "predicted", "`fields` must list"),
        (image.StructuralSimilarityIndexMeasure(), REGRESSION, "data_range"),
        (classification.MulticlassConfusionMatrix(300), CLASSIFICATION, "90,000 numbers"),
        (classification.MulticlassROC(3), CLASSIFICATION, "curve"),
        (SmoothedSum("mean"), ("predicted",), "mean over batches"),
        (SumOfBatchMeans(), ("predicted",), "split into batches"),
        (UnregisteredCounter(), ("predicted",), "add_state"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unsupported_metric_is_rejected_with_reason(metric, fields, message):
    with pytest.raises(wm.UserError, match=message):
        evaluate(wm.wrap_torchmetric(metric, fields))


def scale_frames(generated, real):
    return generated / 255, real / 255


def test_video_frames_match_torchmetrics():
    real, generated = np.random.default_rng(0).integers(256, size=(2, 3, 4, 16, 16, 3), dtype=np.uint8)
    psnr = image.PeakSignalNoiseRatio(1.0)
    recipe = wm.recipe(
        "video-quality",
        data=dict(zip("abc", real, strict=True)),
        metrics=[wm.wrap_torchmetric(psnr, ["paired_frames"], transform=scale_frames, name="pooled_psnr")],
    )
    result = wm.evaluate(recipe, predictions=dict(zip("abc", generated, strict=True)))
    expected = psnr(torch.from_numpy(generated) / 255, torch.from_numpy(real) / 255)
    assert result["pooled_psnr"].value == pytest.approx(float(expected), rel=1e-5)


def test_wrapped_metrics_pass_check_metric():
    jaccard = classification.MulticlassJaccardIndex(19, ignore_index=255)
    check_metric(wm.wrap_torchmetric(jaccard, ("predicted_labels", "true_labels")))
    ssim = image.StructuralSimilarityIndexMeasure(data_range=1.0)
    check_metric(wm.wrap_torchmetric(ssim, ["paired_frames"], transform=scale_frames))
    spearman = wm.wrap_torchmetric(tm.SpearmanCorrCoef(), ["paired_frames"], transform=compute_brightness)
    check_metric(spearman)


def compute_brightness(*videos):
    return [video.float().mean((1, 2, 3)) for video in videos]
