"""The hook specifications. Hooks only register names; behaviour is in ordinary classes."""

from collections.abc import Mapping
from typing import Any

import pluggy

PROJECT = "wmeval"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)

type Entries = Mapping[str, Any]
"""What a hook returns. By name: a class, a lazy `"module:object"` reference, or `(reference, one-line summary)`."""


@hookspec
def wmeval_recipes() -> Entries:  # type: ignore[empty-body]
    """Register functions of no arguments that return a `Recipe`."""


@hookspec
def wmeval_suites() -> Entries:  # type: ignore[empty-body]
    """Register functions of no arguments that return a `Suite`."""


@hookspec
def wmeval_datasets() -> Entries:  # type: ignore[empty-body]
    """Register subclasses of `Dataset`."""


@hookspec
def wmeval_tasks() -> Entries:  # type: ignore[empty-body]
    """Register subclasses of `Task`."""


@hookspec
def wmeval_adapters() -> Entries:  # type: ignore[empty-body]
    """Register subclasses of `ModelAdapter`."""


@hookspec
def wmeval_metrics() -> Entries:  # type: ignore[empty-body]
    """Register subclasses of `Metric`."""


@hookspec
def wmeval_extractors() -> Entries:  # type: ignore[empty-body]
    """Register subclasses of `Extractor`."""
