"""The interfaces that a format's module implements."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import polars as pl

from stoutflow.errors import InputError
from stoutflow.files.streams import Stream
from stoutflow.flows.counters import add_header_bytes, convert_denials_to_attempts
from stoutflow.flows.ledger import ReadContext, Source
from stoutflow.flows.schema import RECORD_SCHEMA, conform_to_schema
from stoutflow.read.columns import RawColumns, map_distinct_values
from stoutflow.read.delimited import normalize_column_name
from stoutflow.read.rotation import get_rotation_series

Columns = dict[str, pl.Series | pl.Expr]


class UnknownFormatError(InputError):
    """The file is not a flow log, which is normal in a directory."""


class OtherLogError(UnknownFormatError):
    """The file is a valid log of another kind, such as Zeek's dns.log."""


class EmptyLogError(UnknownFormatError):
    """The file is valid and has no flows, as after rotation in an idle hour."""


@dataclass(frozen=True)
class TextFormat:
    """A log with named fields, as delimited text or JSON."""

    name: str
    # Returns RECORD_SCHEMA columns, and the flags `payload` (bytes lack headers) and `denied`.
    convert: Callable[[RawColumns], Columns]
    # Receives the normalized names of a header or an object.
    matches: Callable[[Collection[str]], bool] = lambda _: False
    columns: tuple[str, ...] = ()  # all that `convert` reads; "a/b" is key b of the JSON object a
    # Groups of aliases of which a header must have one, each with the advice for the error.
    required_columns: Mapping[tuple[str, ...], str] = field(default_factory=dict)
    labels: tuple[str, ...] = ()  # columns that have only labels, and need not be parsed
    footer: str | None = None  # matches lines that are neither records nor malformed
    is_other_event: Callable[[pl.Series], pl.Series] | None = None  # JSON lines to skip unparsed
    observers: tuple[str, ...] = ()  # those of `columns` that identify the observation point
    # Post-processes the usable records, given their raw rows.
    postprocess: Callable[[pl.DataFrame, RawColumns], pl.DataFrame] | None = None


class BinaryReader(Protocol):
    """Reads one kind of binary file. One instance sees all such files of a run, in order."""

    name: str
    has_pending_records: bool  # of the last file, which a later call will yield

    def matches(self, head: bytes) -> bool: ...

    def read(
        self, stream: Stream, context: ReadContext, source: Source
    ) -> Iterator[pl.DataFrame | None]:
        """Yield records, or None so that `context.events` are consumed. May update `source`."""

    def finish(self, context: ReadContext) -> Iterator[pl.DataFrame]:
        """Yield the buffered records after the last file."""


def convert_to_records(format: TextFormat, columns: RawColumns) -> pl.DataFrame:
    """Return the usable rows in RECORD_SCHEMA."""
    defaults: Columns = dict.fromkeys(("one_way", "opened", "continues"), pl.lit(False))
    observer = compute_observer_id(
        columns, get_rotation_series(columns.context.name), format.observers
    )
    fields = defaults | {"observer": observer} | format.convert(columns)
    if not columns.usable.any():
        return pl.DataFrame(schema=RECORD_SCHEMA)
    frame = pl.select(value.alias(name) for name, value in fields.items())
    if not columns.usable.all():
        frame = frame.filter(columns.usable)
    records = conform_to_schema(frame, RECORD_SCHEMA)
    for flag, correct in (("payload", add_header_bytes), ("denied", convert_denials_to_attempts)):
        if flag in frame and frame[flag].any():
            records = correct(records, pl.lit(frame[flag].fill_null(False)))
    return (
        format.postprocess(records, columns) if format.postprocess and records.height else records
    )


def compute_observer_id(columns: RawColumns, log: str, names: Collection[str]) -> pl.Expr:
    """Return a checksum, because it is stored and Polars hashes change between versions."""
    observer_id = pl.lit(compute_checksum(log), pl.UInt32)
    for name in filter(columns.has, map(normalize_column_name, names)):
        texts = name + columns.get_raw(name)
        observer_id = observer_id.xor(
            pl.lit(map_distinct_values(texts, compute_checksum, pl.UInt32).fill_null(0))
        )
    return observer_id


def compute_checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
