"""Converts pandas and Polars frames to eager Polars, and results back to the caller's type.

pandas is imported only after a caller has passed a pandas object. pyarrow is never required.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl

from stoutflow.errors import InputError

FrameType = Literal["polars", "lazy", "pandas"]
FRAME_NAME = "the frame"  # display name of an in-memory input
_INDEX_PREFIX = "#index."  # marks columns that hold a pandas index level


def get_frame_type(value: object) -> FrameType | None:
    if isinstance(value, pl.DataFrame | pl.LazyFrame):
        return "polars" if isinstance(value, pl.DataFrame) else "lazy"
    pandas = sys.modules.get("pandas")
    return "pandas" if pandas and isinstance(value, pandas.DataFrame) else None


def normalize_inputs(value: Any) -> str | Path | Sequence[str | Path] | pl.DataFrame:
    """Return paths unchanged, and any frame as an eager Polars frame."""
    if get_frame_type(value):
        return convert_to_polars(value)
    if isinstance(value, str | Path):
        return value
    is_table = hasattr(value, "shape") or isinstance(value, dict)
    names = list(value) if hasattr(value, "__iter__") and not is_table else [value]
    if invalid := [name for name in names if not isinstance(name, str | Path)]:
        raise InputError(
            f"cannot read a {type(invalid[0]).__name__} here: give names of files, or one pandas or"
            " Polars frame"
        )
    return names


def convert_to_polars(frame: Any) -> pl.DataFrame:
    if get_frame_type(frame) == "pandas":
        return _convert_from_pandas(frame)
    return frame if isinstance(frame, pl.DataFrame) else frame.collect()


def drop_index_columns(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.drop(name for name in rows.columns if name.startswith(_INDEX_PREFIX))


def restore_index_columns(rows: pl.DataFrame) -> pl.DataFrame:
    """Convert index levels to trailing columns, unless a column already has their name."""
    prefixed = (name for name in rows.columns if name.startswith(_INDEX_PREFIX))
    levels = {name: name.removeprefix(_INDEX_PREFIX) for name in prefixed}
    rows = rows.drop(name for name in levels if levels[name] in rows)
    return rows.rename(levels, strict=False)


def convert_to_frame_type(
    result: pl.DataFrame | pl.Series, kind: FrameType | None, index: Any = None
) -> Any:
    if kind != "pandas":
        return result.lazy() if kind == "lazy" and isinstance(result, pl.DataFrame) else result
    pandas = import_module("pandas")
    if isinstance(result, pl.Series):
        return pandas.Series(_convert_to_array(result, pandas), index=index, name=result.name)
    return pandas.DataFrame({c.name: _convert_to_array(c, pandas) for c in result}, index=index)


def _convert_from_pandas(frame: Any) -> pl.DataFrame:
    names = [".".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in frame.columns]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{FRAME_NAME} has several columns called {duplicates[0]}")
    columns = {name: _convert_to_series(frame.iloc[:, i]) for i, name in enumerate(names)}
    for position, name in enumerate(frame.index.names):
        level = frame.index.get_level_values(position)
        if name is not None or level.dtype.kind == "M":
            key = f"{_INDEX_PREFIX}{'time' if name is None else name}"
            columns[key] = _convert_to_series(level.to_series())
    return pl.DataFrame(columns)


def _convert_to_series(values: Any) -> pl.Series:
    values = values.infer_objects() if values.dtype == object else values
    dtype = values.dtype
    if dtype.name == "category":
        codes = pl.Series(values.cat.codes.to_numpy()).cast(pl.Int64).replace(-1, None)
        return _convert_to_series(dtype.categories.to_series()).gather(codes)
    if getattr(dtype, "storage", None) == "pyarrow":
        return pl.Series(values.array.__arrow_array__())
    if getattr(dtype, "tz", None):
        return _convert_to_series(values.dt.tz_convert(None)).dt.replace_time_zone("UTC")
    if dtype.kind in "mM":
        array = values.to_numpy()
        in_seconds = np.datetime_data(array.dtype)[0] == "s"  # unsupported by Polars
        return pl.Series(array.astype(f"{dtype.kind}8[us]") if in_seconds else array)
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return pl.Series(values.to_numpy(), nan_to_null=True)
    missing = values.isna().to_numpy()
    if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
        column = pl.Series(values.to_numpy(dtype.numpy_dtype, na_value=0))
    else:
        strings = values.astype(str).to_numpy(object, na_value="").tolist()
        column = pl.Series(strings, dtype=pl.String)
    return column.scatter(np.flatnonzero(missing), None)


def _convert_to_array(column: pl.Series, pandas: Any) -> Any:
    dtype = column.dtype
    if isinstance(dtype, pl.Enum):
        codes = column.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
        return pandas.Categorical.from_codes(codes, dtype.categories.to_list())
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        return pandas.array(column.to_numpy()).tz_localize("UTC").tz_convert(dtype.time_zone)
    if column.has_nulls() and (dtype.is_integer() or dtype == pl.Boolean):
        create = pandas.arrays.IntegerArray if dtype.is_integer() else pandas.arrays.BooleanArray
        filled = column.fill_null(strategy="zero").to_numpy(writable=True)
        return create(filled, column.is_null().to_numpy(writable=True))
    return column.to_numpy(writable=True)
