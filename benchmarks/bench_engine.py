"""The engine's overhead: with a trivial metric, for intervals and comparisons, and at startup."""

import subprocess
import sys

import attrs
import numpy as np

import wmeval_sdk as wm
from benchmarks.harness import BenchmarkCase, case
lazy from wmeval_sdk.results.aggregation import ListingSummary, aggregate_result
lazy from wmeval_sdk.results.evaluation_data import EvaluationData, SampleIndex


@attrs.frozen
class EmptyEpisodes(wm.Dataset):
    count: int

    def episodes(self):
        return [wm.Episode(str(index)) for index in range(self.count)]


@attrs.frozen
class Windows(wm.Task):
    """Yields each sample's index as its only field."""

    samples_per_episode: int = 1
    fields = ("sample_index",)

    def samples(self, dataset, model):
        for index, episode in enumerate(dataset.episodes()):
            for sample_index in range(index * self.samples_per_episode, (index + 1) * self.samples_per_episode):
                yield wm.Sample(str(sample_index), episode, sample_index)

    def prepare(self, job):
        return lambda samples: [wm.Batch(samples, {"sample_index": np.array([sample.locator for sample in samples])})]


@wm.mean_metric(better="lower")
def trivial(sample_index):
    return sample_index


def _build_engine_case(episode_count, samples_per_episode, scratch):
    recipe = wm.Recipe(dataset=EmptyEpisodes(episode_count), task=Windows(samples_per_episode), metrics=[trivial])
    directories = (scratch / str(attempt) for attempt in range(9))

    def run_wmeval():
        value = wm.evaluate(recipe, wm.ModelAdapter(), out=next(directories))["trivial"].value
        assert value == (episode_count * samples_per_episode - 1) / 2

    return BenchmarkCase(
        input=f"{episode_count * samples_per_episode:,} samples in {episode_count:,} episodes",
        run_wmeval=run_wmeval,
        target="20 µs a sample",
    )


@case
def engine(large, scratch):
    return _build_engine_case(20_000 if large else 2_000, 50, scratch)


@case
def engine_many_episodes(large, scratch):
    return _build_engine_case(1_000_000 if large else 100_000, 1, scratch)


@case
def intervals_and_compare(large, scratch):
    """Three horizons of mIoU for two models, from rows to the paired table."""
    video_count, samples_per_episode, class_count = (343, 53, 124) if large else (34, 53, 19)
    miou = wm.metric("miou", rule="labelled", classes=tuple(map(str, range(class_count))), movable=())
    recipe = wm.Recipe(dataset=EmptyEpisodes(video_count), task=Windows(samples_per_episode), metrics=[trivial])
    provenance = wm.evaluate(recipe, wm.ModelAdapter()).provenance
    index = SampleIndex.from_samples(list(recipe.task.samples(recipe.dataset, None)))
    samples, parts = (
        np.tile(np.arange(video_count * samples_per_episode), 3),
        np.repeat(["present", "short", "mid"], video_count * samples_per_episode),
    )
    runs = []
    for random in map(np.random.default_rng, (0, 1)):
        counts = random.integers(1000, size=(len(samples), 3, class_count), dtype=np.int32)
        counts[:, 1:] += counts[:, :1]
        runs.append(EvaluationData({"miou": wm.Rows({"counts": counts}, samples, samples, parts)}, [], [], {}, {}, {}))

    def run_wmeval():
        wm.compare(*(aggregate_result(run, index, [miou], ListingSummary(), provenance) for run in runs)).format(
            "latex"
        )

    return BenchmarkCase(
        input=f"2 runs, {video_count} videos, {video_count * samples_per_episode:,} windows, {class_count} classes",
        run_wmeval=run_wmeval,
        target="2 s",
    )


@case
def startup(large, scratch):
    def run_python(*arguments):
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)

    command = "list" if large else "--help"
    return BenchmarkCase(
        input=f"`wmeval {command}`",
        run_wmeval=lambda: run_python("-m", "wmeval_sdk", command),
        peer=lambda: run_python("-c", "import torch"),
        peer_name="`import torch`",
        target="4x" if large else "",
        repeat_count=7,
    )
