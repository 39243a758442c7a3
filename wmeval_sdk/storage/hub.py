"""Addresses on the Hugging Face Hub: `hf://[datasets/]OWNER/REPO[@REVISION][/PATH]`."""

import contextlib
import glob
import hashlib
import re
import shutil
from pathlib import Path

lazy import filelock
lazy import huggingface_hub
lazy from huggingface_hub import errors as hub_errors

from wmeval_sdk.errors import UserError
from wmeval_sdk.storage.files import get_cache_root, get_hub_address

_COMMIT = re.compile("[0-9a-f]{40}")


def describe_hub_error(error: Exception) -> str:
    """Return the cause of an error of the Hub's client in one line, with the remedy if access was denied."""
    login_remedy = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, hub_errors.GatedRepoError):
        return f"the repository is gated. Accept its licence on its page on the Hugging Face Hub, then {login_remedy}."
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        return (
            f"the repository does not exist or is private. If it is private, {login_remedy}. "
            "A dataset's address starts with hf://datasets/."
        )
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return "the repository has no such revision."
    return (str(error).strip() or repr(error)).splitlines()[0]


def download_hub_file(address: str) -> Path:
    """Return the cached file at `address`, downloading it if necessary. Raises the errors of the Hub's client."""
    uri = huggingface_hub.parse_hf_uri(address)
    # A commit is immutable, so its cached file is used without the network request that the client would make.
    if _COMMIT.fullmatch(uri.revision or ""):
        cached_path = huggingface_hub.try_to_load_from_cache(
            uri.id, uri.path_in_repo, revision=uri.revision, repo_type=uri.type
        )
        if isinstance(cached_path, str):
            return Path(cached_path)
    return Path(huggingface_hub.hf_hub_download(uri.id, uri.path_in_repo, revision=uri.revision, repo_type=uri.type))


def _download_file_or_directory(address: str) -> Path:
    uri = huggingface_hub.parse_hf_uri(address)
    if ".." in uri.path_in_repo.split("/"):
        raise ValueError("the path must not contain `..`.")
    if uri.path_in_repo:
        with contextlib.suppress(hub_errors.EntryNotFoundError):
            if (path := download_hub_file(address)).is_file():  # the client also returns a partly cached directory
                return path
    pattern = f"{glob.escape(uri.path_in_repo)}/*" if uri.path_in_repo else None
    snapshot = Path(
        huggingface_hub.snapshot_download(uri.id, revision=uri.revision, repo_type=uri.type, allow_patterns=pattern)
    )
    # Offline, the client checks that a snapshot is complete only if it has cached the repository's file list.
    try:
        huggingface_hub.get_cached_repo_tree(uri.id, revision=snapshot.name, repo_type=uri.type)
    except hub_errors.CachedRepoTreeNotFoundError:
        raise OSError("the Hub cannot be reached, and the cache may be incomplete. Run `wmeval fetch`.") from None
    if not (path := snapshot / uri.path_in_repo).exists():
        raise FileNotFoundError(f"the repository has no file or directory {uri.path_in_repo}.")
    return path


def _link_into_cache(address: str, source: Path) -> Path:
    """Return hard links to the files of `source`, in a directory that has the repository's name and nothing else.

    The Hub's cache has symbolic links to files named by their hash. Readers would take two equal files for aliases of
    one sample, name a model after a hash, and find other files beside `source` only if those were downloaded earlier.
    """
    uri = huggingface_hub.parse_hf_uri(address)
    commit = source.parts[-1 - len(Path(uri.path_in_repo).parts)]
    key = hashlib.sha256(ascii((uri.type, uri.id, commit, uri.path_in_repo)).encode()).hexdigest()[:16]
    directory, name = get_cache_root() / "hub" / key, Path(uri.id.partition("/")[2], uri.path_in_repo)
    if directory.exists():  # before locking, which a read-only cache does not permit
        return directory / name
    directory.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory.with_name(f".{key}.lock")):
        if not directory.exists():
            shutil.rmtree(partial_directory := directory.with_name(f".{key}.partial"), ignore_errors=True)
            for file in filter(Path.is_file, [source, *source.rglob("*")]):
                target = partial_directory / name / file.relative_to(source)
                target.parent.mkdir(parents=True, exist_ok=True)
                try:
                    target.hardlink_to(file.resolve())
                except OSError:  # the two caches are on different file systems
                    shutil.copyfile(file, target)
            partial_directory.rename(directory)
    return directory / name


def resolve_path(path: str | Path) -> Path:
    """Return the local path of an input, downloading it first if it is a Hub address.

    Args:
        path: A local path, or `hf://[datasets/]OWNER/REPO[@REVISION][/PATH]` for a file, a directory or a repository.

    Raises:
        UserError: If the address is invalid, or cannot be downloaded and is not completely cached.
    """
    if (address := get_hub_address(path)) is None:
        return Path(path).expanduser()
    try:
        return _link_into_cache(address, _download_file_or_directory(address))
    except Exception as error:  # the Hub's client raises the errors of its HTTP library
        raise UserError(f"Cannot get {address}: {describe_hub_error(error)}") from error
