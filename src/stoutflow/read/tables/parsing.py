"""Parses a table's files, or a frame, into string columns, within limits on size."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import polars as pl
import polars.selectors as cs
import psutil  # type: ignore[import-untyped]

from stoutflow.errors import InputError
from stoutflow.files.inputs import Input, expand_inputs
from stoutflow.files.parquet import (
    PARQUET_ERRORS,
    ParquetFile,
    make_corrupt_error,
    open_parquet_stream,
)
from stoutflow.files.streams import open_stream
from stoutflow.flows.ledger import Ledger, ReadContext
from stoutflow.read.delimited import LINE, split_rows
from stoutflow.read.frame_conversion import FRAME_NAME, drop_index_columns
from stoutflow.read.tables.detect import (
    LAYOUTS,
    TableStructure,
    build_structure,
    deduplicate_names,
    detect_frame_structure,
    detect_text_structure,
    is_parquet,
)
from stoutflow.read.tables.generic import GENERIC_LAYOUT
from stoutflow.read.tables.table import Layout
from stoutflow.read.text import Block, peek_head_text, read_blocks

Inputs = str | Path | Sequence[str | Path] | pl.DataFrame

_UNKNOWN_LAYOUT = f"not a known table ({', '.join(layout.name for layout in LAYOUTS)})"
_LABEL_ADVICE = "name its label column with --label"
_MAX_FLOAT32 = float(np.finfo(np.float32).max)  # tree models use float32 and reject larger values
_NUMERIC_WORDS = {"true": "1", "false": "0"}
_NUMERIC_WORDS |= dict.fromkeys(["na", "n/a", "#n/a", "null", "none", "?", "-"], "nan")
# A comma that cannot be a thousands separator, as in "0,5" but not "1,234".
_DECIMAL_COMMA = r"^-?(\d+,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+)([eE][-+]?\d+)?$"
# Sufficient for all of CIC-IDS2017 (224 million cells) or KDD Cup 1999.
MAX_CELLS, MAX_ROWS, MAX_TEXT_BYTES = 250_000_000, 10_000_000, 2_000_000_000
# Measured at peak memory in training, when each cell is stored as text and as a number.
_BYTES_PER_CELL, _BYTES_PER_ROW, _TEXT_COPY_COUNT = 40, 200, 2
_EXTRA_BYTES_PER_FLOAT = 40  # a typed float's text has up to 17 digits
_RESERVED_BYTES = 2_000_000_000  # for the process and training sample; at most half of memory
_SIZE_ADVICE = "give a sample of its rows, or fewer files at a time"


@dataclass
class SizeBudget:
    """Cumulative size of a table's files. A table is loaded whole, so its size is limited."""

    row_count: int = 0
    cell_count: int = 0
    text_bytes: int = 0
    memory_bytes: int = 0  # estimated peak

    def add(self, name: str, height: int, width: int, text_bytes: int = 0, floats: int = 0) -> None:
        """Add a file or block with `floats` float columns. Raise InputError above a limit."""
        self.row_count += height
        self.cell_count += height * width
        self.text_bytes += text_bytes
        for amount, limit, unit in (
            (self.cell_count, MAX_CELLS, "cells"),
            (self.row_count, MAX_ROWS, "rows"),
            (self.text_bytes, MAX_TEXT_BYTES, "bytes of text"),
        ):
            if amount > limit:
                cause = f"the table is over the limit of {limit:,} {unit}"
                raise InputError(f"{name}: {cause}: {_SIZE_ADVICE}")
        row_bytes = _BYTES_PER_ROW + _BYTES_PER_CELL * width + _EXTRA_BYTES_PER_FLOAT * floats
        self.memory_bytes += height * row_bytes + _TEXT_COPY_COUNT * text_bytes
        limit_bytes = get_memory_limit()
        if self.memory_bytes > limit_bytes - min(_RESERVED_BYTES, limit_bytes / 2):
            raise InputError(
                f"{name}: the table would not fit in the {limit_bytes / 1e9:.1f} GB of memory that"
                f" it can have here: {_SIZE_ADVICE}"
            )


@cache
def get_memory_limit() -> int:
    """Return physical memory in bytes, or the cgroup limit or rlimit if that is lower."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError, ValueError):  # no cgroup, or "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if psutil.LINUX:
        limits += (psutil.Process().rlimit(k)[0] for k in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA))
    return int(min(limit for limit in limits if limit > 0))


@dataclass
class Partition:
    """The rows of one file or frame."""

    context: ReadContext
    layout: Layout
    originals: dict[str, str]  # original name of each column
    texts: pl.DataFrame
    lines: pl.Series
    opaque_columns: Sequence[str] = ()  # nested, binary or object columns
    duration_columns: Sequence[str] = ()  # converted to seconds


def read_partitions(inputs: Inputs, ledger: Ledger, *, any_layout: bool) -> list[Partition]:
    """Check the size of every file before parsing any, so that an oversized table fails early."""
    budget = SizeBudget()
    if isinstance(inputs, pl.DataFrame):
        return [
            _load_frame(
                drop_index_columns(inputs), ReadContext(FRAME_NAME, ledger), budget, any_layout
            )
        ]
    paths = [inputs] if isinstance(inputs, str | Path) else inputs
    loaders = [_prepare_loader(item, ledger, budget, any_layout) for item in expand_inputs(paths)]
    if not any(loaders):
        raise InputError(f"{paths[0]}: no file there is a table")
    return [load() for load in loaders if load]


def concat_partitions(partitions: Sequence[Partition]) -> pl.DataFrame:
    """Concatenate `partitions`. Only leaking columns may differ, as in CSE-CIC-IDS2018."""
    first = partitions[0]
    for partition in partitions[1:]:
        if partition.layout is not first.layout:
            layouts = f"{partition.layout.name}, but {first.context.name} is {first.layout.name}"
            raise InputError(f"{partition.context.name} is {layouts}: give one kind of table")
        unshared = sorted(set(partition.texts.columns) ^ set(first.texts.columns))
        if unshared := [name for name in unshared if not first.layout.leaks(name)]:
            raise InputError(
                f"{partition.context.name} and {first.context.name} have different columns: "
                f"only one has {', '.join(unshared[:8])}"
            )
    return pl.concat([partition.texts for partition in partitions], how="diagonal")


def _load_frame(
    frame: pl.DataFrame, context: ReadContext, budget: SizeBudget, any_layout: bool
) -> Partition:
    structure = detect_frame_structure(frame)
    if structure.layout is GENERIC_LAYOUT and not any_layout:
        raise InputError(f"{FRAME_NAME}: {_UNKNOWN_LAYOUT}: {_LABEL_ADVICE}")
    if frame.is_empty():
        raise InputError(f"{FRAME_NAME} has no rows")
    # The frame's text is shared, not copied, so it is not counted.
    budget.add(FRAME_NAME, *frame.shape, floats=_count_float_columns(frame.schema))
    return _load_typed_rows(frame, structure, context)


def _prepare_loader(
    item: Input, ledger: Ledger, budget: SizeBudget, any_layout: bool
) -> Callable[[], Partition] | None:
    """Add `item` to `budget` and return its loader; None for a non-table file in a directory."""
    context = ReadContext(item.name, ledger)
    with open_stream(item) as stream:
        parquet: ParquetFile | None = None
        structure: TableStructure | None
        if is_parquet(stream):
            with _translate_parquet_errors(item.name):
                parquet = open_parquet_stream(stream)
                structure = build_structure(parquet.table.collect_schema().names(), item.name)
        else:
            structure = detect_text_structure(peek_head_text(stream), item.name)
        if not structure or (structure.layout is GENERIC_LAYOUT and not any_layout):
            if item.named:
                advice = _LABEL_ADVICE if structure else "no header was found"
                raise InputError(f"{item.name}: {stream.broken or f'{_UNKNOWN_LAYOUT}: {advice}'}")
            ledger.ignored_files.append(item.name)
            return None
        if parquet:
            _measure_parquet(parquet, budget)
            return partial(_load_parquet, parquet, structure, context)
        blocks: deque[Block] = deque()
        for block in read_blocks(stream):
            budget.add(item.name, block.height, len(structure.originals), len(block.data))
            blocks.append(block)
        return partial(_load_text, blocks, stream.broken, structure, context)


def _measure_parquet(parquet: ParquetFile, budget: SizeBudget) -> None:
    schema = parquet.table.collect_schema()
    for name, dtype in schema.items():
        if _is_opaque(dtype):
            raise InputError(f"{parquet.name}: {name} holds {dtype}, not numbers or text")
    row_count = parquet.cells // max(len(schema), 1)
    budget.add(parquet.name, row_count, len(schema), floats=_count_float_columns(schema))
    sizes = parquet.table.select(cs.string().str.len_bytes().cast(pl.Int64).sum())
    with _translate_parquet_errors(parquet.name):
        text_bytes = sum(column[0] for column in sizes.collect(engine="streaming"))
    budget.add(parquet.name, 0, 0, text_bytes)


def _count_float_columns(schema: pl.Schema) -> int:
    return sum(dtype.is_float() for dtype in schema.dtypes())


def _load_parquet(
    parquet: ParquetFile, structure: TableStructure, context: ReadContext
) -> Partition:
    with _translate_parquet_errors(context.name):
        table = parquet.whole()
    if table.is_empty():
        raise InputError(f"{context.name}: no usable row: empty")
    return _load_typed_rows(table, structure, context)


@contextmanager
def _translate_parquet_errors(name: str) -> Iterator[None]:
    try:
        yield
    except PARQUET_ERRORS as error:
        raise make_corrupt_error(name) from error


def _load_text(
    blocks: deque[Block], stream_error: str | None, structure: TableStructure, context: ReadContext
) -> Partition:
    chunks = []
    while blocks:
        block = blocks.popleft()  # releases the block's memory
        if block.unfinished and stream_error:
            context.skip("cut short", block.get_line_numbers())
        else:
            chunks.append(parse_block(block, structure, context))
    if not sum(chunk.height for chunk in chunks):
        cause = stream_error or context.first_error or "empty"
        raise InputError(f"{context.name}: no usable row: {cause}")
    if stream_error:
        context.warn(f"{stream_error}; the part before that was read")
    return _create_partition(pl.concat(chunks), structure, context)


def _create_partition(
    rows: pl.DataFrame, structure: TableStructure, context: ReadContext
) -> Partition:
    named = structure.named_columns
    originals = dict(zip(named, deduplicate_names(list(named.values())), strict=True))
    return Partition(context, structure.layout, originals, rows.drop(LINE), rows[LINE])


def _is_opaque(dtype: pl.DataType) -> bool:
    return dtype.is_nested() or dtype in (pl.Binary, pl.Object)


def _load_typed_rows(
    table: pl.DataFrame, structure: TableStructure, context: ReadContext
) -> Partition:
    """Cast every column to strings. Durations become seconds; opaque columns become null."""

    def cast_column(column: pl.Series) -> pl.Series:
        if _is_opaque(column.dtype):
            return pl.Series(dtype=pl.String).clear(len(column))
        if column.dtype == pl.Duration:
            column = column.dt.total_nanoseconds() / 1e9
        if column.dtype.is_numeric():
            return (column.fill_nan(None) if column.dtype.is_float() else column).cast(pl.String)
        return column.cast(pl.String).str.strip_chars().replace("", None)

    columns = dict(zip(structure.header.names, table, strict=True))
    rows = pl.DataFrame({name: cast_column(columns[name]) for name in structure.named_columns})
    rows = rows.with_row_index(LINE, 1).cast({LINE: pl.Int64})
    partition = _create_partition(rows, structure, context)
    partition.opaque_columns = [name for name in columns if _is_opaque(columns[name].dtype)]
    partition.duration_columns = [name for name in columns if columns[name].dtype == pl.Duration]
    return partition


def parse_block(block: Block, structure: TableStructure, context: ReadContext) -> pl.DataFrame:
    """Return the stripped cells of the named columns, with LINE. Empty cells are null."""
    header, names = structure.header, list(structure.named_columns)
    skipped_count = min(max(structure.preamble_lines + 1 - block.first_line, 0), block.height)
    if skipped_count == block.height:
        return pl.DataFrame(schema=dict.fromkeys(names, pl.String) | {LINE: pl.Int64})
    rows, malformed = split_rows(block.slice_lines(skipped_count, block.height), header, names)
    if structure.arff:
        malformed = malformed.filter(~pl.col("text").str.starts_with("%"))
    if malformed.height and not block.unfinished:
        for missing_count in structure.layout.missing_field_counts:
            if malformed.is_empty():
                break
            padded = "".join(malformed["text"] + header.separator * missing_count + "\n")
            recovered, _ = split_rows(Block(padded.encode(), 0), header, rows.columns)
            lines = malformed["line"].gather(recovered[LINE]).alias(LINE)
            rows = pl.concat([rows, recovered.with_columns(lines)]).sort(LINE)
            malformed = malformed.filter(~pl.col("line").is_in(lines.implode()))
    context.skip("cut short" if block.unfinished else "wrong number of fields", malformed["line"])
    if block.unfinished and rows.height:
        context.warn("no line break at the end; the last value may be cut")
    # Process all cells as one column: per-column overhead dominates with 900 columns.
    cells = pl.concat(rows.drop(LINE).get_columns(), rechunk=True).str.strip_chars()
    if structure.arff:
        cells = cells.str.strip_chars("'").replace("?", None)
    rows = _split_into_columns(cells.replace("", None), names).with_columns(rows[LINE])
    # Concatenated files repeat their header, possibly with a byte-order mark.
    last_columns = list(structure.named_columns.items())[-3:]
    is_header = (pl.col(n).str.strip_chars("\ufeff ").eq_missing(o) for n, o in last_columns)
    return rows.filter(~pl.all_horizontal(is_header))


def _split_into_columns(cells: pl.Series, names: Sequence[str]) -> pl.DataFrame:
    """Reshape `cells`, in column-major order, into a frame with the columns `names`."""
    height = len(cells) // len(names)
    return pl.DataFrame({name: cells.slice(i * height, height) for i, name in enumerate(names)})


def parse_numbers(texts: pl.DataFrame, lines: pl.Series, name: str) -> tuple[pl.DataFrame, int]:
    """Return floats and the count of values clipped to float32. Raise for a non-numeric cell."""
    cells = pl.concat(texts.get_columns(), rechunk=True)
    values = cells.cast(pl.Float64, strict=False)
    indexes = (values.is_null() & cells.is_not_null()).arg_true()
    unparsed = cells.gather(indexes).str.to_lowercase().replace(_NUMERIC_WORDS)
    if unparsed.str.contains(_DECIMAL_COMMA).any() and not cells.str.contains(r"\.\d+$").any():
        unparsed = unparsed.str.replace(",", ".", literal=True)
    reparsed = unparsed.cast(pl.Float64, strict=False)
    if reparsed.has_nulls():
        column, row = divmod(indexes.filter(reparsed.is_null())[0], texts.height)
        raise InputError(
            f"{name}:{lines[row]}: {texts.columns[column]} is {texts[row, column][:40]!r}, "
            "which is no plain number; if a spreadsheet saved this file, use the original"
        )
    values = values.scatter(indexes, reparsed).fill_nan(None)
    clipped = int((values.abs() > _MAX_FLOAT32).sum())
    return _split_into_columns(values.clip(-_MAX_FLOAT32, _MAX_FLOAT32), texts.columns), clipped
