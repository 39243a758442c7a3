"""What is installed: the SDK's version and the registered names."""

import importlib.metadata

from wmeval_sdk.errors import unknown
from wmeval_sdk.registry.discovery import KINDS, list_entries

__version__ = importlib.metadata.version("wmeval-sdk")


def list_registry(kind: str | None = None) -> list[dict[str, str]]:
    """List the registered recipes and parts without importing them, as `wmeval list` does.

    Args:
        kind: One kind only, such as `recipe` or `metrics`.

    Returns:
        A dict for each name, with `kind`, `name`, `summary` and `plugin`, in a form that `pandas.DataFrame` accepts.

    Raises:
        UserError: If `kind` is unknown.
    """
    if kind is not None and kind.removesuffix("s") not in KINDS:
        raise unknown("kind", kind, KINDS)
    entries = list_entries(kind and kind.removesuffix("s"))
    return [
        {"kind": entry.kind, "name": entry.name, "summary": entry.summary, "plugin": entry.origin}
        for entry in sorted(entries, key=lambda entry: (KINDS.index(entry.kind), entry.name))
    ]
