"""The cache directory, Hub addresses, atomic writes and file format versions."""

import os
import re
import uuid
from collections.abc import Iterable
from pathlib import Path, PurePath

lazy import platformdirs

from wmeval_sdk.errors import UserError

_HUB_SCHEME = re.compile("hf://?")  # `Path` collapses the two slashes to one


def get_cache_root() -> Path:
    """Return the directory that contains every cache namespace.

    It is a subdirectory of `WMEVAL_CACHE`, or else of the user's cache directory, so clearing it deletes no other file.
    """
    base_directory = os.environ.get("WMEVAL_CACHE") or platformdirs.user_cache_dir("wmeval")
    return Path(base_directory).expanduser() / "wmeval-v1"


def get_hub_address(value: object) -> str | None:
    """Return `value` as `hf://...` if it is a string or a path with that scheme, or else None."""
    text = value.as_posix() if isinstance(value, PurePath) else value
    if isinstance(text, str) and (scheme := _HUB_SCHEME.match(text)):
        return f"hf://{text[scheme.end() :].rstrip('/')}"
    return None


def check_local_path(path: str | Path) -> None:
    """Raise `UserError` if the output `path` is a Hub address, which would become a local directory named `hf:`."""
    if address := get_hub_address(path):
        raise UserError(f"Cannot write to {address}. Write to a local path, and upload it with `hf upload`.")


def write_atomic(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replace a file atomically: a crash, a full disk or a concurrent writer never leaves it partially written.

    Args:
        path: The file. Missing parent directories are created.
        content: Its bytes, or an iterable of chunks.

    Raises:
        UserError: If the file cannot be written.
    """
    check_local_path(path)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.writelines([content] if isinstance(content, bytes | bytearray | memoryview) else content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Free disk space or grant write permission, and run again."
        ) from error


def check_format(version: object, max_version: int, path: Path) -> None:
    """Reject a file whose format version this release cannot read.

    Args:
        version: The version that the file states, as an integer or a string.
        max_version: The newest supported version. Versions start at 1.
        path: The file, for the error message.

    Raises:
        UserError: If `version` is not supported.
    """
    if str(version) not in map(str, range(1, max_version + 1)):
        raise UserError(f"{path} has format {version}, and this wmeval reads up to {max_version}. Upgrade wmeval.")
