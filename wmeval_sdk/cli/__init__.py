"""The command line. Its imports are lazy, so that `--help` and `list` start quickly."""

import logging
import os
import sys

import typer

from wmeval_sdk.cli import plugin_commands, registry_commands, result_commands, run_commands, suite_commands
from wmeval_sdk.errors import UserError, use_flag_names
from wmeval_sdk.text import escape_control_characters

app = typer.Typer(
    help="Evaluate world models: dense forecasting, video quality, planning and closed-loop driving.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in (run_commands, suite_commands, result_commands, registry_commands, plugin_commands):
    app.add_typer(commands.app)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record), keep_newlines=True)


def main() -> None:
    """Run a command. A `UserError` prints one message and exits with 2; `WMEVAL_DEBUG=1` shows its traceback."""
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(prefix)s: %(message)s", defaults={"prefix": "Warning"}))
    logging.getLogger("wmeval").addHandler(handler)
    try:
        with use_flag_names():
            app(prog_name="wmeval")
    except UserError as error:
        if os.environ.get("WMEVAL_DEBUG"):
            raise
        print(escape_control_characters(f"Error: {error}", keep_newlines=True), file=sys.stderr)
        sys.exit(2)
    finally:
        logging.getLogger("wmeval").removeHandler(handler)
