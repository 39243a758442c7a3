"""The processes of one run, under a launcher or inside a training job."""

import atexit
import contextlib
import datetime
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

lazy import torch
lazy import torch.distributed as dist

from wmeval_sdk.distributed.heartbeat import Heartbeat
from wmeval_sdk.distributed.launchers import detect_launch
from wmeval_sdk.errors import UserError, first_few, format_setting

_log = logging.getLogger("wmeval")
_TIMEOUT = datetime.timedelta(minutes=10)
"""The maximum time for a rank to start, and between its heartbeats."""
_WAIT_MESSAGE_DELAY_SECONDS = 5


class Ranks:
    """This process among those of a run. Every rank must call the methods in the same order.

    Attributes:
        rank: The index of this process, from 0.
        size: The number of processes.
    """

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None, heartbeat: Heartbeat | None = None) -> None:
        self.rank, self.size, self._group, self._heartbeat = rank, size, group, heartbeat

    @contextlib.contextmanager
    def _synchronize(self) -> Iterator[None]:
        try:
            if self._heartbeat:
                self._heartbeat.wait_at_barrier()
            yield
        except RuntimeError as error:
            raise UserError(
                f"Rank {self.rank} lost its connection to another rank, whose own error gives the cause. "
                "Run again to resume."
            ) from error

    def gather[T](self, value: T) -> list[T]:
        """Return the picklable `value` of every rank, in rank order, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self._synchronize():
                dist.all_gather_object(values, value, group=self._group)
        return values

    def run_on_rank_zero[T](self, compute: Callable[[], T]) -> T:
        """Call `compute` on rank 0 only, and broadcast its picklable return value or its `UserError`."""
        if self.size == 1:
            return compute()
        message: list[Any] = [None]
        if self.rank == 0:
            try:
                message[0] = compute()
            except UserError as error:
                message[0] = UserError(str(error))
        with self._synchronize():
            dist.broadcast_object_list(message, src=0, group=self._group)
        if isinstance(message[0], UserError):
            raise message[0]
        return cast(T, message[0])

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the elementwise sum of a small `tensor` over the ranks, on its device."""
        if self.size == 1:
            return tensor
        total = tensor.to("cpu", copy=True)
        with self._synchronize():
            dist.all_reduce(total, group=self._group)
        return total.to(tensor.device)


def get_global_rank() -> int | None:
    """Return this process's rank in torch's default process group, or None if there is no group."""
    has_group = "torch.distributed" in sys.modules and dist.is_available() and dist.is_initialized()
    return dist.get_rank() if has_group else None


@contextlib.contextmanager
def _report_waiting(rank: int, size: int, origin: str) -> Iterator[None]:
    """Log which ranks are awaited if the block does not end promptly, and explain a failed rendezvous."""
    peers = first_few(peer for peer in range(size) if peer != rank)
    opt_out = f"To run in this process alone, pass {format_setting('distributed', False)}."
    message = f"Rank {rank} is waiting for rank{'s' * (size > 2)} {peers} to start evaluating ({origin}). {opt_out}"
    timer = threading.Timer(_WAIT_MESSAGE_DELAY_SECONDS, _log.warning, ("%s", message))
    timer.start()
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise UserError(f"Not every rank started evaluating ({origin}): {error}. {opt_out}") from error
    finally:
        timer.cancel()


@contextlib.contextmanager
def join_process_group(distributed: bool) -> Iterator[Ranks]:
    """Join the other ranks, if any, in new gloo groups, which leave a training job's groups untouched."""
    if distributed and (rank := get_global_rank()) is not None:
        launch, size, origin = None, dist.get_world_size(), "torch.distributed is initialized"
    elif distributed and (launch := detect_launch()):
        rank, size = launch.rank, launch.size
        origin = f"{launch.description}, at {os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    else:
        yield Ranks()
        return
    with _report_waiting(rank, size, origin):
        if launch:
            dist.init_process_group("gloo", timeout=_TIMEOUT, rank=rank, world_size=size)
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        groups: list[Any] = [dist.new_group(backend="gloo", timeout=_TIMEOUT) for _ in ("values", "heartbeat")]
    heartbeat = Heartbeat(groups[1])
    ranks = Ranks(rank, size, groups[0], heartbeat)
    try:
        yield ranks
        with contextlib.suppress(RuntimeError):  # this rank has its result, even if another has failed since
            heartbeat.wait_at_barrier(is_final=True)  # no rank may disconnect while another is still receiving
    finally:
        heartbeat.stop()
        # Dropping the last references closes the sockets, so that no rank waits for one that has failed.
        ranks._group = None
        while groups:
            dist.destroy_process_group(groups.pop())
