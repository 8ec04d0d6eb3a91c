"""Opening Parquet files. A few bytes can expand to gigabytes, so sizes are checked first."""

import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

import polars as pl

from stoutflow.errors import InputError
from stoutflow.files.streams import Stream, get_max_decompressed_size

Struct = dict[int, Any]  # by field id
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)


class Int64(int):
    """An integer that is written as i64; any other is written as i32."""


def read_struct(data: bytes | mmap, offset: int) -> tuple[Struct, int]:
    """Return the booleans, integers, lists and structs at `offset`, and the end offset.

    Corrupt data raises ValueError, IndexError or RecursionError.
    """
    fields, field_id = {}, 0
    while header := data[offset]:
        offset, type_id = offset + 1, header & 15
        if header >> 4:
            field_id += header >> 4
        else:
            field_id, offset = _read_value(data, offset, _I16)
        fields[field_id], offset = (
            _read_value(data, offset, type_id) if type_id > _FALSE else (type_id == _TRUE, offset)
        )
    return fields, offset + 1


def _read_value(data: bytes | mmap, offset: int, type_id: int) -> tuple[Any, int]:
    if _I16 <= type_id <= _I64:
        zigzag, offset = _read_varint(data, offset)
        return (zigzag >> 1) ^ -(zigzag & 1), offset
    if type_id == _STRUCT:
        return read_struct(data, offset)
    if type_id == _BINARY:
        size, offset = _read_varint(data, offset)
        return None, offset + size
    if type_id in (_LIST, _SET):
        size, type_id = divmod(data[offset], 16)
        size, offset = _read_varint(data, offset + 1) if size == 15 else (size, offset + 1)
        if size > len(data) - offset:
            raise ValueError(f"a list of {size} items exceeds the data")
        items = []
        for _ in range(size):
            item, offset = _read_value(data, offset, type_id)
            items.append(item)
        return items, offset
    if type_id in (_TRUE, _FALSE, _BYTE, _DOUBLE):
        return None, offset + (8 if type_id == _DOUBLE else 1)
    raise ValueError(f"Thrift type {type_id} is not used in Parquet")


def _read_varint(data: bytes | mmap, offset: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[offset]) > 127:
        value, shift, offset = value | (byte & 127) << shift, shift + 7, offset + 1
        if shift > 63:
            raise ValueError("a varint exceeds 64 bits")
    return value | byte << shift, offset + 1


def write_struct(fields: Struct) -> bytes:
    """Encode `fields` of booleans, integers, bytes, structs and non-empty lists."""
    chunks = []
    for field_id, value in sorted(fields.items()):
        type_id, body = _encode_value(value)
        chunks += [bytes([type_id]), _encode_value(field_id)[1], body]
    return b"".join([*chunks, b"\0"])


def _encode_value(value: Any) -> tuple[int, bytes]:
    if isinstance(value, bool):
        return _TRUE if value else _FALSE, b""
    if isinstance(value, int):
        return _I64 if isinstance(value, Int64) else _I32, _encode_varint(
            2 * abs(value) - (value < 0)
        )
    if isinstance(value, bytes):
        return _BINARY, _encode_varint(len(value)) + value
    if isinstance(value, dict):
        return _STRUCT, write_struct(value)
    type_ids, items = zip(*map(_encode_value, value), strict=True)
    return _LIST, b"".join([bytes([0xF0 | type_ids[0]]), _encode_varint(len(items)), *items])


def _encode_varint(value: int) -> bytes:
    return (
        bytes([value]) if value < 128 else bytes([128 | value & 127]) + _encode_varint(value >> 7)
    )


PARQUET_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)
_LAYOUT_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
MAX_PIPED_BYTES = 256 << 20  # the footer is last, so piped input is buffered
MAX_FOOTER_BYTES = 16 << 20  # enough for 7,000 row groups of a flow table
MAX_DEPTH = 64
# As text a row takes 100 bytes and a cell 5, so these match the limit on compressed logs.
MIN_ROW_LIMIT, MAX_ROWS_PER_BYTE = 1_000_000, 5
MIN_CELL_LIMIT, MAX_CELLS_PER_BYTE = 20_000_000, 100
_TYPICAL_ROW_BYTES = 10  # compressed

_MAGIC = b"PAR1"

# Field ids from the format's parquet.thrift.
_VERSION, _SCHEMA, _FILE_ROWS, _GROUPS = 1, 2, 3, 4
_TYPE, _WIDTH, _REPETITION, _NAME, _CHILDREN = 1, 2, 3, 4, 5
_CHUNKS, _GROUP_BYTES, _GROUP_ROWS = 1, 2, 3
_CHUNK_OFFSET, _CHUNK_METADATA = 2, 3
_ENCODINGS, _PATH, _CODEC, _COUNT, _RAW_BYTES, _CHUNK_BYTES = range(2, 8)
_DATA_OFFSET, _DICTIONARY_OFFSET = 9, 11
_UNCOMPRESSED, _COMPRESSED, _DATA, _DICTIONARY, _DATA_2 = 2, 3, 5, 7, 8
_VALUES, _ENCODING = 1, {_DATA: 2, _DATA_2: 4}
# Values of its enums.
_INT32, _FIXED_WIDTH = 1, 7
_REQUIRED, _OPTIONAL, _REPEATED = 0, 1, 2
_DELTA_BINARY_PACKED, _DELTA_BYTE_ARRAY = 5, 7


@dataclass(frozen=True)
class ParquetFile:
    name: str
    size: int  # in bytes, as stored
    cells: int
    table: pl.LazyFrame

    def whole(self) -> pl.DataFrame:
        """Load all columns, subject to the limits on cells and string bytes."""
        if self.cells > max(MIN_CELL_LIMIT, MAX_CELLS_PER_BYTE * self.size):
            raise _make_expansion_error(self.name, self.size, f"{self.cells:,} cells")
        rows = self.table.collect()
        _check_expansion(self.name, self.size, count_string_bytes(rows))
        return rows


def open_parquet_stream(stream: Stream) -> ParquetFile:
    path = stream.source.path
    if path and path.is_file() and not stream.compressed:
        return open_parquet(path, stream.name)
    data = stream.read(MAX_PIPED_BYTES)
    if stream.read(1):
        limit = f"{MAX_PIPED_BYTES >> 20} MB"
        raise InputError(f"{stream.name}: Parquet over {limit} must be a plain file, not a pipe")
    size = stream.consumed  # so that outer compression cannot multiply the limits
    cell_count = _check_limits(data, stream.name, size)
    return ParquetFile(stream.name, size, cell_count, pl.scan_parquet(io.BytesIO(data)))


def open_parquet(path: Path, name: str, trusted_row_count: int = 0) -> ParquetFile:
    """Open `path`, accepting `trusted_row_count` rows, which stoutflow wrote, at any density."""
    if not (size := path.stat().st_size):
        raise make_corrupt_error(name)
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
        cell_count = _check_limits(data, name, max(size, trusted_row_count * _TYPICAL_ROW_BYTES))
    return ParquetFile(name, size, cell_count, pl.scan_parquet(path.resolve(), glob=False))


def make_corrupt_error(name: str) -> InputError:
    return InputError(f"{name}: the Parquet file is cut short or corrupt")


def count_string_bytes(rows: pl.DataFrame) -> int:
    """Return the size of all strings if copied per row; as read, equal ones share memory."""
    total = 0
    for column in rows:
        while isinstance(column.dtype, pl.List):
            column = column.explode()
        if column.dtype in (pl.Categorical, pl.Enum):
            column = column.cast(pl.String)
        if column.dtype in (pl.String, pl.Binary):
            total += int(column.cast(pl.Binary).bin.size().cast(pl.Int64).sum())
    return total


def _check_limits(data: bytes | mmap, name: str, size: int) -> int:
    """Raise InputError if the file is corrupt or exceeds a limit; else return its cell count."""
    footer_size = int.from_bytes(data[-8:-4], "little")
    if data[-4:] != _MAGIC or footer_size > len(data) - 12:
        raise make_corrupt_error(name)
    if footer_size > MAX_FOOTER_BYTES:
        raise InputError(
            f"{name}: its index is over the limit of {MAX_FOOTER_BYTES >> 20} MB; write larger"
            " row groups"
        )
    try:
        layout = _Layout(data, data[-8 - footer_size : -8])
        if layout.depth > MAX_DEPTH:
            raise InputError(f"{name}: columns are nested deeper than the limit of {MAX_DEPTH}")
        if layout.row_count > max(MIN_ROW_LIMIT, MAX_ROWS_PER_BYTE * size):
            raise _make_expansion_error(name, size, f"{layout.row_count:,} rows")
        _check_expansion(name, size, layout.uncompressed_bytes)
        budget_bytes = get_max_decompressed_size(size) - layout.uncompressed_bytes
        prefix_bytes = layout.count_prefix_bytes(budget_bytes)
    except (*_LAYOUT_ERRORS, *PARQUET_ERRORS) as error:
        raise make_corrupt_error(name) from error
    _check_expansion(name, size, layout.uncompressed_bytes + prefix_bytes)
    return layout.cell_count


def _check_expansion(name: str, size: int, uncompressed_bytes: int) -> None:
    if uncompressed_bytes > get_max_decompressed_size(size):
        raise _make_expansion_error(name, size, f"{uncompressed_bytes >> 20:,} MB")


def _make_expansion_error(name: str, size: int, amount: str) -> InputError:
    return InputError(
        f"{name}: {size:,} bytes of Parquet unpack to {amount}, which no real table does;"
        " if you trust it, convert it to CSV first"
    )


@dataclass(frozen=True)
class _Column:
    depth: int = 0
    optional_depth: int = 0  # count of nullable nodes on its path
    in_list: bool = False
    width: int = 0  # in bytes, if fixed


@dataclass(frozen=True)
class _Page:
    header: Struct
    offset: int  # of the page body

    @property
    def value_count(self) -> int:
        return max(0, *(self.header.get(kind, {}).get(_VALUES, 0) for kind in _ENCODING))

    @property
    def uncompressed_bytes(self) -> int:
        """Every declared dictionary entry is allocated, regardless of the page's content."""
        entry_count = self.header.get(_DICTIONARY, {}).get(_VALUES, 0)
        return int(max(self.header[_UNCOMPRESSED], entry_count, 0))

    @property
    def is_prefix_encoded(self) -> bool:
        return any(
            self.header.get(kind, {}).get(field_id) == _DELTA_BYTE_ARRAY
            for kind, field_id in _ENCODING.items()
        )


class _Layout:
    """A file's uncompressed sizes, from the page headers by which Polars allocates.

    The footer's sizes are not trusted. Corrupt data raises one of _LAYOUT_ERRORS.
    """

    def __init__(self, data: bytes | mmap, footer_bytes: bytes) -> None:
        footer, _ = read_struct(footer_bytes, 0)
        columns = list(_iter_columns(footer[_SCHEMA]))
        self._data, self._prefixed = data, list[tuple[_Column, int, list[_Page]]]()
        value_counts, self.uncompressed_bytes = Counter[int](), 0  # by column; list items count
        for column_index, codec, pages in _iter_chunks(data, footer[_GROUPS]):
            value_counts[column_index] += (count := sum(page.value_count for page in pages))
            self.uncompressed_bytes += (
                sum(page.uncompressed_bytes for page in pages) + count * columns[column_index].width
            )
            if prefixed := [page for page in pages if page.is_prefix_encoded]:
                self._prefixed.append((columns[column_index], codec, prefixed))
        group_row_count = sum(abs(group[_GROUP_ROWS]) for group in footer[_GROUPS])
        self.row_count: int = max(footer[_FILE_ROWS], group_row_count, *value_counts.values())
        self.cell_count = value_counts.total()
        self.depth = max((column.depth for column in columns), default=0)

    def count_prefix_bytes(self, budget_bytes: int) -> int:
        """Count the prefix bytes that DELTA_BYTE_ARRAY omits from its strings.

        The upper bound is one page per string; they are counted exactly only if that exceeds
        `budget_bytes`.
        """
        bounds = [
            sum(p.value_count * p.uncompressed_bytes for p in pages) for *_, pages in self._prefixed
        ]
        if sum(bounds) <= budget_bytes:
            return sum(bounds)
        return sum(
            bound if column.in_list else _sum_prefix_lengths(self._data, column, codec, pages)
            for bound, (column, codec, pages) in zip(bounds, self._prefixed, strict=True)
        )


def _iter_columns(schema: list[Struct]) -> Iterator[_Column]:
    """Yield the leaves of `schema`, which lists a tree in preorder."""
    parents = [(_Column(), schema[0][_CHILDREN])]  # with the count of remaining children
    for element in schema[1:]:
        while parents[-1][1] <= 0:
            parents.pop()
        parent, child_count = parents.pop()
        repetition = element.get(_REPETITION, _REQUIRED)
        column = _Column(
            parent.depth + 1,
            parent.optional_depth + (repetition == _OPTIONAL),
            parent.in_list or repetition == _REPEATED,
            abs(element[_WIDTH]) if element.get(_TYPE) == _FIXED_WIDTH else 0,
        )
        parents += [(parent, child_count - 1), (column, element.get(_CHILDREN, 0))]
        if _TYPE in element and not element.get(_CHILDREN):
            yield column


def _iter_chunks(
    data: bytes | mmap, groups: list[Struct]
) -> Iterator[tuple[int, int, list[_Page]]]:
    """Yield the column index, codec and pages of each column chunk."""
    remaining_bytes = len(data)
    for group in groups:
        for column_index, chunk in enumerate(group[_CHUNKS]):
            metadata, pages = chunk[_CHUNK_METADATA], []
            offset = start = metadata.get(_DICTIONARY_OFFSET) or metadata[_DATA_OFFSET]
            while offset < start + metadata[_CHUNK_BYTES]:
                header, body = read_struct(data, offset)
                remaining_bytes -= body - offset + header[_COMPRESSED]
                if min(offset, remaining_bytes, header[_COMPRESSED]) < 0:
                    raise ValueError(f"the page at offset {offset} overlaps another")
                offset = body + header[_COMPRESSED]
                pages.append(_Page(header, body))
            yield column_index, metadata[_CODEC], pages


def _sum_prefix_lengths(data: bytes | mmap, column: _Column, codec: int, pages: list[_Page]) -> int:
    """Each page starts with its prefix lengths, so Polars can read it as a page of integers."""
    body = b"".join(
        _encode_integer_header(p.header) + data[p.offset : p.offset + p.header[_COMPRESSED]]
        for p in pages
    )
    row_count = Int64(sum(page.value_count for page in pages))
    size, start = Int64(len(body)), Int64(len(_MAGIC))
    depth = max(column.optional_depth, 1)
    node = {_REPETITION: _OPTIONAL if column.optional_depth else _REQUIRED, _NAME: b"n"}
    schema = [*[node | {_CHILDREN: 1}] * depth, node | {_TYPE: _INT32}]
    metadata = {_TYPE: _INT32, _ENCODINGS: [_DELTA_BINARY_PACKED], _PATH: [b"n"] * depth}
    metadata |= {_CODEC: codec, _COUNT: row_count, _DATA_OFFSET: start}
    metadata |= {_RAW_BYTES: size, _CHUNK_BYTES: size}
    chunk = {_CHUNK_OFFSET: start, _CHUNK_METADATA: metadata}
    group = {_CHUNKS: [chunk], _GROUP_BYTES: size, _GROUP_ROWS: row_count}
    footer = write_struct({_VERSION: 1, _SCHEMA: schema, _FILE_ROWS: row_count, _GROUPS: [group]})
    file = b"".join([_MAGIC, body, footer, len(footer).to_bytes(4, "little"), _MAGIC])
    lengths = pl.read_parquet(io.BytesIO(file)).to_series()
    for _ in range(depth - 1):
        lengths = lengths.struct[0]
    return int(lengths.cast(pl.Int64).abs().sum())


def _encode_integer_header(header: Struct) -> bytes:
    def select_integers(fields: Struct) -> Struct:
        return {field: value for field, value in fields.items() if isinstance(value, int)}

    kinds = {
        kind: select_integers(header[kind]) | {field_id: _DELTA_BINARY_PACKED}
        for kind, field_id in _ENCODING.items()
        if kind in header
    }
    return write_struct(select_integers(header) | kinds)
