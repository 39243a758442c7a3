"""Weights, the cache, content digests and atomic files."""

lazy from wmeval_sdk.storage.cache import CacheEntry, cached_arrays, get_cache_entry
lazy from wmeval_sdk.storage.checkpoints import load_strictly, load_tensors, strip_wrapper_prefixes
lazy from wmeval_sdk.storage.digests import describe, digest, digest_file
lazy from wmeval_sdk.storage.files import check_format, get_cache_root, write_atomic
lazy from wmeval_sdk.storage.hub import resolve_path
lazy from wmeval_sdk.storage.introspection import is_user_defined
lazy from wmeval_sdk.storage.lazy import Deferred, Files
lazy from wmeval_sdk.storage.spool import Spool, read_npy
lazy from wmeval_sdk.storage.weights import Weights

__all__ = [
    "CacheEntry",
    "Deferred",
    "Files",
    "Spool",
    "Weights",
    "cached_arrays",
    "check_format",
    "describe",
    "digest",
    "digest_file",
    "get_cache_entry",
    "get_cache_root",
    "is_user_defined",
    "load_strictly",
    "load_tensors",
    "read_npy",
    "resolve_path",
    "strip_wrapper_prefixes",
    "write_atomic",
]
