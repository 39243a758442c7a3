"""A small recipe of each family, for runs in real processes. Each logs its samples, slowly enough to be killed."""

import os
import time
from pathlib import Path

import attrs
import numpy as np

import wmeval_sdk as wm


class Log(wm.Metric):
    def __init__(self, field):
        self.needs = (field,)

    def measure(self, batch):
        with Path(os.environ["CLUSTER_LOG"]).open("a") as log:
            log.write("".join(f"{sample.id}|{batch.part}\n" for sample in batch.samples))
        time.sleep(float(os.environ.get("CLUSTER_DELAY", 0)))
        return np.zeros(len(batch))


def use_small_work_units(recipe, field):
    task = type("SmallUnits", (type(recipe.task),), {"get_work_unit_size": lambda self, model: (2, 2)})
    return attrs.evolve(recipe, task=task(**recipe.task.options()), metrics=[*recipe.metrics, Log(field)])


def forecasting():
    from wmeval_plugins.forecasting.examples import PatchColour

    street = wm.dataset("synthetic-street", drives=12, training_drives=3, size=(56, 84))
    task = wm.task("depth", encoder=PatchColour(), training={"steps": 20, "crops": 7, "batch": 4})
    return use_small_work_units(wm.Recipe(dataset=street, task=task, metrics=["rmse"]), "true_depth")


def video():
    clips = np.random.default_rng(0).integers(256, size=(12, 5, 32, 32, 3), dtype=np.uint8)
    data = {f"clip{index}": clip for index, clip in enumerate(clips)}
    return use_small_work_units(
        wm.recipe("video-quality", data=data, metrics=["ssim", "flow_consistency"]), "frame_count"
    )


def driving():
    return use_small_work_units(wm.recipe("demo-closed-loop", limit=12), "drives")


MODELS = {"forecasting": "extrapolate", "video": "shuffled", "driving": "kinematic-idm"}
