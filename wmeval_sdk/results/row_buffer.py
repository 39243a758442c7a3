"""Concatenating one metric's rows as they arrive."""

from typing import cast

import numpy as np

from wmeval_sdk.arrays import Array
from wmeval_sdk.contracts.rows import Column, Ragged, Rows, concatenate
from wmeval_sdk.errors import UserError
from wmeval_sdk.storage.spool import Spool


class RowBuffer:
    """Accumulates the rows of one metric, whose episodes are not indexed yet.

    Args:
        spools: Whether the values of ragged columns go to a temporary file.
    """

    def __init__(self, *, spools: bool = False) -> None:
        self._should_spool = spools
        self._chunks: dict[str, list[Column]] = {}
        self._spools: dict[str, Spool] = {}
        self._samples: list[Array] = []
        self._parts: list[Array] = []

    def append(self, rows: Rows) -> None:
        """Append `rows`, which must have the same columns as the earlier ones."""
        if self._samples and self._chunks.keys() != rows.columns.keys():
            names = sorted({*self._chunks, *rows.columns})
            raise UserError(f"A metric must return the same columns for every batch; one had only some of {names}.")
        for name, column in rows.columns.items():
            if self._should_spool and isinstance(column, Ragged):
                if name not in self._spools:
                    self._spools[name] = Spool()
                self._spools[name].extend([column.values] if len(column.values) else [])  # empty values have no shape
                column = column.lengths
            self._chunks.setdefault(name, []).append(column)
        self._samples.append(rows.samples)
        self._parts.append(rows.parts)

    def to_rows(self) -> Rows:
        """Return all rows, and release each column's chunks as it is concatenated."""
        columns = {name: concatenate(self._chunks.pop(name)) for name in list(self._chunks)}
        for name, spool in self._spools.items():
            columns[name] = Ragged(cast(Array, spool), np.asarray(columns[name]))
        samples = np.concatenate(self._samples)
        return Rows(columns, samples, samples, np.concatenate(self._parts))
