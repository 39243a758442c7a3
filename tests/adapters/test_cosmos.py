import contextlib
import os
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import wmeval_sdk as wm
from tests.adapters import calls, cosmos_stub
from wmeval_adapters.cosmos.autoregressive import build_worker_environment


@pytest.fixture
def start_adapter(tmp_path):
    with contextlib.ExitStack() as stack:

        def start_adapter(script=(), package="cosmos_predict1.autoregressive", **options):
            cosmos_stub.install_package(tmp_path, package, script)
            adapter = wm.adapter("cosmos", python=sys.executable, repository=tmp_path, **options)
            stack.callback(adapter.close)
            for file in adapter.required_weights():
                file.fetch()
            adapter.load(wm.Runtime("cpu"))
            return adapter

        yield start_adapter


@pytest.fixture(scope="module")
def context():
    frames = calls.generate_noise(1, 1, 3, 640, 1024).repeat(1, 9, 1, 1, 1)
    frames[0, :, :, 0, 0] = torch.tensor([[0, 255, 10 * index] for index in range(9)]) / 255
    return frames


def is_process_running(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, 0)
        return True
    return False


def test_cosmos_reuses_worker_and_strips_context_from_output(start_adapter, context, tmp_path):
    adapter = start_adapter(["load", "generate", "block", "generate"])
    short = adapter.forecast(calls.build_past(context, seed=2**40 + 7), 3)
    with pytest.raises(wm.Refusal, match="guardrail"):
        adapter.forecast(calls.build_past(context), 3)
    mid = adapter.forecast(calls.build_past(context), 9)
    assert short[0, :, 0, 0, 0].tolist() == [9, 10, 11]
    assert mid[0, -1, 0, 0, 0] == 17
    assert_close(short[0, -1, :, 1:] / 255, context[0, -1, :, 1:])

    constructor_call, first, *later_calls = cosmos_stub.read_calls(tmp_path)
    assert constructor_call == {
        "pid": first["pid"],
        "name": "Cosmos-Predict1-4B",
        "offloads": [False] * 4,
        "decoder": True,
    }
    assert [call["pid"] for call in later_calls] == [first["pid"]] * 2
    assert (first["seed"], first["sampling"]) == (7, [1.0, 0.8])
    assert_close(torch.tensor(first["corners"]), torch.tensor([[-1, 1, index / 12.75 - 1] for index in range(9)]))
    adapter.close()
    assert not is_process_running(first["pid"])


def test_cosmos1_passes_options_with_single_context_frame(start_adapter, context, tmp_path):
    adapter = start_adapter(
        package="cosmos1.models.autoregressive", size="12B", context=1, offload=True, decoder=False, top_p=0.5
    )
    assert adapter.constraints.max_steps == 32
    assert adapter.forecast(calls.build_past(context[:, :1]), 2)[0, :, 0, 0, 0].tolist() == [1, 2]
    constructor_call, generate_call = cosmos_stub.read_calls(tmp_path)
    assert (constructor_call["name"], constructor_call["offloads"], constructor_call["decoder"]) == (
        "Cosmos-1.0-Autoregressive-12B",
        [True] * 4,
        False,
    )
    assert generate_call["sampling"] == [1.0, 0.5]
    with pytest.raises(wm.UserError, match="always runs its guardrail"):
        wm.adapter(adapter, guardrail=False).load(wm.Runtime("cpu"))


def test_cosmos_worker_failure_raises_and_restarts(start_adapter, context, tmp_path):
    adapter = start_adapter(["load", "die", "load", "shorten", "load", "generate", "hang"], guardrail=False)
    for message in ("killed by signal 9 while generating", "returned 24 frames, not 33"):
        with pytest.raises(wm.UserError, match=message):
            adapter.forecast(calls.build_past(context), 1)
    assert adapter.forecast(calls.build_past(context), 1).shape == (1, 1, 3, 640, 1024)
    adapter._worker._timeout = 0.5  # set after startup, which may be slow on a busy machine
    with pytest.raises(wm.UserError, match=r"still generating after 0\.5 s.*timeout=SECONDS"):
        adapter.forecast(calls.build_past(context), 1)
    log = cosmos_stub.read_calls(tmp_path)
    assert log[0]["disable_guardrail"]
    assert [is_process_running(pid) for pid in {call["pid"] for call in log}] == [False] * 3


def test_cosmos_load_failure_quotes_worker_log(start_adapter):
    with pytest.raises(wm.UserError, match=r"(?s)status 1 while loading.*RuntimeError: CUDA out of memory"):
        start_adapter(["raise"])


def test_cosmos_invalid_installation_is_rejected(tmp_path):
    def build_adapter(**options):
        return wm.adapter("cosmos", **{"python": sys.executable, "repository": tmp_path} | options)

    with pytest.raises(wm.Unavailable, match=r"python=INTERPRETER"):
        build_adapter(python=None).load(wm.Runtime("cpu"))
    with pytest.raises(wm.UserError, match="not executable"):
        build_adapter(python=str(tmp_path / "python")).load(wm.Runtime("cpu"))
    with pytest.raises(wm.UserError, match="neither cosmos_predict1 nor cosmos1"):
        build_adapter().required_weights()
    cosmos_stub.install_package(tmp_path)
    assert [file.name for file in build_adapter(size="12B", decoder=False).required_weights()] == [
        "Cosmos-Predict1-12B/model.pt",
        "Cosmos-Tokenize1-DV8x16x16-720p/encoder.jit",
        "Cosmos-Tokenize1-DV8x16x16-720p/decoder.jit",
    ]
    with pytest.raises(wm.UserError, match=r"Cosmos-Predict1-4B/model\.pt is missing.*download script"):
        build_adapter(checkpoint=tmp_path / "elsewhere").required_weights()[0].fetch()


def test_worker_environment_exposes_only_rank_gpu(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert build_worker_environment(torch.device("cuda", 1), Path(sys.executable))["CUDA_VISIBLE_DEVICES"] == "1"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert build_worker_environment(torch.device("cuda", 1), Path(sys.executable))["CUDA_VISIBLE_DEVICES"] == "6"


def test_worker_environment_activates_the_interpreters_conda_environment(tmp_path, monkeypatch):
    prefix = tmp_path.resolve() / "cosmos"
    for name in ("bin/python", "bin/nvcc", "conda-meta/history"):
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).touch()
    (tmp_path / "link").symlink_to(prefix / "bin/python")
    for name in ("PATH", "CUDA_HOME", "CONDA_PREFIX"):
        monkeypatch.setenv(name, "/inherited")
    for python in (prefix / "bin/python", tmp_path / "link"):
        environment = build_worker_environment(torch.device("cpu"), python)
        assert environment["PATH"] == f"{prefix}/bin:/inherited"
        assert environment["CUDA_HOME"] == environment["CONDA_PREFIX"] == str(prefix)
    (prefix / "bin/nvcc").unlink()
    assert build_worker_environment(torch.device("cpu"), prefix / "bin/python")["CUDA_HOME"] == "/inherited"


def test_worker_environment_of_a_virtual_environment_inherits_cuda_home(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(sys.executable)
    (tmp_path / "pyvenv.cfg").touch()
    for name in ("PATH", "CUDA_HOME", "CONDA_PREFIX"):
        monkeypatch.setenv(name, "/inherited")
    environment = build_worker_environment(torch.device("cpu"), tmp_path / "bin/python")
    assert (environment["PATH"], environment["CUDA_HOME"]) == (f"{tmp_path}/bin:/inherited", "/inherited")
    assert "CONDA_PREFIX" not in environment
