"""Real processes: killed, resumed, racing and under torchrun."""

import contextlib
import functools
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

import wmeval_sdk as wm
from tests import fake_plugins
from tests.sdk import cluster
from wmeval_sdk.results.evaluation_data import EvaluationData

FAKE_RUN = ["-m", "wmeval_sdk", "run", "guessing", "--plugin", fake_plugins.__file__, "--model", "guesser", "--json"]
VERIFIED_SAMPLE_LIMIT = 4  # two work units


def get_launcher(ranks):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), "--rdzv-backend", "c10d"]
    return [sys.executable, *([*torchrun, "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"] * (ranks > 1))]


def run_to_completion(command, **environment):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)  # which also shows that one rank alone printed


def flatten_scores(document):
    fields = [(key, field) for key in document["scores"] for field in ("value", "low", "high", "n")]
    return {(key, f): value for key, f in fields if (value := document["scores"][key][f]) is not None}


def list_work_units(out):
    return set(Path(out).glob("units/*.safetensors"))


def interrupt_run(command, out, generator, sign=signal.SIGKILL, **environment):
    """Stop a run at a random moment after it has committed one more unit."""
    before = len(list_work_units(out))
    restore_sigint = functools.partial(
        signal.signal, signal.SIGINT, signal.SIG_DFL
    )  # a job in the background ignores it
    with subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.DEVNULL, preexec_fn=restore_sigint
    ) as process:
        while len(list_work_units(out)) == before and process.poll() is None:
            time.sleep(0.01)
        time.sleep(generator.uniform(0, 0.15))
        process.send_signal(sign)
    assert process.returncode != 0
    with pytest.raises(wm.UserError, match="not finished"):
        wm.load(out)


def read_committed_ids(out):
    ids = json.loads((out / "samples.json").read_text())["samples"]
    return {
        ids[at]
        for file in list_work_units(out)
        for at in EvaluationData.from_bytes(file.read_bytes()).rows["log"].samples
    }


@pytest.mark.parametrize("family", cluster.MODELS)
def test_killed_resumed_and_sharded_runs_match_single_run(family, tmp_path, monkeypatch):
    log, out, generator = tmp_path / "log", tmp_path / "run", random.Random(family)
    monkeypatch.setenv("CLUSTER_LOG", str(log))
    run = ["-m", "wmeval_sdk", "run", f"{cluster.__file__}:{family}", "--model", cluster.MODELS[family], "--json"]

    def read_measured_lines():
        lines = Counter(log.read_text().split())
        log.unlink()
        return lines

    reference = wm.evaluate(getattr(cluster, family)(), cluster.MODELS[family], precision="float32")
    expected, all_lines = pytest.approx(flatten_scores(reference.to_json()), rel=1e-6), read_measured_lines()
    run += ["--precision", "float32"]

    # With an empty cache, the ranks also train the head together.
    assert flatten_scores(run_to_completion([*get_launcher(2), *run], WMEVAL_CACHE=str(tmp_path / "cache"))) == expected
    assert read_measured_lines() == all_lines

    done = set()
    for _ in range(2):
        interrupt_run([*get_launcher(1), *run, "--out", out], out, generator, CLUSTER_DELAY="0.15")
        assert len(done & {line.partition("|")[0] for line in read_measured_lines()}) <= VERIFIED_SAMPLE_LIMIT
        done = read_committed_ids(out)
    assert flatten_scores(run_to_completion([*get_launcher(3), *run, "--out", out])) == expected
    lines = read_measured_lines()
    recomputed = {line for line in lines if line.partition("|")[0] in done}
    assert 0 < len({line.partition("|")[0] for line in recomputed}) <= VERIFIED_SAMPLE_LIMIT
    assert lines == {line: 1 for line in all_lines if line.partition("|")[0] not in done or line in recomputed}


def test_interrupted_run_resumes_once_under_two_processes(tmp_path):
    command, log = [sys.executable, *FAKE_RUN, "--out", tmp_path / "run"], tmp_path / "log"
    interrupt_run(command, tmp_path / "run", random.Random(0), signal.SIGINT, TOY_DELAY="0.2")
    missing = 60 - 10 * len(list_work_units(tmp_path / "run"))
    environment = os.environ | {"TOY_DELAY": "0.2", "TOY_LOG": str(log)}
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(2)]
    printed = [flatten_scores(json.loads(process.communicate(timeout=120)[0])) for process in processes]
    assert printed == [flatten_scores(wm.evaluate("guessing", "guesser").to_json())] * 2
    assert len(log.read_text().split()) == missing + 2 * 10  # each process verifies one work unit


TRAINING_JOB = """
import os, sys, torch, torch.distributed as dist, wmeval_sdk as wm
from tests import fake_plugins
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
print(wm.evaluate(fake_plugins.guessing(), fake_plugins.Guesser(noise=1))["error"].value)
try:
    wm.evaluate(fake_plugins.guessing(), fake_plugins.Guesser(fails_on=("e2/0",)))
except wm.UserError as error:
    print(error)
total = torch.ones(1)
dist.all_reduce(total)
print(total.item(), flush=True)

class Dies(fake_plugins.Guesser):
    def guess(self, ids, truth):
        return os._exit(9) if rank else truth

wm.evaluate(fake_plugins.guessing(), Dies())
"""


UNREACHABLE_RANK = """
import datetime, os, signal, sys, time, torch.distributed as dist, wmeval_sdk as wm
from tests import fake_plugins
from wmeval_sdk.distributed import ranks
rank, ranks._TIMEOUT = int(sys.argv[1]), datetime.timedelta(seconds=5)

class Slow(fake_plugins.Guesser):
    def guess(self, ids, truth):
        time.sleep(7 * rank)
        return truth

class Freezes(fake_plugins.Guesser):
    def guess(self, ids, truth):
        return os.kill(os.getpid(), signal.SIGSTOP) if rank else truth

recipe = wm.recipe(fake_plugins.guessing(), limit=10, options={"task.unit": 6})
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
print(wm.evaluate(recipe, Slow(), progress=False).coverage["scored"], flush=True)
wm.evaluate(recipe, Freezes())
"""


@contextlib.contextmanager
def start_two_ranks(script, directory):
    commands = [[sys.executable, "-c", script, str(rank), (directory / "store").as_uri()] for rank in (0, 1)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    ranks = [subprocess.Popen(command, **pipes) for command in commands]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()


def test_barrier_waits_for_slow_rank_and_times_out_on_unreachable_rank(tmp_path):
    with start_two_ranks(UNREACHABLE_RANK, tmp_path) as ranks:
        printed, error = ranks[0].communicate(timeout=120)
    assert printed == "10\n" and ranks[0].returncode == 1 and "lost its connection" in error


def test_failure_in_training_job_raises_on_every_rank(tmp_path):
    with start_two_ranks(TRAINING_JOB, tmp_path) as ranks:
        (first, error), (second, _) = (rank.communicate(timeout=120) for rank in ranks)
    expected = str(wm.evaluate(fake_plugins.guessing(), fake_plugins.Guesser(noise=1))["error"].value)
    assert first.splitlines()[::2] == second.splitlines()[::2] == [expected, "2.0"]
    assert "lost its connection" in first and "e2/0 failed" in second
    assert ranks[0].returncode == 1 and "lost its connection" in error
