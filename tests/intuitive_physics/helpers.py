"""Scoring given surprise curves through the engine."""

import attrs

import wmeval_sdk as wm


@attrs.frozen(eq=False)
class _CurvePair(wm.Episode):
    possible: dict
    impossible: dict


@attrs.frozen(eq=False)
class _CurveDataset(wm.Dataset):
    root: list

    def episodes(self):
        return self.root


class _CurveTask(wm.Task):
    fields = ("possible_surprise", "impossible_surprise")

    def prepare(self, job):
        def run(samples):
            curves = [[getattr(sample.episode, label) for sample in samples] for label in ("possible", "impossible")]
            yield wm.Batch(samples, dict(zip(self.fields, curves, strict=True)))

        return run


def score_curves(metric, possible, impossible, properties=None):
    """Return the result of `metric` on pairs of videos, each a dict of curves by setting."""
    pairs = [
        _CurvePair(str(index), *curves, tags={"property": properties[index] if properties else "all"})
        for index, curves in enumerate(zip(possible, impossible, strict=True))
    ]
    recipe = wm.Recipe(dataset=_CurveDataset(pairs), task=_CurveTask(), metrics=[metric])
    return wm.evaluate(recipe, "copy-last", progress=False)
