"""Mapping results for flows back to the rows and the frame type of the caller's input."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from stoutflow.flows.ledger import Ledger
from stoutflow.flows.schema import ROW_INDEX, ROW_INDICES
from stoutflow.read.frame_conversion import convert_to_frame_type, get_frame_type, normalize_inputs
from stoutflow.read.options import Inputs
from stoutflow.read.tables.detect import rename_conflicting_columns


class CallerInput:
    """The input of a public function. `inputs` is its normalized form, for the readers."""

    def __init__(self, inputs: Any) -> None:
        self.frame_type = get_frame_type(inputs)
        self.inputs: Inputs = normalize_inputs(inputs)
        # A lazy frame is collected once, since its order may differ the next time.
        self._frame: Any = inputs if self.frame_type == "pandas" else self.inputs

    def convert_result(
        self, result: pl.DataFrame | pl.Series, indices: pl.Series | None = None
    ) -> Any:
        """Convert to `frame_type`. `result` has the input's rows at `indices`, or all rows."""
        if self.frame_type != "pandas":
            return convert_to_frame_type(result, self.frame_type)
        index = self._frame.index
        return convert_to_frame_type(
            result, self.frame_type, index if indices is None else index[indices.to_numpy()]
        )

    def append_result(
        self,
        result: pl.DataFrame,
        ledger: Ledger,
        indices: pl.Series | None = None,
        columns: Sequence[str] | None = None,
    ) -> Any:
        """Append `result` to the input's rows at `indices` and its `columns` (default: all)."""
        assert isinstance(self.inputs, pl.DataFrame)
        names = self.inputs.columns[: len(self._frame.columns)]
        column_indices = [
            index for index, name in enumerate(names) if columns is None or name in columns
        ]
        names = [names[index] for index in column_indices]
        name_pairs = zip(names, rename_conflicting_columns(names, result.columns), strict=True)
        renamed = {old: new for old, new in name_pairs if old != new}
        for old, new in renamed.items():
            ledger.warn(f"the frame's column {old} comes back as {new}, beside the result's")
        if self.frame_type != "pandas":
            rows = self.inputs if indices is None else self.inputs[indices]
            return self.convert_result(
                pl.DataFrame([*rows[:, column_indices].rename(renamed), *result])
            )
        rows = self._frame.iloc[
            slice(None) if indices is None else indices.to_numpy(), column_indices
        ]
        added = convert_to_frame_type(result, self.frame_type)
        return rows.rename(columns=renamed).assign(**{n: added[n].array for n in added})

    def expand_to_rows(
        self, flows: pl.DataFrame, *, all_rows: bool
    ) -> tuple[pl.DataFrame, pl.Series]:
        """Return each row's flow, and the row indices. With `all_rows`, skipped rows get nulls."""
        assert isinstance(self.inputs, pl.DataFrame)
        rows = flows.explode(ROW_INDICES).rename({ROW_INDICES: ROW_INDEX}).sort(ROW_INDEX)
        if all_rows and rows.height < self.inputs.height:
            all_indices = pl.int_range(self.inputs.height, dtype=pl.UInt32, eager=True).to_frame(
                ROW_INDEX
            )
            rows = all_indices.join(rows, on=ROW_INDEX, how="left", maintain_order="left")
        return rows.drop(ROW_INDEX), rows[ROW_INDEX]
