"""A barrier that waits indefinitely for a slow rank, and times out on an unreachable one."""

import threading
from typing import Any

lazy import torch

_INTERVAL_SECONDS = 1
_FINAL_BARRIER = 2**62


class Heartbeat:
    """A background thread on each rank that all-reduces the index of the barrier that the rank has reached.

    A machine that loses power closes no socket. Its heartbeats stop, and the process group's timeout ends the wait.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        self._condition = threading.Condition()
        self._local_barrier = self._global_barrier = 0
        self._is_stopped = False
        self._stop_reason = "this rank has stopped"
        self._thread = threading.Thread(target=self._send_heartbeats, name="wmeval-heartbeat", daemon=True)
        self._thread.start()

    def _send_heartbeats(self) -> None:
        try:
            while self._global_barrier < _FINAL_BARRIER and not self._is_stopped:
                barrier = torch.tensor([self._local_barrier], device="cpu")
                torch.distributed.all_reduce(barrier, torch.distributed.ReduceOp.MIN, self._group)
                with self._condition:
                    self._global_barrier = int(barrier)
                    self._condition.notify_all()
                    self._condition.wait_for(
                        lambda: self._local_barrier > self._global_barrier or self._is_stopped, _INTERVAL_SECONDS
                    )
        except RuntimeError as error:
            self._stop_reason = str(error)
        finally:
            self._group = None  # dropping the last reference closes its sockets
            self._signal_stop()

    def _signal_stop(self) -> None:
        with self._condition:
            self._is_stopped = True
            self._condition.notify_all()

    def wait_at_barrier(self, *, is_final: bool = False) -> None:
        """Block until every rank has made as many calls. Raise `RuntimeError` if a rank is unreachable."""
        with self._condition:
            self._local_barrier = _FINAL_BARRIER if is_final else self._local_barrier + 1
            self._condition.notify_all()
            self._condition.wait_for(lambda: self._global_barrier >= self._local_barrier or self._is_stopped)
            if self._global_barrier < self._local_barrier:
                raise RuntimeError(self._stop_reason)

    def stop(self) -> None:
        """Stop the thread, which takes up to one heartbeat interval."""
        self._signal_stop()
        self._thread.join()
