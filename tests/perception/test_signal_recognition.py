import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import wmeval_sdk as wm
from wmeval_plugins.driving.perception.signal_metrics import confusion_matrix
from wmeval_plugins.driving.perception.signal_names import format_signal, parse_signal

LABELS = """id,signal,weather,glare
a,red,clear,
b,red,rain,yes
c,yellow,rain,
d,green,clear,yes
e,green_left,Rain,yes
f,green,clear,
"""
PREDICTIONS = {"a": "red", "b": "red", "c": "red", "d": "green", "e": "green", "f": "green"}


def evaluate_signals(directory, labels=LABELS, predictions=PREDICTIONS, **settings):
    (directory / "labels.csv").write_text(labels)
    return wm.evaluate(wm.recipe("signal-recognition", data=directory, **settings), predictions=predictions)


def test_accuracy_and_confusion_match_expected_counts(tmp_path, wmeval):
    (tmp_path / "Labels.CSV").write_text(LABELS)
    rows = "".join(f"{name};{signal.upper()}\n" for name, signal in reversed(PREDICTIONS.items()))
    (tmp_path / "model.csv").write_text(f"Readings of Monday\n\nID;Prediction\n{rows}")
    scores = wmeval.json("run", "signal-recognition", "--data", tmp_path, "--predictions", tmp_path / "model.csv")[
        "scores"
    ]
    accuracy = {
        key.partition("/")[2]: (round(score["value"], 1), score["n"])
        for key, score in scores.items()
        if "accuracy" in key
    }
    assert accuracy == {
        "": (66.7, 6),
        "worst_subset": (33.3, 3),
        "glare=yes": (66.7, 3),
        "weather=clear": (100, 3),
        "weather=rain": (33.3, 3),
    }
    counts = {key.partition("/")[2]: score["value"] for key, score in scores.items() if "confusion" in key}
    overall = {key: count for key, count in counts.items() if "=" not in key}
    assert len(overall) == 1 + 4 * 4
    assert {key: count for key, count in overall.items() if count} == {
        "errors": 2, "red/red": 2, "yellow/red": 1, "green/green": 2, "green_left/green": 1,
    }  # fmt: skip
    assert {key for key in counts if "rain" in key} == {
        f"weather=rain/{cell}" for cell in ("red/red", "yellow/red", "green_left/green")
    }


def test_none_prediction_is_incorrect_and_missing_prediction_raises(tmp_path):
    result = evaluate_signals(tmp_path, predictions=PREDICTIONS | {"a": None})
    assert (result["signal_accuracy"].value, result["signal_confusion/red/none"].value) == (50, 1)
    with pytest.raises(wm.UserError, match="lack b, c, d, e, f"):
        evaluate_signals(tmp_path, predictions={"a": "red"})


def test_worst_subset_without_tags_is_null(tmp_path):
    worst = evaluate_signals(tmp_path, options={"dataset.tags": ()})["signal_accuracy/worst_subset"]
    assert (worst.value, worst.reason) == (None, "the data has no tags")


def test_worst_subset_ignores_empty_subset(tmp_path):
    result = evaluate_signals(tmp_path, "id,signal,weather\na,red,clear\nb,red,rain", limit=1)
    assert result["signal_accuracy/worst_subset"].value == 100
    assert {result[f"signal_accuracy/weather={weather}"].value for weather in ("clear", "rain")} == {100, None}


def test_logs_are_episodes_and_stored_run_slices_by_tag(tmp_path):
    rows = [f"l{i},red,log{i // 3},{'rain' if i < 30 else 'fog'},{'yes' * (i % 2)}" for i in range(60)]
    (tmp_path / "labels.csv").write_text("\n".join(["id,signal,log,weather,glare", *rows]))
    predictions = {f"l{i}": "red" if i < 45 else "off" for i in range(60)}
    wm.evaluate(wm.recipe("signal-recognition", data=tmp_path), predictions=predictions, out=tmp_path / "run")
    result = wm.load(tmp_path / "run")
    assert (result["signal_accuracy"].episodes, result["signal_accuracy/glare=yes"].n) == (20, 30)
    assert result["signal_accuracy"].low < 75 < result["signal_accuracy"].high
    assert result["signal_accuracy/worst_subset"].low is None
    assert result.by("weather")["fog"]["signal_confusion/red/off"].value == 15


def test_adapter_receives_images_and_boxes(tmp_path):
    class Hue(wm.SignalAdapter):
        def read(self, sightings):
            centres = (sightings.boxes[:, :2] + sightings.boxes[:, 2:]).astype(int) // 2
            colours = [image[y, x] for image, (x, y) in zip(sightings.images, centres, strict=True)]
            return ["red" if red > green else "green" for red, green, _ in colours]

    image = np.zeros((20, 60, 3), np.uint8)
    image[:, :20, 0] = image[:, 20:, 1] = 255
    Image.fromarray(image).save(tmp_path / "street.png")
    rows = "a,red,street.png,2,2,18,18\nb,green,street.png,,,,\nc,yellow,street.png,42,2,58,18"
    (tmp_path / "labels.csv").write_text(f"id,signal,image,left,top,right,bottom\n{rows}")
    result = wm.evaluate(wm.recipe("signal-recognition", data=tmp_path), Hue())
    assert (result["signal_accuracy"].value, result["signal_accuracy"].episodes) == (pytest.approx(200 / 3), 1)
    assert list(result.pictures[0]["panels"]) == ["yellow, read as green"]


@pytest.mark.parametrize(
    ("output", "message"), [(["red"] * 99, "a signal for each"), ("red", "a signal for each"), (None, "'nan' is not")]
)
def test_invalid_adapter_output_is_rejected(tmp_path, output, message):
    class Broken(wm.SignalAdapter):
        def read(self, sightings):
            return output or [np.nan] * len(sightings.ids)

    (example,) = wm.task("signal-recognition").examples(tmp_path)
    with pytest.raises(wm.UserError, match=f"broken.*{message}"):
        wm.evaluate(wm.recipe("signal-recognition", data=example.dataset.root), Broken())


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("id,signal\na,red\na,green", "line 3: 'a' is on line 2 too"),
        ("id,signal,weather\na,red,Rain\nb,red,rain.", "line 3: 'rain.' and 'rain' may be one weather"),
        ("id,signal\na,purple", "line 2: 'purple' is not a signal"),
        ("id,signal\na,green ←", "is not a signal"),
        ("id,signal\na,left", "is not a signal"),
        ("id,signal\na,red\nb,", "line 3: the light has no true signal"),
        ("id,signal,left\na,red,4", "the box needs"),
        ("id,signal,time\n" + "".join(f"l{i},red,{i}\n" for i in range(60)), r"dataset\.tags"),
    ],
)
def test_invalid_labels_are_rejected(tmp_path, labels, message):
    with pytest.raises(wm.UserError, match=message):
        evaluate_signals(tmp_path, labels)


def test_parse_signal_normalizes_spellings():
    spellings = ["green_left", "Green left arrow", "left-green", "GreenLeft", "goLeft", " GREEN LEFT "]
    assert {format_signal(parse_signal(text)) for text in spellings} == {"green_left"}
    assert format_signal(parse_signal("Amber + red")) == "red_yellow"


@given(st.lists(st.tuples(*2 * [st.sampled_from(["red", "yellow", "green", "red_left", "off"])]), min_size=1))
def test_confusion_matrix_counts_each_pair(pairs):
    names, counts = confusion_matrix(*zip(*pairs, strict=True))
    assert counts.tolist() == [[pairs.count((true, read)) for read in names] for true in names]
    assert counts.sum() == len(pairs)
