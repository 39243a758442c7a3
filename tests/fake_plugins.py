"""A small family of plugins: guessing numbers. It exercises the engine without a network."""

import os
import time
from pathlib import Path

import attrs
import numpy as np

import wmeval_sdk as wm


@attrs.frozen(eq=False)
class Series(wm.Episode):
    values: np.ndarray


@attrs.frozen(kw_only=True)
class Numbers(wm.Dataset):
    """Episodes of numbers around a level of their own."""

    episodes_count: int = 12
    length: int = 5
    draw: int = 0

    def episodes(self):
        random = np.random.default_rng(self.draw)
        for index in range(self.episodes_count):
            values = random.normal() + 0.3 * random.normal(size=self.length)
            yield Series(f"e{index}", values, tags={"parity": "odd" if index % 2 else "even"})


@attrs.frozen(kw_only=True)
class Guesser(wm.ModelAdapter):
    scale: float = 0.0
    noise: float = 0.0
    fails_on: tuple[str, ...] = ()

    def guess(self, ids, truth):
        if broken := set(ids) & set(self.fails_on):
            raise ArithmeticError(f"cannot guess {len(broken)}")
        if log := os.environ.get("TOY_LOG"):
            with Path(log).open("a") as file:
                file.write("".join(f"{name}\n" for name in ids))
        time.sleep(float(os.environ.get("TOY_DELAY", 0)))
        return self.scale * truth + self.noise * np.random.normal(size=len(ids))


def apply(network, numbers):
    """A torch network's guesses, wherever the run has put it."""
    return network(next(network.parameters()).new_tensor(numbers)[:, None])[:, 0].cpu().numpy()


@attrs.frozen(kw_only=True)
class Guessing(wm.Task):
    unit: int = 10

    fields = ("guess", "truth")

    def samples(self, dataset, model):
        for episode in dataset.episodes():
            yield from (wm.Sample(f"{episode.id}/{at}", episode, at) for at in range(len(episode.values)))

    def get_work_unit_size(self, model):
        return self.unit, self.unit

    def prepare(self, job):
        def run(samples):
            truth = np.array([sample.episode.values[sample.locator] for sample in samples])
            guess = job.model.guess([sample.id for sample in samples], truth)

            def draw(index):
                return {"guess": [{"role": "prediction", "points": [[0, 0], [1, float(guess[index])]]}]}

            yield wm.Batch(samples, {"guess": guess, "truth": truth}, draw=draw)

        return run

    @classmethod
    def examples(cls, directory):
        yield wm.Example(Numbers(episodes_count=2, length=3), cls(), Guesser(scale=0.5))


@wm.mean_metric(better="lower", unit="m")
def error(guess, truth):
    """The absolute error."""
    return np.abs(guess - truth)


def guessing():
    return wm.Recipe(dataset=Numbers(), task=Guessing(), metrics=[error])


@wm.hookimpl
def wmeval_datasets():
    return {"numbers": Numbers}


@wm.hookimpl
def wmeval_tasks():
    return {"guessing": Guessing}


@wm.hookimpl
def wmeval_adapters():
    return {"guesser": Guesser}


@wm.hookimpl
def wmeval_metrics():
    return {"error": error}


@wm.hookimpl
def wmeval_recipes():
    return {"guessing": guessing}
