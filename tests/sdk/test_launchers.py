"""Rank variables, and models that are wrapped for distributed training."""

import json
import os
import socket
import subprocess
import sys

import pytest

import wmeval_sdk as wm
from tests.sdk.test_processes import FAKE_RUN, start_two_ranks

WRAPPED_MODELS = """
import sys, torch, torch.distributed as dist, wmeval_sdk as wm
from torch.distributed.fsdp import fully_shard
from tests import fake_plugins
dist.init_process_group("gloo", init_method=sys.argv[2], rank=int(sys.argv[1]), world_size=2)

class Model(wm.ModelAdapter):
    def __init__(self, network):
        self.network = network
    def guess(self, ids, truth):
        return fake_plugins.apply(self.network, truth)

torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
wrapped = torch.nn.parallel.DistributedDataParallel(network)
recipe = wm.recipe(fake_plugins.guessing(), options={"task.unit": 20})  # 3 work units for 2 ranks
for model in (wrapped, network):
    print(wm.evaluate(recipe, Model(model), device="cpu")["error"].value)
wrapped(torch.rand(4, 1)).sum().backward()
try:
    wm.evaluate(recipe, Model(fully_shard(torch.nn.Linear(1, 1), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))))
except wm.UserError as error:
    print(error)
"""


def test_ddp_is_unwrapped_and_fsdp_is_rejected(tmp_path):
    with start_two_ranks(WRAPPED_MODELS, tmp_path) as ranks:
        outputs = [rank.communicate(timeout=200) for rank in ranks]
    for stdout, stderr in outputs:
        assert stdout.count("\n") == 3, stderr
        wrapped, bare, message = stdout.splitlines()
        assert wrapped == bare and "`network` of model is sharded" in message


def test_srun_tasks_share_the_work(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    variables = {"SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    environment = os.environ | variables | {"TOY_LOG": str(tmp_path / "log")}
    tasks = [
        subprocess.Popen([sys.executable, *FAKE_RUN], env=environment | {"SLURM_PROCID": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    first, second = (task.communicate(timeout=200)[0] for task in tasks)
    assert json.loads(first)["provenance"]["ranks"] == 2 and not second
    assert len((tmp_path / "log").read_text().split()) == 60


@pytest.mark.parametrize("names", [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")])
def test_rank_variables_without_address_are_rejected_unless_opted_out(names, monkeypatch, wmeval):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in zip(names, "14", strict=True):
        monkeypatch.setenv(name, value)
    command = ("run", "guessing", "--model", "guesser")
    assert "--no-distributed" in wmeval.error(*command)
    assert wmeval.json(*command, "--no-distributed")["coverage"]["scored"] == 60
    with pytest.raises(wm.UserError, match=f"{names[0]}=1.*distributed=False"):
        wm.evaluate("guessing", "guesser")


def test_batch_script_without_srun_is_one_process(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert wm.evaluate("guessing", "guesser").provenance["ranks"] == 1
