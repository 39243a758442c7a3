import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--fake-cuda", action="store_true", help="run every test on a fake CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    if not item.config.getoption("fake_cuda"):
        return (yield)
    from tests.fake_cuda import fake_cuda

    with fake_cuda():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, which has all the test data, a skipped test is a failed one."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True, scope="session")
def _use_temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WMEVAL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """A cache that no other test has warmed."""
    monkeypatch.setenv("WMEVAL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def shared():
    """The directory of real data and oracles."""
    directory = Path(os.environ.get("WMEVAL_TEST_DATA", Path(__file__).parents[2] / "shared")).resolve()
    if not (directory / "oracles").is_dir():
        pytest.skip(f"no oracles in {directory}: set WMEVAL_TEST_DATA to the directory of test data")
    return directory


class CommandLine:
    """Runs `wmeval`, in this process unless a test needs a real one."""

    def __init__(self, capsys, monkeypatch):
        self.capsys, self.monkeypatch = capsys, monkeypatch

    def __call__(self, *arguments, status=0):
        from wmeval_sdk.cli import main

        self.capsys.readouterr()
        self.monkeypatch.setattr(sys, "argv", ["wmeval", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        printed = self.capsys.readouterr()
        assert (stopped.value.code or 0) == status, printed.err
        return printed

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").out)

    def error(self, *arguments):
        """The message of a command that must end as a user's operation does."""
        return self(*arguments, status=2).err

    def process(self, *arguments, status=0, **options):
        command = [sys.executable, "-m", "wmeval_sdk", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == status, done.stderr
        return done


@pytest.fixture
def wmeval(capsys, monkeypatch):
    return CommandLine(capsys, monkeypatch)
