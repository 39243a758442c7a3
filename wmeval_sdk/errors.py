"""Errors in the user's input, as opposed to bugs, and functions that format their messages."""

import contextlib
import difflib
import importlib
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Self

_MAX_LISTED_ERRORS = 20
_uses_flag_names = False


class UserError(Exception):
    """A mistake or a bad input. The message names the cause and the remedy."""


class Unavailable(UserError):
    """A part cannot work with the installed packages or the input. A recipe omits an optional metric that raises it."""


class Inapplicable(Unavailable):
    """A metric is for another kind of data. A recipe that has it as optional omits it without a warning."""


class Refusal(Exception):
    """Raised by a model that declines a sample, as a guardrail does. The sample is skipped and counted."""


def unknown(what: str, name: str, known: Iterable[str]) -> UserError:
    """Return the error for a `name` of the kind `what` that is not in `known`, with the closest match suggested."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return UserError(f"Unknown {what} '{name}'.{hint} Choose from: {', '.join(choices) or '(none)'}.")


def first_few(items: Iterable[object], limit: int = 5) -> str:
    """Format at most `limit` of `items` for a message, as in `a, b, c and 12 more`."""
    names = [str(item) for item in items]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def import_extra(module: str, *, extra: str, feature: str) -> ModuleType:
    """Import the optional `module`, or raise `Unavailable` with the pip `extra` that `feature` needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Unavailable(
            f"{feature} needs {error.name}. Install it with: pip install 'wmeval-sdk[{extra}]'"
        ) from error


class ErrorCollector:
    """Collects input errors, and raises them as one `UserError` when its `with` block ends.

    Example:
        with ErrorCollector() as errors:
            for path in paths:
                with errors.catch():
                    validate_file(path)
    """

    def __init__(self) -> None:
        self.messages: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if not self.messages or not isinstance(error, UserError | None):
            return
        if error is not None:
            self.add_error(error)
        raise _InputErrors(list(dict.fromkeys(self.messages))) from None

    def add_error(self, error: UserError) -> None:
        """Record an error that was caught."""
        self.messages += error.messages if isinstance(error, _InputErrors) else [str(error)]

    def add(self, message: str) -> None:
        """Record one error message."""
        self.messages.append(message)

    @contextlib.contextmanager
    def catch(self) -> Iterator[None]:
        """Record a `UserError` that the block raises, and continue after the block."""
        try:
            yield
        except UserError as error:
            self.add_error(error)


class _InputErrors(UserError):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(messages)
        self.messages = messages

    def __str__(self) -> str:
        if len(self.messages) == 1:
            return self.messages[0]
        lines = [f"- {message}" for message in self.messages[:_MAX_LISTED_ERRORS]]
        if len(self.messages) > len(lines):
            lines.append(f"- and {len(self.messages) - len(lines)} more")
        return "\n".join([f"The input has {len(self.messages)} problems:", *lines])


@contextlib.contextmanager
def use_flag_names() -> Iterator[None]:
    """Make `format_setting` return command-line flags inside the block, on every thread."""
    global _uses_flag_names
    previous, _uses_flag_names = _uses_flag_names, True
    try:
        yield
    finally:
        _uses_flag_names = previous


def format_setting(name: str, value: object = "...") -> str:
    """Format a setting for a message, as the caller would write it: a flag, or a Python argument.

    Args:
        name: A parameter such as `data` or `allow_failures`, or an option such as `task.stride` or `model.checkpoint`.
        value: The suggested value. An upper-case string such as `PATH` is a placeholder, and is not quoted.

    Returns:
        `--set task.stride=2` on the command line, and `options={"task.stride": 2}` in Python.
    """
    if _uses_flag_names and isinstance(value, bool) and "." not in name:
        return f"--{'' if value else 'no-'}{name.replace('_', '-')}"
    if _uses_flag_names:
        text = ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        text = text.lower() if isinstance(value, bool | None) else text
        return f"--set {name}={text}" if "." in name else f"--{name.replace('_', '-')} {text}".removesuffix(" ...")
    is_placeholder = isinstance(value, str) and (value.isupper() or value == "...")
    text = (f"({value})" if "," in str(value) else str(value)) if is_placeholder else repr(value)
    owner, _, option = name.partition(".")
    if owner == "model" and option:
        return f"wm.adapter(..., {option}={text})"
    return f'options={{"{name}": {text}}}' if option else f"{name}={text}"


def explain(error: BaseException) -> str:
    """Format `error` as one line, with the innermost traceback location outside the installed packages."""
    if isinstance(error, UserError):
        return str(error)
    frames = list(traceback.extract_tb(error.__traceback__))
    frames = [frame for frame in frames if not frame.filename.startswith(sysconfig.get_path("purelib"))] or frames
    location = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    is_write = isinstance(error, ValueError) and "read-only" in str(error)
    return f"{type(error).__name__}: {error}{location}" + ". The array is shared: edit a copy of it." * is_write


def out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is torch's out-of-memory error."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(error, torch.OutOfMemoryError)
