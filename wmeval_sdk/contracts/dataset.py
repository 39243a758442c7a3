"""Datasets, which read a storage format and know nothing of models or metrics."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import ClassVar

import attrs

from wmeval_sdk.contracts.part import Part
from wmeval_sdk.errors import UserError, format_setting


@attrs.frozen(eq=False)
class Episode:
    """A video, a drive or a log: the unit that confidence intervals resample.

    A subclass adds what its tasks read. Its public fields identify the data, and a `Path` among them is digested by
    content, so store every file that the episode reads in a field.
    """

    id: str
    """Unique in the dataset, and the same on every machine."""
    tags: Mapping[str, str] = attrs.field(factory=dict, kw_only=True)
    """Attributes that `Result.by` slices on, such as the weather."""

    def validate(self) -> None:
        """Read enough to raise `UserError` if the episode is unusable. `wmeval check` calls it."""

    def explain_dependence(self) -> str | None:
        """Return why episodes may not be independent, such as a missing log id. Intervals are then null."""
        return None


class Dataset(Part):
    """Lists episodes without loading them. `--data` and `data=` set its option `root`."""

    kind = "dataset"
    incidental: ClassVar[tuple[str, ...]] = ("root",)
    """A run identifies data by the content of its episodes, so the data may move."""

    def episodes(self) -> Iterable[Episode]:
        """List every episode to score, in an order that is the same on every machine."""
        raise NotImplementedError

    def location(self) -> Path:
        """Return the option `root` as a path.

        Raises:
            UserError: If it is not set, or does not exist.
        """
        root = getattr(self, "root", None)
        if root is None:
            raise UserError(f"The dataset {self.name} needs its location. Pass {format_setting('data', 'PATH')}.")
        path = Path(root).expanduser()
        if not path.exists():
            raise UserError(f"{path} does not exist. Point {format_setting('data')} at the {self.name} data.")
        return path
