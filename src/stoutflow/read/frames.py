"""Converts typed tables, from Parquet or in-memory frames, to records."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from stoutflow.errors import InputError
from stoutflow.files.parquet import (
    PARQUET_ERRORS,
    count_string_bytes,
    make_corrupt_error,
    open_parquet_stream,
)
from stoutflow.files.streams import Stream
from stoutflow.flows.ledger import ReadContext, Source
from stoutflow.flows.schema import RECORD_SCHEMA, ROW_INDEX
from stoutflow.flows.times import parse_time_zone
from stoutflow.read.columns import RawColumns
from stoutflow.read.delimited import LINE, MAX_COLUMNS, normalize_column_name
from stoutflow.read.format import TextFormat, UnknownFormatError, convert_to_records
from stoutflow.read.formats.native import NATIVE
from stoutflow.read.formats.registry import TABLE_FORMATS
from stoutflow.read.frame_conversion import restore_index_columns
from stoutflow.read.labels import add_label_columns
from stoutflow.read.mapping import (
    LABEL_SETTINGS,
    UNIT_SETTINGS,
    check_settings,
    create_mapped_format,
    create_renamed_native_format,
    describe_missing_columns,
    find_absent_columns,
    find_columns,
    match_columns,
)
from stoutflow.read.parsers import TEXT_FORMATS, check_required_columns
from stoutflow.read.tables.detect import detect_frame_structure
from stoutflow.read.tables.flows import create_frame_flow_format

CHUNK_ROWS = 250_000  # about the row count of a text block
MAX_CHUNK_TEXT_BYTES = 256 << 20  # about 1,000 bytes per row; a flow needs about 100
_SAMPLE_ROWS = 5000
_NATIVE_FRAME_NAME = f"{NATIVE.name} frame"
_SORT_KEY = ("start", "src_ip", "src_port", "dst_ip", "dst_port", "proto", "src_bytes", "dst_bytes")
_NANOSECONDS_PER_UNIT = {"ECS": 1, "CIC-IDS": 1000}  # formats whose durations are not in seconds
_MAX_EXACT_FLOAT32 = 1 << 24  # larger integers are rounded


def convert_frame_to_records(
    frame: pl.DataFrame | pl.LazyFrame, context: ReadContext
) -> Iterator[pl.DataFrame]:
    """Yield chunks in RECORD_SCHEMA from a typed table. The caller counts them as used.

    The columns must be a known exporter's, have common names, or be named in `context.columns`.
    Naive times are in `context.tz`. Values are cast to strings and validated like those of a file;
    invalid rows are recorded in `context.ledger` by 1-based row number.
    """
    table = _flatten_structs(frame.lazy())
    for records, _ in _convert_chunks(table, detect_frame_format(table, context), context):
        yield records


def read_frame(frame: pl.DataFrame, context: ReadContext, *, traced: bool = False) -> pl.DataFrame:
    """Return a user frame's records in a canonical order, with ROW_INDEX if `traced`.

    Unlike a configuration shared by many logs, `context.columns` must match this frame.
    """
    parse_time_zone(context.tz)
    table = _flatten_structs(restore_index_columns(frame).lazy())
    format, chunks, error = _detect_user_frame_format(table, context), [], None
    for records, columns in _convert_chunks(table, format, context):
        indexes = (columns.rows[LINE].filter(columns.usable) - 1).cast(pl.UInt32).alias(ROW_INDEX)
        chunks.append(records.with_columns(indexes) if traced else records)
        error = error or _describe_error(table, format, columns.context)
    # If most rows are malformed, the remaining ones are probably misinterpreted too.
    if 2 * context.malformed_count > frame.height:
        raise InputError(
            f"{context.name}: {context.malformed_count:,} of {frame.height:,} rows {error}"
        )
    records = pl.concat(chunks) if chunks else pl.DataFrame(schema=RECORD_SCHEMA)
    context.ledger.used += records.height
    context.ledger.sources.append(Source(context.name, format.name, records.height))
    return records.sort(*_SORT_KEY, "duration", "packets", maintain_order=True)


def find_unused_columns(frame: pl.DataFrame, context: ReadContext) -> list[str]:
    """Return the columns of a user frame that the reader ignores, such as ids and comments."""
    table = _flatten_structs(restore_index_columns(frame.head(_SAMPLE_ROWS)).lazy())
    used = set(map(normalize_column_name, _detect_user_frame_format(table, context).columns))
    present = (name for name in frame.columns if name in table.collect_schema())
    unread = (name for name in present if normalize_column_name(name) not in used)
    return [name for name in unread if frame.schema[name] != pl.Struct]


def detect_frame_format(
    table: pl.LazyFrame, context: ReadContext, sample_rows: int | None = _SAMPLE_ROWS
) -> TextFormat:
    check_settings(context.columns)
    table = _flatten_structs(table)
    names = table.collect_schema().names()
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{context.name}: more columns than the limit of {MAX_COLUMNS}")
    normalized = list(map(normalize_column_name, names))
    mapping = find_columns(names, context.columns, only_given=True)
    first_row = table.head(int("0" in names)).collect()  # identifies headerless layouts
    labels = match_columns(names, context.columns)
    label_overrides = context.columns.keys() & set(LABEL_SETTINGS)
    if not mapping and (benchmark := create_frame_flow_format(detect_frame_structure(first_row))):
        return add_label_columns(benchmark, labels) if label_overrides else benchmark
    for format in () if mapping else (*TABLE_FORMATS, *TEXT_FORMATS):
        if format.matches(normalized):
            check_required_columns(format, normalized, context)
            reads_labels = "label" in format.columns and not label_overrides
            return format if reads_labels else add_label_columns(format, labels)
    if not (mapping := mapping or find_columns(names, context.columns)):
        cause = describe_missing_columns(names, context)
        raise UnknownFormatError(f"{context.name}: not a flow table: {cause}")
    return create_mapped_format(
        mapping, _read_sample(table.slice(0, sample_rows), mapping, context)
    )


def _read_sample(table: pl.LazyFrame, mapping: dict[str, str], context: ReadContext) -> RawColumns:
    """Read the mapped columns in chunks within the text limit; a user frame is sampled in full."""
    format = TextFormat("table", lambda _: {}, columns=tuple(mapping.values()))
    offsets = range(0, table.select(pl.len()).collect().item() or 1, CHUNK_ROWS)
    chunks = (_collect_strings(table.slice(i, CHUNK_ROWS), format, context) for i in offsets)
    return RawColumns(pl.concat(chunks), context.fork())


def _detect_user_frame_format(table: pl.LazyFrame, context: ReadContext) -> TextFormat:
    check_settings(context.columns)
    schema = table.collect_schema()
    if find_absent_columns(schema, context.columns):
        raise InputError(f"{context.name}: {describe_missing_columns(schema, context)}")
    originals = {normalize_column_name(name): name for name in schema}
    if NATIVE.matches(originals) or {"byte_layer", "outcome"} <= originals.keys():
        # Native column names take precedence over common names among the user's extra columns.
        mapping = match_columns(schema, context.columns)
        mapping |= {key: name for key, name in originals.items() if key not in context.columns}
        mapping = {key: mapping[key] for key in mapping if key in NATIVE.columns}
        check_required_columns(NATIVE, mapping, context)
        # Native durations are float seconds. Integers may have any unit.
        unit = "s" if mapping["duration"] == "duration" and schema["duration"].is_float() else None
        rows = table.head(0) if unit else table
        sample = _read_sample(rows, {"duration": mapping["duration"]}, context)
        return replace(create_renamed_native_format(mapping, sample, unit), name=_NATIVE_FRAME_NAME)
    format = detect_frame_format(table, context, sample_rows=None)
    units = [key for key in UNIT_SETTINGS if key in context.columns]
    if format.name != "table" and units:
        raise InputError(f"{context.name} has {format.name}'s columns, and takes no {units[0]}")
    return format


def _convert_chunks(
    table: pl.LazyFrame, format: TextFormat, context: ReadContext
) -> Iterator[tuple[pl.DataFrame, RawColumns]]:
    for offset in range(0, table.select(pl.len()).collect().item(), CHUNK_ROWS):
        rows = _collect_strings(table.slice(offset, CHUNK_ROWS), format, context)
        columns = RawColumns(rows.with_row_index(LINE, offset + 1), context.fork())
        records = convert_to_records(format, columns)
        context.merge(columns.context)
        yield records, columns


def _describe_error(table: pl.LazyFrame, format: TextFormat, context: ReadContext) -> str | None:
    """Describe the first malformed row, naming the columns that hold the quoted value."""
    if not (error := context.first_error):
        return None
    row_number, _, cause = error.removeprefix("line ").partition(": ")
    row = _collect_strings(table.slice(int(row_number) - 1, 1), format, context)
    names = [column.name for column in row if f"({(column[0] or '')[:40]!r})" in cause]
    return f"cannot be read; row {row_number}: {cause}" + f" in {' or '.join(names)}" * bool(names)


def _flatten_structs(table: pl.LazyFrame) -> pl.LazyFrame:
    """Replace each struct column with its fields, under names such as `source.ip`."""
    while nested := [n for n, dtype in table.collect_schema().items() if dtype == pl.Struct]:
        table = table.unnest(nested, separator=".")
    return table


def _collect_strings(table: pl.LazyFrame, format: TextFormat, context: ReadContext) -> pl.DataFrame:
    names = {normalize_column_name(name): name for name in reversed(table.collect_schema().names())}
    keys = map(normalize_column_name, format.columns)
    rows = table.select(**{key: names[key] for key in keys if key in names}).collect()
    if count_string_bytes(rows) > MAX_CHUNK_TEXT_BYTES:
        raise InputError(
            f"{context.name}: {rows.height:,} rows hold more text than the limit of"
            f" {MAX_CHUNK_TEXT_BYTES >> 20} MB, which no flows do"
        )
    return pl.DataFrame([_cast_to_string(column, format.name, context.name) for column in rows])


def _cast_to_string(column: pl.Series, format_name: str, input_name: str) -> pl.Series:
    dtype = column.dtype
    if isinstance(dtype, pl.Datetime):
        if dtype.time_unit == "ns":  # remove pandas's floating-point error
            column = column.dt.round("1us")
        if dtype.time_zone:
            return column.dt.convert_time_zone("UTC").dt.to_string("%Y-%m-%dT%H:%M:%S%.6fZ")
        return column.dt.to_string("%Y-%m-%dT%H:%M:%S%.6f")
    if dtype == pl.Duration:
        if nanoseconds := _NANOSECONDS_PER_UNIT.get(format_name):
            return (column.dt.total_nanoseconds() // nanoseconds).cast(pl.String)
        seconds = (column.dt.total_microseconds() / 1e6).cast(pl.String)
        return seconds + "s" if format_name in ("table", _NATIVE_FRAME_NAME) else seconds
    if dtype == pl.Time:
        return column.dt.to_string("%H:%M:%S%.6f")
    is_float32 = dtype == pl.Float32 and "byte" not in column.name
    if is_float32 and (column > 64 * _MAX_EXACT_FLOAT32).all():
        raise InputError(f"{input_name}: {column.name} is in 32-bit floats, which lose the minute")
    if dtype.is_float():
        return column.fill_nan(None).cast(pl.String)
    try:
        if isinstance(dtype, pl.List):
            return column.cast(pl.List(pl.String)).list.join(",")
        return column.cast(pl.String)
    except pl.exceptions.PolarsError:
        raise InputError(f"{input_name}: the column {column.name} is of type {dtype}") from None


class ParquetReader:
    name = "Parquet"
    has_pending_records = False

    def matches(self, head: bytes) -> bool:
        return head.startswith(b"PAR1")

    def read(self, stream: Stream, context: ReadContext, source: Source) -> Iterator[pl.DataFrame]:
        try:
            table = open_parquet_stream(stream).table
            source.format = f"{detect_frame_format(table, context).name} Parquet"
            yield from convert_frame_to_records(table, context)
        except PARQUET_ERRORS as error:
            raise make_corrupt_error(stream.name) from error

    def finish(self, context: ReadContext) -> Iterator[pl.DataFrame]:
        yield from ()
