"""Fetching weights from the Hugging Face Hub, a URL or a path."""

import contextlib
import contextvars
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

from wmeval_sdk.errors import UserError, format_setting
from wmeval_sdk.storage.downloads import download_file, get_download_path
from wmeval_sdk.storage.files import get_hub_address
from wmeval_sdk.storage.hub import describe_hub_error, download_hub_file
lazy from wmeval_sdk.storage.digests import digest_file

_recorded_checksums: contextvars.ContextVar[dict[str, str]] = contextvars.ContextVar("checksums")


@contextlib.contextmanager
def record_checksums() -> Iterator[dict[str, str]]:
    """Yield a dict that collects the SHA-256 of every file fetched inside the block, by name."""
    with _recorded_checksums.set({}):
        yield _recorded_checksums.get()


def _convert_sources(sources: str | Path | Iterable[str]) -> tuple[str, ...]:
    locations = [sources] if isinstance(sources, str | Path) else sources
    return tuple(get_hub_address(location) or str(location) for location in locations)


@attrs.frozen
class Weights:
    """A file of weights, which is downloaded on first use and whose checksum a run records.

    Attributes:
        sources: One location, or several mirrors to try in order. Each is `hf://OWNER/REPO[@REVISION]/FILE`, an
            http(s) URL or a local path.
        sha256: The expected checksum in hexadecimal. If set, a file with another checksum is rejected.
        option: The option that accepts a local copy, such as `model.checkpoint`, for error messages.
    """

    sources: tuple[str, ...] = attrs.field(converter=_convert_sources)
    sha256: str | None = None
    option: str = ""

    @property
    def name(self) -> str:
        """The filename of the first source, prefixed with its repository if it is on the Hub."""
        source = self.sources[0]
        if source.startswith("hf://"):
            return re.sub(r"^([^/]+/[^/@]+)@[^/]*", r"\1", source.removeprefix("hf://"))  # without the revision
        return Path(source.partition("?")[0]).name

    def fetch(self) -> Path:
        """Return the local path of the file, downloading it unless it is cached.

        Raises:
            UserError: If no source provides a valid file. The message gives the cause for each source.
        """
        failures = []
        for source in sorted(self.sources, key=lambda source: not get_download_path(source).exists()):
            try:
                path = _fetch_source(source, self.sha256)
                checksum = digest_file(path)
                if self.sha256 not in (None, checksum):
                    raise ValueError(f"{path} has SHA-256 {checksum}, not {self.sha256}")
            except Exception as error:  # the Hub's client raises the errors of its HTTP library
                failures.append(f"\n  {source}: {_describe_failure(source, error)}")
                continue
            checksums = _recorded_checksums.get({})
            is_name_taken = checksums.get(self.name, checksum) != checksum
            checksums[f"{self.name} ({checksum[:8]})" if is_name_taken else self.name] = checksum
            return path
        remedy = f"pass a local copy with {format_setting(self.option, 'PATH')}" if self.option else "check the path"
        raise UserError(
            f"Cannot get the weights {self.name}.{''.join(failures)}\n"
            f"Either {remedy}, or run `wmeval fetch` on a machine with a network and the same caches."
        )


def _describe_failure(source: str, error: Exception) -> str:
    return describe_hub_error(error) if get_hub_address(source) else (str(error).strip() or repr(error)).splitlines()[0]


def _fetch_source(source: str, sha256: str | None) -> Path:
    if get_hub_address(source):
        return download_hub_file(source)
    if source.startswith(("http://", "https://")):
        return download_file(source, sha256)
    return Path(source).expanduser()
