"""Downloading a URL into the cache. The Hub's HTTP client retries, resumes and shows the progress."""

import contextlib
import functools
import hashlib
import logging
import re
import tempfile
from pathlib import Path

lazy import filelock
lazy from huggingface_hub import constants
lazy from huggingface_hub.file_download import http_get
lazy from huggingface_hub.utils import http_stream_backoff  # type: ignore[attr-defined]

from wmeval_sdk.storage.files import get_cache_root
lazy from wmeval_sdk.storage.digests import digest_file

_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|!--|html|head|body|meta|script)", re.I)
_HTML_DEFECT = "the server sent an HTML page, such as a login or proxy page, instead of the file"
_HEADERS = {"Accept-Encoding": "identity"}  # byte ranges must refer to the file, not to a compressed stream
_MAX_RETRY_COUNT = 3
_TIMEOUT_SECONDS = 60
_log = logging.getLogger("wmeval")


def is_html(path: Path) -> bool:
    """Return whether a file starts as an HTML document does."""
    with path.open("rb") as file:
        return _HTML_START.match(file.read(1024)) is not None


def get_download_path(url: str) -> Path:
    """Return the path at which the cache stores `url`."""
    directory_name = hashlib.sha256(url.encode()).hexdigest()[:16]
    return get_cache_root() / "downloads" / directory_name / Path(url.partition("?")[0]).name


def download_file(url: str, sha256: str | None) -> Path:
    """Return the cached file of `url`, downloading it unless it is present and valid.

    Args:
        url: An http(s) URL.
        sha256: The expected checksum, if one is known.

    Raises:
        OSError: The download failed, or its content is an HTML page or has another checksum.
    """
    path = get_download_path(url)
    if _is_cached(path, sha256):  # before locking, which a read-only cache does not permit
        return path
    if constants.is_offline_mode():
        raise OSError("not in the cache, and HF_HUB_OFFLINE is set")
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_name(".lock")))
        except OSError:
            path = Path(_create_temporary_directory(path).name) / path.name
        if _is_cached(path, sha256):  # another process downloaded it while this one waited for the lock
            return path
        partial_path = _download_to_directory(url, path.parent)
        if defect := _find_defect(partial_path, sha256):
            partial_path.unlink()
            raise OSError(defect)
        return partial_path.replace(path)


@functools.cache  # also retains the directory until the process exits
def _create_temporary_directory(cache_path: Path) -> tempfile.TemporaryDirectory[str]:
    _log.warning(
        "Cannot write to %s, so %s is downloaded for this process only. Set WMEVAL_CACHE to a writable directory.",
        get_cache_root(), cache_path.name,
    )  # fmt: skip
    return tempfile.TemporaryDirectory(prefix="wmeval-download-")


def _is_cached(path: Path, sha256: str | None) -> bool:
    try:
        return _find_defect(path, sha256) is None
    except OSError:
        return False


def _find_defect(path: Path, sha256: str | None) -> str | None:
    if is_html(path):
        return _HTML_DEFECT
    if not path.stat().st_size:
        return "the server sent an empty file"
    if sha256 is not None and (checksum := digest_file(path)) != sha256:
        return f"the download has SHA-256 {checksum}, not {sha256}"
    return None


def _download_to_directory(url: str, directory: Path) -> Path:
    """Download to a hidden file, continuing an interrupted download of the same version of `url`."""
    # GET, because signed URLs reject HEAD. The body is not read.
    with http_stream_backoff(
        "GET", url, headers=_HEADERS, timeout=_TIMEOUT_SECONDS, max_retries=_MAX_RETRY_COUNT
    ) as response:
        headers = response.raise_for_status().headers
        if headers.get("Content-Type", "").startswith("text/html") and b"\0" not in next(response.iter_bytes(), b""):
            raise OSError(_HTML_DEFECT)
    size = int(headers["Content-Length"]) if "Content-Length" in headers and "Content-Encoding" not in headers else None
    version = headers.get("ETag") or headers.get("Last-Modified")
    partial_path = directory / f".partial-{hashlib.sha256(f'{version} {size}'.encode()).hexdigest()[:16]}"
    for existing_path in directory.glob(".partial*"):
        if existing_path != partial_path or not (version and size) or existing_path.stat().st_size > size:
            existing_path.unlink()
    with partial_path.open("ab") as file:
        name = get_download_path(url).name
        http_get(url, file, resume_size=file.tell(), headers=_HEADERS, expected_size=size, displayed_filename=name)
    return partial_path
