"""The keys of the JSON documents that describe a run."""

from typing import Any, NotRequired, TypedDict


class RecipeIdentity(TypedDict):
    """The part of a run's identity that is known before any weights load. Digests are hexadecimal."""

    dataset: dict[str, Any]
    task: dict[str, Any]
    metrics: dict[str, dict[str, Any]]
    seed: int
    limit: int | None
    samples: str
    """A digest of the sample ids."""
    data: str
    """A digest of the episodes' content."""


class RunIdentity(RecipeIdentity):
    """What a resumed run must match."""

    model: dict[str, Any]
    setup: dict[str, Any]
    weights: dict[str, str]
    """The SHA-256 of each weights file, by name."""
    precision: str
    units: str
    """A digest of the work unit boundaries."""


class Provenance(RunIdentity):
    """The identity of a run, and what else is recorded of it. Runs of earlier releases lack the optional keys."""

    recipe: str
    about: str
    root: str | None
    label: str
    privileged: bool
    privileged_inputs: NotRequired[list[str]]
    dependence: NotRequired[str | None]
    """Why the episodes may not be independent."""
    metric_dependencies: NotRequired[dict[str, dict[str, str]]]
    """For each user-defined metric, a digest of each global that it reads."""
    column_styles: NotRequired[dict[str, dict[str, Any]]]
    """The fields of each metric's `ColumnStyle`."""
    model_options: dict[str, list[str]]
    protocol_setup: list[str]
    basis: dict[str, str]
    plan: dict[str, Any]
    plugins: list[str]
    versions: dict[str, str]
    started: str
    fingerprint: str
    ranks: int
    attempted: int
    device: str
    network_precisions: NotRequired[dict[str, str]]
    """On a GPU, whether each network passed its probe and ran in float16."""
    scored: NotRequired[str]
    """A digest of the set of scored samples, which aggregation adds."""
    slice: NotRequired[dict[str, str]]
    """The tag values that select a slice of the run."""


class Coverage(TypedDict):
    """How many samples were listed and scored, and why the others were not."""

    listed: int
    scored: int
    skipped: dict[str, int]
    """Sample counts by reason."""
    failed: NotRequired[dict[str, str]]
    """Causes by sample id."""
    notes: NotRequired[dict[str, int]]
    left_out: NotRequired[dict[str, str]]
    """Reasons by the name of an omitted optional metric."""
