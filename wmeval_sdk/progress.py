"""Progress on standard error: a bar in a terminal, and one line per minute in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

lazy from rich.console import Console
lazy from rich.markup import escape
lazy from rich.progress import Progress

from wmeval_sdk.text import escape_control_characters

_LOG_INTERVAL_SECONDS = 60


@contextlib.contextmanager
def show_progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Display progress toward `total`, and yield the function that advances it by an amount."""
    description = escape_control_characters(description)
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as display:
            bar = display.add_task(escape(description), total=total)
            yield lambda amount: display.advance(bar, amount)
        return
    completed, last_print_time = 0.0, time.monotonic()

    def advance(amount: float) -> None:
        nonlocal completed, last_print_time
        completed += amount
        if time.monotonic() - last_print_time > _LOG_INTERVAL_SECONDS:
            print(f"{description}: {completed:.0f} of {total:.0f}", file=sys.stderr, flush=True)
            last_print_time = time.monotonic()

    yield advance
