"""One text log, parsed block by block. Files, growing logs, pipes and workers all use this."""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath
from typing import Literal, NamedTuple

import polars as pl

from stoutflow.flows.encoding import TEXT, encode_text
from stoutflow.flows.events import LINE_NUMBER, SENSOR_FIELD
from stoutflow.flows.ledger import ReadContext
from stoutflow.flows.mac_observations import extract_mac_observations, merge_mac_observations
from stoutflow.flows.schema import END_SECONDS, START_SECONDS
from stoutflow.flows.zones import SENSOR_SEPARATOR
from stoutflow.read.columns import RawColumns
from stoutflow.read.detection import create_parser
from stoutflow.read.event_search import EventSearch
from stoutflow.read.format import OtherLogError, TextFormat, compute_checksum, convert_to_records
from stoutflow.read.formats.zeek import ZEEK
from stoutflow.read.formats.zeek_events import EVENT_LOG_KINDS
from stoutflow.read.mixed import MixedParser
from stoutflow.read.options import ReadOptions
from stoutflow.read.parsers import DelimitedParser, JsonParser, Parser
from stoutflow.read.rotation import get_rotation_series
from stoutflow.read.text import Block, skip_long_lines

TableName = Literal["records", "events", "mac_observations"]
_NAME_LOOKBACK_SECONDS = 7 * 86400  # before --since, in which a flow may have got its name
_LOG_KIND_OR_NUMBER = re.compile(rf"conn|{'|'.join(EVENT_LOG_KINDS)}|(?<![a-zA-Z\d])\d+")


class Batch(NamedTuple):
    """Typed rows with encoded text. Records and events also have PROVENANCE_SCHEMA's columns."""

    table: TableName
    rows: pl.DataFrame


def create_source_id() -> int:
    return secrets.randbits(32)


def get_sensor_path(path: str) -> str:
    """Return what all logs of one sensor have in common, whatever their kind and rotation."""
    series = PurePath(get_rotation_series(path))
    stem = _LOG_KIND_OR_NUMBER.sub("", series.name.partition(".")[0])
    return str(series.parent / stem.strip("-_"))


@dataclass(frozen=True)
class BatchBuilder:
    """Turns a format's output into batches: encodes it, adds its provenance and applies filters."""

    options: ReadOptions
    time_bounds: tuple[float, float]
    sensor: str | None = None
    zone: str | None = None
    source_id: int = 0

    def build_record_batches(self, records: pl.DataFrame) -> tuple[list[Batch], int]:
        """Also return the number of records outside --since and --until."""
        since, until = self.time_bounds
        selected = records
        if self.options.since or self.options.until:
            overlaps = (since <= START_SECONDS) | (since < END_SECONDS)
            selected = records.filter(overlaps, until > START_SECONDS)
        if selected.is_empty():
            return [], records.height
        rows = self._add_provenance(encode_text(selected.drop(self.options.dropped_columns)))
        batches = [Batch("records", rows.drop("src_mac", "dst_mac"))]
        if rows["src_mac"].count():
            batches.append(Batch("mac_observations", extract_mac_observations(rows)))
        return batches, records.height - selected.height

    def build_event_batch(self, rows: pl.DataFrame) -> Batch:
        """`rows` are events or MAC observations."""
        if "seen_as" in rows:
            located = self._add_provenance(rows.drop("sensor", "zone", strict=False))
            return Batch("mac_observations", merge_mac_observations([located]))
        if self.options.since or self.options.until:
            since, until = self.time_bounds
            rows = rows.filter(
                START_SECONDS.is_between(since - _NAME_LOOKBACK_SECONDS, until, "left")
            )
        return Batch("events", self._add_provenance(rows.drop(LINE_NUMBER, strict=False)))

    def _add_provenance(self, rows: pl.DataFrame) -> pl.DataFrame:
        sensor = pl.lit(self.sensor, TEXT)
        if SENSOR_FIELD in rows:
            named = pl.lit(f"{self.sensor}{SENSOR_SEPARATOR}") + pl.col(SENSOR_FIELD).cast(
                pl.String
            )
            sensor = named.cast(TEXT).fill_null(sensor)
        source = pl.col("source") if "source" in rows else pl.lit(self.source_id, pl.UInt32)
        rows = rows.with_columns(source=source, sensor=sensor, zone=pl.lit(self.zone, TEXT))
        return rows.drop(SENSOR_FIELD, strict=False)


class ConcatenationError(Exception):
    """Concatenated files have to be read one by one."""


type _Job = Callable[[], tuple[pl.DataFrame | None, ReadContext]]


class TextLog:
    """Raises UnknownFormatError if `head` starts neither a flow log nor a log of events."""

    def __init__(self, head: str, context: ReadContext, *, events_only: bool = False) -> None:
        self.context = context
        self.parser: Parser | None = None
        try:
            if events_only:
                raise OtherLogError(f"{context.name}: not a Zeek log of names")
            self.parser = create_parser(head, context)
        except OtherLogError:
            self._search = EventSearch(ZEEK.name, head, context)
            if not (context.names and self._search.has_event_header):
                raise
        else:
            # A mixed log searches the log inside it by itself.
            is_searched = context.names and not isinstance(self.parser, MixedParser)
            self._search = EventSearch(self.parser.name * is_searched, head, context)
        self.source_ids = [create_source_id() for _ in context.segments]

    @property
    def is_divisible(self) -> bool:
        """Whether a block can be parsed without parsing the blocks before it."""
        return not isinstance(self.parser, MixedParser) or self.parser.is_divisible

    @property
    def has_only_details(self) -> bool:
        """Whether it gives neither flows nor names, as ssh.log does."""
        return not (self.parser or self._search.has_name_header)

    @property
    def can_concatenate(self) -> bool:
        return isinstance(self.parser, DelimitedParser | JsonParser | None)

    @property
    def has_errors(self) -> bool:
        return bool(
            self.context.malformed_count or self.context.ledger.warnings or self._search.has_errors
        )

    def parse(
        self,
        blocks: Iterable[Block],
        run_jobs: Callable[..., Iterator[tuple[pl.DataFrame | None, ReadContext]]] = map,
    ) -> Iterator[pl.DataFrame | None]:
        """Yield records, or None after a job without any. Events go to `context.events`."""
        jobs = (job for block in blocks for job in self._plan(block))
        for records, job_context in run_jobs(lambda job: job(), jobs):
            if records is None:
                self._search.collect(job_context)
            else:
                self.context.merge(job_context)
            yield records

    def skip(self, block: Block) -> None:
        """Follow the headers in a block that another worker parses."""
        if isinstance(self.parser, DelimitedParser):
            list(self.parser.split_at_headers(block))
        list(self._search.plan(block))

    def take_events(self) -> list[pl.DataFrame]:
        events, self.context.events = self.context.events, []
        if not self.context.segments:
            return events
        return [rows if "seen_as" in rows else self._add_sources(rows) for rows in events]

    def warn_of_event_errors(self, *, is_complete: bool) -> None:
        self._search.warn_of_errors(with_count=is_complete and self.parser is None)

    def _plan(self, block: Block) -> Iterator[_Job]:
        if self.parser:
            block = skip_long_lines(block, self.context)
            for format, columns in self.parser.parse(block):
                yield partial(self._convert, format, columns)
        for job in self._search.plan(block):
            yield partial(lambda job: (None, job()), job)
        yield lambda: (None, self.context.fork())  # so that the caller sees a block without rows

    def _convert(self, format: TextFormat, columns: RawColumns) -> tuple[pl.DataFrame, ReadContext]:
        records = convert_to_records(format, columns)
        extras = [name for name in (SENSOR_FIELD,) if columns.has(name)]
        extras += [LINE_NUMBER] * bool(self.context.segments)
        if extras and records.height == columns.usable.sum():
            records = records.with_columns(columns.rows[n].filter(columns.usable) for n in extras)
        if self.context.segments and records.height:
            records = self._add_sources(records)
        return records, columns.context

    def _add_sources(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Give the rows of concatenated files the `source` and `observer` of their own file."""
        if LINE_NUMBER not in rows:
            raise ConcatenationError
        first_lines, names, _ = zip(*self.context.segments, strict=True)
        indices = pl.Series(first_lines).search_sorted(rows[LINE_NUMBER], side="right") - 1
        rows = rows.with_columns(source=pl.Series(self.source_ids, dtype=pl.UInt32).gather(indices))
        if "observer" in rows:
            checksums = [compute_checksum(get_rotation_series(name)) for name in names]
            changes = pl.Series([value ^ checksums[0] for value in checksums], dtype=pl.UInt32)
            rows = rows.with_columns(pl.col("observer").xor(changes.gather(indices)))
        return rows.drop(LINE_NUMBER)


def create_batch_builder(options: ReadOptions, name: str, zone: str | None) -> BatchBuilder:
    builder = BatchBuilder(options, options.get_time_bounds(), zone=zone)
    return replace(builder, sensor=get_sensor_path(name), source_id=create_source_id())
