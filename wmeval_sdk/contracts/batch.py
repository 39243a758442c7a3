"""The input of a metric: named fields of a few samples."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import attrs

from wmeval_sdk.errors import UserError

if TYPE_CHECKING:
    from wmeval_sdk.arrays import Array
    from wmeval_sdk.contracts.extractor import Extracted
    from wmeval_sdk.contracts.task import Sample

type Field = str | Extracted


class Shape(TypedDict):
    """One element of a top-down sketch."""

    role: Literal["road", "line", "agent", "ego", "truth", "prediction", "alert"]
    """Selects the drawing style."""
    points: list[list[float]]
    """[x, y] in metres, with y up."""


type Picture = Mapping[str, Array | list[Shape] | Mapping[str, tuple[int, int, int]]]
"""Panels by caption: a small uint8 RGB image (H, W, 3) or video (T, H, W, 3), a sketch, or RGB colours by name."""


@attrs.frozen(eq=False)
class Batch:
    """The fields of B samples, as in `batch["true_labels"]`. A user-defined metric receives copies of the arrays."""

    samples: Sequence[Sample]
    fields: Mapping[Any, Any]
    """By name, a value with one entry per sample: an array, a tensor, a list, or an attrs record of those."""
    part: str = ""
    """The prefix of the score keys: a horizon such as `short`, or `reference`. A sample occurs once per part."""
    shared: Mapping[Any, Any] = attrs.field(factory=dict)
    """Fields that are equal for all samples, such as the time of each step."""
    draw: Callable[[int], Picture] | None = None
    """Draws the sample at an index. It is called for the worst and a few fixed samples, when their work unit ends."""

    def __len__(self) -> int:
        return len(self.samples)

    def __contains__(self, field: Field) -> bool:
        return field in self.fields or field in self.shared

    def __getitem__(self, field: Field) -> Any:
        if field not in self:
            raise UserError(f"The metric reads the field '{field}' without declaring it. Add it to `needs`.")
        return self.fields[field] if field in self.fields else self.shared[field]

    def select_fields(self, names: Sequence[Field]) -> Batch:
        """Return the same samples with only the fields in `names`."""
        return Batch(
            self.samples,
            {name: self.fields[name] for name in names if name in self.fields},
            self.part,
            {name: self.shared[name] for name in names if name in self.shared},
        )
