"""Tables of any length as CSV, JSON Lines or Parquet."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Literal

import polars as pl
from polars.io.plugins import register_io_source

from stoutflow.files.outputs import make_write_error, write_atomically
from stoutflow.flows.schema import FLOW_SCHEMA

TableFormat = Literal["csv", "jsonl", "parquet"]
FORMATS: dict[str, TableFormat] = {
    ".csv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
}

ISO_TIME = "%Y-%m-%dT%H:%M:%S%.6fZ"
# A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first. The
# apostrophe itself is guarded too, so that taking one off always gives the text back.
FORMULA_START = r"^[=+\-@\t\r']"
# Bounds the text copies made on the way out, whatever the size of the caller's chunks.
SLICE_ROWS = 100_000


def table_format(path: Path) -> TableFormat:
    """The format that the name's ending asks for."""
    if path.suffix.lower() not in FORMATS:
        raise make_write_error(path, "the name must end in .csv, .jsonl or .parquet")
    return FORMATS[path.suffix.lower()]


def write_table(chunks: Iterable[pl.DataFrame] | pl.LazyFrame, path: Path) -> int:
    """Write chunks that share one schema, and count their rows. No chunks: an empty flow table."""
    kind = table_format(path)
    rows = 0

    def slices() -> Iterator[pl.DataFrame]:
        nonlocal rows
        for chunk in _frames(chunks):
            rows += chunk.height
            yield from chunk.iter_slices(SLICE_ROWS) if chunk.height else [chunk]

    with write_atomically(path) as draft:
        if kind == "parquet":
            _write_parquet(slices(), draft)
        else:
            _write_text(slices(), draft, kind)
    return rows


def _frames(chunks: Iterable[pl.DataFrame] | pl.LazyFrame) -> Iterator[pl.DataFrame]:
    """At least one frame, so that an empty table still has its columns."""
    schema = FLOW_SCHEMA
    if isinstance(chunks, pl.LazyFrame):
        schema = chunks.collect_schema()
        chunks = chunks.collect_batches(chunk_size=SLICE_ROWS)
    elif isinstance(chunks, pl.DataFrame):  # which would iterate over its columns
        chunks = [chunks]
    frames = iter(chunks)
    yield next(frames, pl.DataFrame(schema=schema))
    yield from frames


def _write_text(frames: Iterator[pl.DataFrame], draft: Path, kind: TableFormat) -> None:
    with draft.open("wb") as file:
        for number, frame in enumerate(frames):
            frame = frame.with_columns(pl.selectors.datetime().dt.convert_time_zone("UTC"))
            if kind == "csv":
                _defused(frame).write_csv(
                    file, include_header=number == 0, datetime_format=ISO_TIME
                )
            else:
                frame.with_columns(pl.selectors.datetime().dt.strftime(ISO_TIME)).write_ndjson(file)


def _defused(frame: pl.DataFrame) -> pl.DataFrame:
    """The frame with no cell or column name that a spreadsheet would take for a formula."""
    text = pl.selectors.string() | pl.selectors.categorical() | pl.selectors.enum()
    # Looking is five times faster than replacing, and most columns need no change.
    found = frame.select(text.cast(pl.String).str.contains(FORMULA_START).any())
    risky = pl.selectors.by_name([column.name for column in found if column.item()])
    cells = frame.with_columns(risky.cast(pl.String).str.replace(FORMULA_START, "'$0"))
    names = pl.Series(frame.columns, dtype=pl.String).str.replace(FORMULA_START, "'$0")
    return cells.rename(dict(zip(frame.columns, names, strict=True)))


def _write_parquet(frames: Iterator[pl.DataFrame], draft: Path) -> None:
    """Parquet cannot be appended to, so Polars pulls the frames, on a thread of its own."""
    first = next(frames)
    failures: list[BaseException] = []

    def source(*_pushdowns: object) -> Iterator[pl.DataFrame]:
        try:
            yield from chain([first], frames)
        except BaseException as failure:  # Polars would wrap it, and hide an InputError
            failures.append(failure)

    try:
        register_io_source(source, schema=first.schema).sink_parquet(draft, compression="snappy")
    except pl.exceptions.ComputeError as error:
        if "os error" not in str(error):
            raise
        raise OSError(str(error)) from error
    if failures:
        raise failures[0]
