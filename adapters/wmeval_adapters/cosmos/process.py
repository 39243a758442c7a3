"""Manages the subprocess that runs worker.py."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import wmeval_sdk as wm

_SCRIPT = Path(__file__).with_name("worker.py")
_POLL_SECONDS = 0.02
_LOG_LINE_COUNT = 12


class Worker:
    """A pipeline that stays loaded in another interpreter. An error terminates the process.

    Args:
        python: The interpreter's absolute path.
        repository: The clone of NVIDIA's code, which is the working directory.
        settings: The JSON-serializable settings of `worker.serve_requests`.
        environment: The process's environment variables.
        timeout: Seconds allowed for loading, and for each video.
    """

    def __init__(
        self, python: str, repository: Path, settings: object, environment: Mapping[str, str], timeout: float
    ) -> None:
        self._timeout = timeout
        with contextlib.ExitStack() as cleanup:
            self._directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="wmeval-cosmos-")))
            log = cleanup.enter_context((self._directory / "log").open("wb"))
            command = [python, "-u", str(_SCRIPT), str(self._directory), json.dumps(settings)]
            # The decoder's configuration is found by a path relative to the repository.
            self._process = cleanup.enter_context(
                subprocess.Popen(
                    command, cwd=repository, env=environment, bufsize=0, start_new_session=True,
                    stdin=subprocess.PIPE, stdout=log, stderr=log,
                )
            )  # fmt: skip
            cleanup.callback(self._kill_process_group)
            self._cleanup = cleanup.pop_all()
        try:
            self._wait_until_done("loading", f"Check that {python} runs NVIDIA's own inference script in {repository}.")
        except KeyboardInterrupt:  # the caller has no reference to close yet
            self.close()
            raise

    @property
    def is_running(self) -> bool:
        """Whether the process has not exited."""
        return self._process.poll() is None

    def generate(self, context: NDArray[np.uint8], seed: int, step_count: int) -> NDArray[np.uint8]:
        """Return the (step_count, H, W, 3) frames that follow the (T, 3, H, W) `context`."""
        output_path = self._directory / "generated.npy"
        output_path.unlink(missing_ok=True)
        np.save(self._directory / "context.npy", context)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `_wait_until_done` reports the exit
            self._process.stdin.write(f"{json.dumps([seed, step_count])}\n".encode())
        self._wait_until_done("generating", f"If it ran out of memory, try {wm.format_setting('model.offload', True)}.")
        if not output_path.exists():
            raise wm.Refusal("Cosmos's guardrail blocked the video")
        frames: NDArray[np.uint8] = np.load(output_path)
        return frames

    def close(self) -> None:
        """Stop the process, and remove its files."""
        self._cleanup.close()

    def _kill_process_group(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # includes torch's compiler subprocesses

    def _wait_until_done(self, activity: str, remedy: str) -> None:
        done_path, deadline = self._directory / "done", time.monotonic() + self._timeout
        while not done_path.exists():
            if (status := self._process.poll()) is not None:
                outcome = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                raise self._close_with_error(f"{outcome} while {activity}. {remedy}")
            if time.monotonic() > deadline:
                raise self._close_with_error(
                    f"was still {activity} after {self._timeout:g} s. "
                    f"If it is slow, set {wm.format_setting('model.timeout', 'SECONDS')}."
                )
            time.sleep(_POLL_SECONDS)
        done_path.unlink()

    def _close_with_error(self, cause: str) -> wm.UserError:
        """Stop the process, and return an error that quotes the end of its log."""
        lines = (self._directory / "log").read_text(errors="replace").strip().splitlines()[-_LOG_LINE_COUNT:]
        self.close()
        return wm.UserError("\n  ".join([f"The Cosmos worker {cause}{' Its last output:' if lines else ''}", *lines]))
