"""Published numbers that a table shows beside the measured ones."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import attrs

from wmeval_sdk.errors import UserError, unknown

type PublishedRows = Mapping[str, Mapping[str, Mapping[str, float]]]
"""Values by model name, dataset title and score key."""


def _is_nested_numbers(value: Any, depth: int) -> bool:
    if depth:
        return isinstance(value, Mapping) and all(_is_nested_numbers(item, depth - 1) for item in value.values())
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


@attrs.frozen
class Published:
    """Rows of numbers from a paper. Tables mark them as published, and neither rank nor test them.

    Attributes:
        rows: Values by model name, dataset title and score key: `{"Prior work": {"VSPW": {"mid/miou": 47.0}}}`.
        source: Where they are from, for the table's note.
    """

    rows: PublishedRows = attrs.field(factory=dict)
    source: str = ""

    def __attrs_post_init__(self) -> None:
        if not _is_nested_numbers(self.rows, 3):
            raise UserError("Published rows must have the form {MODEL: {DATASET: {SCORE_KEY: finite number}}}.")

    @classmethod
    def convert(cls, published: Published | PublishedRows) -> Published:
        """Wrap bare rows, which have no source."""
        return published if isinstance(published, Published) else cls(published)

    def get_value(self, name: str, title: str, key: str) -> float | None:
        """Return the score `key` of the model `name` on the dataset `title`, or None if it was not published."""
        return self.rows[name].get(title, {}).get(key)

    def check_keys(self, keys_by_title: Mapping[str, Collection[str]]) -> None:
        """Raise `UserError` if a row has a dataset title or a score key that is not in `keys_by_title`."""
        for name, row in self.rows.items():
            for title, values in row.items():
                if title not in keys_by_title:
                    raise unknown(f"dataset in the published row {name}:", title, keys_by_title)
                if unknown_keys := [key for key in values if key not in keys_by_title[title]]:
                    raise unknown(
                        f"score of {title} in the published row {name}:", unknown_keys[0], keys_by_title[title]
                    )

    def format_note(self) -> str:
        """Format the sentence that says what the rows are."""
        return f"Published rows are not measured here, and not ranked{f': {self.source}' if self.source else ''}."
