"""The signal-recognition task."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, override

import attrs
import numpy as np
from PIL import Image

import wmeval_sdk as wm
from wmeval_plugins.driving.perception.signal_dataset import LabelledLight, LightLog, LightSample, Signals, read_signals
from wmeval_plugins.driving.perception.signal_names import format_signal, parse_signal
from wmeval_sdk.geometry import resize, scale_to_short_side
from wmeval_sdk.media import Frame, prefetch, read_image
from wmeval_sdk.storage import digest

_BATCH_SIZE = 16
_THUMBNAIL_SIDE = 96


def _parse_predictions(predictions: Iterable[Any], source: str) -> list[int]:
    try:
        return [parse_signal(prediction if prediction is None else str(prediction)) for prediction in predictions]
    except ValueError as error:
        raise wm.UserError(f"{source}: {error}") from error


@attrs.frozen(kw_only=True, eq=False)
class SavedSignals(wm.SavedPredictions):
    """Saved signal predictions, by light id."""

    _label: str
    _signals: Mapping[str, int]

    version = 2

    @property
    @override
    def name(self) -> str:
        return self._label

    @override
    def options(self) -> dict[str, Any]:
        return {}  # the run records the digest of the predictions

    @override
    def validate(self, task: wm.Task, samples: Sequence[LightSample]) -> None:
        if missing := [sample.id for sample in samples if sample.id not in self._signals]:
            raise wm.UserError(
                f"The predictions lack {wm.first_few(missing)}. Add each, with the signal `none` for no prediction."
            )

    @override
    def compute_digest(self, task: wm.Task, samples: Sequence[LightSample]) -> str:
        return digest(np.array(self.get_signals(samples)))[:16]

    def get_signals(self, samples: Sequence[LightSample]) -> list[int]:
        """Return the bit mask of each sample's predicted signal."""
        return [self._signals[sample.id] for sample in samples]


def _predict_signals(job: wm.Job, model: wm.SignalAdapter, lights: Sequence[LabelledLight]) -> list[int]:
    if missing_ids := [light.id for light in lights if light.image is None]:
        raise wm.UserError(f"{model.name} needs an image of {wm.first_few(missing_ids)}. Fill in the column `image`.")
    paths = list(dict.fromkeys(light.image for light in lights if light.image))
    decoded = dict(zip(paths, prefetch(functools.partial(read_image, path) for path in paths), strict=True))
    images = [decoded[light.image] for light in lights if light.image]
    boxes = [light.box or (0, 0, *image.shape[1::-1]) for light, image in zip(lights, images, strict=True)]
    ids = [light.id for light in lights]
    predictions = model.read(
        wm.Sightings(ids=ids, seeds=[*map(job.seed_of, ids)], images=images, boxes=np.array(boxes, float))
    )
    if isinstance(predictions, str) or len(predictions) != len(lights):
        raise wm.UserError(f"{model.name} must return a list with a signal for each of the {len(lights)} lights.")
    return _parse_predictions(predictions, model.name)


def _build_thumbnail(light: LabelledLight) -> Frame:
    """Return a thumbnail of the light's box with a margin."""
    assert light.image
    image = Image.fromarray(read_image(light.image))
    if light.box:
        margin = (light.box[3] - light.box[1]) / 2 + 1
        edges = np.add(light.box, [-margin, -margin, margin, margin]).clip(0, [image.width, image.height] * 2)
        image = image.crop((*np.minimum(edges[:2], edges[2:] - 1), *edges[2:]))
    return resize(np.asarray(image), scale_to_short_side((image.height, image.width), _THUMBNAIL_SIDE))


def _build_batch(samples: Sequence[LightSample], codes: Sequence[int]) -> wm.Batch:
    lights = [sample.locator for sample in samples]
    true_names, predicted_names = [format_signal(light.signal) for light in lights], list(map(format_signal, codes))

    def draw_picture(index: int) -> wm.Picture:
        light = lights[index]
        # Saved predictions can be scored without the images.
        if not (light.image and light.image.is_file()):
            return {}
        return {f"{true_names[index]}, read as {predicted_names[index]}": _build_thumbnail(light)}

    fields = {"true_signal": true_names, "predicted_signal": predicted_names, "tags": [light.tags for light in lights]}
    return wm.Batch(samples, fields, draw=draw_picture if any(light.image for light in lights) else None)


@attrs.frozen(kw_only=True)
class SignalRecognition(wm.Task):
    """Classifies each traffic light with a `SignalAdapter`, or looks it up in saved predictions.

    Batches have one entry per light in `true_signal` and `predicted_signal` (names such as `green_left` or `none`),
    and in `tags` (a dict).
    """

    accepts = (wm.SignalAdapter, SavedSignals)
    fields = ("true_signal", "predicted_signal", "tags")

    @override
    def read_predictions(self, predictions: Any) -> wm.ModelAdapter:
        if isinstance(predictions, Path):
            return SavedSignals(label=predictions.stem, signals=read_signals(predictions.expanduser(), "prediction")[1])
        if not isinstance(predictions, Mapping):
            raise wm.UserError(
                f"`predictions` must be a CSV file, or a dict from id to signal; got {type(predictions).__name__}."
            )
        codes = _parse_predictions(predictions.values(), "The predictions")
        return SavedSignals(label="predictions", signals=dict(zip(map(str, predictions), codes, strict=True)))

    @override
    def plan(self, model: wm.ModelAdapter) -> dict[str, Any]:
        return {"reads_images": isinstance(model, wm.SignalAdapter)}

    @override
    def get_work_unit_size(self, model: wm.ModelAdapter) -> tuple[int, int]:
        return (4096, 4096) if isinstance(model, SavedSignals) else (256, 256)

    @override
    def samples(self, dataset: wm.Dataset, model: wm.ModelAdapter) -> Iterator[wm.Sample]:
        for log in dataset.episodes():
            if not isinstance(log, LightLog):
                raise wm.UserError(f"{dataset.name} has no labelled traffic lights. Use the dataset signals.")
            yield from (wm.Sample(light.id, log, light) for light in log.lights)

    @override
    def prepare(self, job: wm.Job[wm.SignalAdapter | SavedSignals, LightSample]) -> wm.Runner:
        model = job.model
        if isinstance(model, SavedSignals):
            return lambda samples: [_build_batch(samples, model.get_signals(samples))]

        def run_samples(samples: Sequence[LightSample]) -> Iterator[wm.Batch]:
            for chunk in itertools.batched(samples, _BATCH_SIZE, strict=False):
                yield _build_batch(chunk, _predict_signals(job, model, [sample.locator for sample in chunk]))

        return run_samples

    @classmethod
    @override
    def examples(cls, directory: Path) -> Iterable[wm.Example]:
        colours = {"red": (255, 30, 20), "yellow": (255, 200, 0), "green": (0, 220, 120)}
        lines = ["id,signal,image,weather"]
        for index, (signal, colour) in enumerate(colours.items()):
            image = np.full((48, 16, 3), 25, np.uint8)
            image[16 * index + 3 : 16 * index + 13, 3:13] = colour
            Image.fromarray(image).save(directory / f"{index}.png")
            lines.append(f"light{index},{signal},{index}.png,{'rain' if index else 'clear'}")
        (directory / "labels.csv").write_text("\n".join(lines))
        predictions = {"light0": "red", "light1": "red", "light2": "green"}
        yield wm.Example(Signals(root=directory), cls(), cls().read_predictions(predictions))
