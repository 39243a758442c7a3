"""NAVSIM's score. NAVSIM is not on PyPI and pins old libraries, so the peer is the reference scorer of the tests."""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.harness import BenchmarkCase, case, run_cli, select_device

PEER = "a loop with SciPy and shapely, the scene indexed once"
AGENT_COUNT = 100


def _make_scene_case(version, count):

    from tests.navsim.reference_implementation import ReferenceScorer
    from wmeval_plugins.driving.navsim.score import score_plans
    from wmeval_plugins.driving.navsim.synthetic import made_up_plans, made_up_scene

    scene = made_up_scene(104, version=version, agent_count=AGENT_COUNT)
    plans, peer_plan_count = made_up_plans(scene, count), min(count, 64)
    device = select_device()

    def run_peer():
        return [scores["score"] for scores in map(ReferenceScorer(scene), plans[:peer_plan_count])]

    return BenchmarkCase(
        input=f"{count:,} plans, {AGENT_COUNT} agents, on the {device}",
        run_wmeval=lambda: score_plans(scene, plans, device=device)["score"].cpu().numpy(),
        peer=run_peer,
        peer_name=PEER,
        peer_scale=count / peer_plan_count,
        atol=1e-6,
        repeat_count=3 if count > 1 else 20,
    )


@case
def pdms_of_one_scene(large, scratch):
    return _make_scene_case(1, 4096 if large else 1)


@case
def epdms_of_one_scene(large, scratch):
    return _make_scene_case(2, 4096 if large else 1)


@case
def navsim_simulate(large, scratch):
    from tests.navsim import reference_implementation
    from wmeval_plugins.driving.navsim.score import simulate
    from wmeval_plugins.driving.navsim.synthetic import made_up_plans, made_up_scene

    scene = made_up_scene(105)
    plans = made_up_plans(scene, 4096 if large else 1)
    return BenchmarkCase(
        input=f"{len(plans):,} plans",
        run_wmeval=lambda: simulate(scene, plans).numpy()[..., 3:],
        peer=lambda: [
            reference_implementation.simulate(scene.start, np.vstack([np.zeros(3), plan]))[:, 3:] for plan in plans[:64]
        ],
        peer_name="a loop with NumPy",
        peer_scale=max(len(plans) / 64, 1),
        repeat_count=3 if large else 20,
        atol=1e-6,
    )


def run_reference(cache, submission):
    """The mean score of a submission."""
    from tests.navsim.reference_implementation import ReferenceScorer
    from wmeval_plugins.driving.navsim.cache import read_scene
    from wmeval_plugins.driving.navsim.submissions import read_submission

    saved = read_submission(submission)
    plans = dict(zip(saved.ids, saved.poses[:, 0], strict=True))
    scenes = map(read_scene, Path(cache).rglob("*.pkl"))
    return 100 * np.mean([ReferenceScorer(scene)(plans[scene.id])["score"] for scene in scenes])


def _run_reference_script(cache, submission):
    code = "import sys; from benchmarks.bench_navsim import run_reference; print(run_reference(*sys.argv[1:]))"
    command = [sys.executable, "-c", code, cache, submission]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]).stdout)


def _make_submission_case(version, count, scratch, run, run_peer=run_reference, where="in this process"):
    """`run(cache, submission, metric)` returns the total."""
    from tests.navsim.files import write_cache, write_submission
    from wmeval_plugins.driving.navsim.synthetic import made_up_plans, made_up_scene

    # Frames a second apart have no extended comfort, which the reference scorer does not compute.
    scenes = [
        made_up_scene(200 + n // 8, version=version, frame=2 * (n % 8), agent_count=AGENT_COUNT) for n in range(count)
    ]
    plans = {scene.id: made_up_plans(scene, 1, seed)[0] for seed, scene in enumerate(scenes)}
    cache, submission = write_cache(scratch / "cache", scenes), write_submission(scratch / "submission.pkl", plans)
    return BenchmarkCase(
        input=f"{count} files of v{version}, {AGENT_COUNT} agents each",
        run_wmeval=functools.partial(run, cache, submission, ("pdms", "epdms")[version - 1]),
        peer=functools.partial(run_peer, cache, submission),
        peer_name=f"{PEER}, on our reader, {where}",
        atol=1e-4,
        repeat_count=1,
    )


def _run_command(cache, submission, metric):
    return run_cli("run", "navsim", "--data", cache, "--predictions", submission)[metric]


@case
def navsim_command_line(large, scratch):
    return _make_submission_case(2, 160 if large else 8, scratch, _run_command)


@case
def navsim_command_and_script(large, scratch):
    """Both sides include process start-up."""
    return _make_submission_case(
        2, 160 if large else 8, scratch, _run_command, _run_reference_script, "in a subprocess"
    )


@case
def navsim_in_python(large, scratch):
    import wmeval_sdk as wm

    def run(cache, submission, metric):
        return wm.evaluate(wm.recipe("navsim", data=cache), predictions=submission)[metric].value

    import wmeval_plugins.driving.navsim.task  # noqa: F401  (the peer has its imports done too)

    return _make_submission_case(1, 160 if large else 8, scratch, run)


@case
def navsim_on_scenes(large, scratch):
    import wmeval_sdk as wm
    from tests.navsim.reference_implementation import ReferenceScorer
    from wmeval_plugins.driving.datasets import Scenes
    from wmeval_plugins.driving.navsim import recorded
    from wmeval_plugins.driving.navsim.task import Navsim
    from wmeval_plugins.driving.synthetic import build_demo_scenes

    count = 20 if large else 1
    # The reference scorer has no extended comfort, and so the total.
    names = ("ego_progress", "drivable_area_compliance", "traffic_light_compliance", "lane_keeping", "history_comfort")

    def run_wmeval():
        result = wm.evaluate(
            wm.Recipe(dataset=Scenes(root=build_demo_scenes(count)), task=Navsim(), metrics=["scene_pdm"]), "log-replay"
        )
        return [result[f"scene_pdm/{name}"].value for name in names]

    def run_peer():
        drives = (
            drive
            for episode in Scenes(root=build_demo_scenes(count)).episodes()
            for drive in recorded.list_ego_sequences(episode)
        )
        scored = [
            ReferenceScorer(scene)(scene.human) for drive in drives for scene in recorded.read_recorded_scenes(drive)
        ]
        return [100 * np.mean([scores[name] for scores in scored]) for name in names]

    return BenchmarkCase(
        input=f"{23 * count} samples of 15 s drives at a crossroads",
        run_wmeval=run_wmeval,
        peer=run_peer,
        peer_name=f"{PEER}, on our scenes",
        atol=1e-4,
        repeat_count=1,
    )


def make_two_stage_case(pair_counts, scratch):
    import wmeval_sdk as wm
    from tests.navsim.two_stage_files import write_two_stage_cache

    options, plans = write_two_stage_cache(scratch, pair_counts, agent_count=100)
    predictions = {"ids": list(plans), "trajectories": np.array(list(plans.values()))}
    recipe = wm.recipe("navsim-two-stage", options=options)
    return BenchmarkCase(
        input=f"{2 * len(pair_counts)} + {2 * sum(pair_counts)} scenes of 100 agents on nine lanes",
        run_wmeval=lambda: wm.evaluate(recipe, predictions=predictions, progress=False)["epdms/combined"].value,
        repeat_count=1,
    )


@case
def navsim_two_stage(large, scratch):
    return make_two_stage_case([13] * 31 + [12] * 194 if large else [12] * 2, scratch)  # large is navhard's size
