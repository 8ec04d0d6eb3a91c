"""The reader: from inputs of any format to batches of records, events and MAC observations."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

import polars as pl

from stoutflow.errors import InputError
from stoutflow.files.archives import is_archive, iter_members
from stoutflow.files.inputs import Input, expand_inputs
from stoutflow.files.streams import Stream, open_stream
from stoutflow.flows.encoding import decode_text
from stoutflow.flows.events import IS_DETAIL_KIND
from stoutflow.flows.ledger import Ledger, ReadContext, Source
from stoutflow.flows.schema import RECORD_SCHEMA, START_SECONDS, conform_to_schema
from stoutflow.flows.times import parse_time_zone
from stoutflow.meter.layout import is_capture_file
from stoutflow.read.capture import CaptureReader
from stoutflow.read.concatenation import concatenate_logs, group_small_logs
from stoutflow.read.detection import create_parser
from stoutflow.read.format import BinaryReader, EmptyLogError, OtherLogError, UnknownFormatError
from stoutflow.read.formats.zeek import ZEEK
from stoutflow.read.formats.zeek_events import find_sibling_logs
from stoutflow.read.frame_conversion import FRAME_NAME
from stoutflow.read.frames import ParquetReader, read_frame
from stoutflow.read.logs import (
    Batch,
    BatchBuilder,
    ConcatenationError,
    TextLog,
    create_batch_builder,
    get_sensor_path,
)
from stoutflow.read.nfcapd import NfcapdReader
from stoutflow.read.options import Inputs, ReadOptions
from stoutflow.read.text import Block, peek_head_text, read_blocks
from stoutflow.threads import map_in_threads
lazy from stoutflow.meter.packets import sort_captures

BINARY_READERS: tuple[Callable[[], BinaryReader], ...] = (
    ParquetReader,
    CaptureReader,
    NfcapdReader,
)
OUTSIDE_PERIOD = "outside --since and --until"  # a reason for skipping
_MAGIC_BYTES = 64
_MAX_LEADING_MALFORMED_ROWS = 100_000  # after which a file is refused without reading the rest
# In a file's first records: with this many answered, of this many sizes, even counts are no chance.
_DOUBLING_SAMPLE_ROWS, _DOUBLING_MIN_ANSWERED, _DOUBLING_MIN_SIZES = 400, 50, 5


class _NoRecordsError(InputError):
    """A malformed log gave no record. That ends the run only if no other input gives any."""


class _MissingYearError(Exception):
    """The log's timestamps have no year, so it is read after the logs that have one."""


@dataclass
class ReadStatus:
    """The outcome of reading some inputs. Those of threads and workers merge."""

    ledger: Ledger = field(default_factory=Ledger)
    errors: list[str] = field(default_factory=list)  # why files gave no records, or not all
    empty_files: list[str] = field(default_factory=list)  # reported only if no file has records
    deferred: list[Input] = field(default_factory=list)  # see _MissingYearError
    conn_logs: list[Path] = field(default_factory=list)  # Zeek's, which may have logs beside them
    zones: set[str | None] = field(default_factory=set)
    outside_count: int = 0  # records outside --since and --until
    reference_time: datetime | None = None  # of some record
    # By reason, the locations of rows that were skipped in files read out of input order.
    examples: dict[str, list[str]] = field(default_factory=dict)

    def merge(self, other: ReadStatus) -> None:
        for reason, entry in other.ledger.reasons.items():
            self.examples.setdefault(reason, []).extend(
                [*other.examples.get(reason, ()), *entry.examples]
            )
            entry.examples = []
        self.ledger.merge(other.ledger)
        self.errors += other.errors
        self.empty_files += other.empty_files
        self.deferred += other.deferred
        self.conn_logs += other.conn_logs
        self.zones |= other.zones
        self.outside_count += other.outside_count
        self.reference_time = other.reference_time or self.reference_time


@dataclass
class LogReader:
    """Reads a run's inputs, or a worker's share of them, and accounts for every row."""

    options: ReadOptions
    status: ReadStatus = field(default_factory=ReadStatus)
    is_only_input: bool = False
    can_defer: bool = True
    events_only: bool = False  # the inputs were not named, and lie beside a conn log
    uses_threads: bool = True
    shard: tuple[int, int] = (0, 1)  # of a text log's blocks, it parses one in shard[1]
    _binary_readers: dict[str | None, tuple[list[BinaryReader], BatchBuilder]] = field(
        default_factory=dict, init=False
    )

    def fork(self) -> LogReader:
        """Return a single-threaded reader with an empty status."""
        status = ReadStatus(reference_time=self.status.reference_time)
        return replace(self, status=status, uses_threads=False)

    def read_inputs(
        self,
        inputs: Inputs | Sequence[Input],
        delegate: Callable[[LogReader, list[Input]], list[Input]] | None = None,
    ) -> Iterator[Batch]:
        """Read a run's inputs. `delegate` may read some elsewhere, and returns the rest.

        Raises InputError if a named file is no flow log, or if no record at all is usable.
        """
        parse_time_zone(self.options.tz)
        if isinstance(inputs, pl.DataFrame):
            records = read_frame(
                inputs, self._create_context(FRAME_NAME), traced=self.options.traced
            )
            yield from self._build_batches(
                records, create_batch_builder(self.options, FRAME_NAME, None)
            )
            self._check_period()
            return
        delegate = delegate or (lambda _, items: items)
        names = [inputs] if isinstance(inputs, str | Path) else inputs
        items = expand_inputs(names)
        if len(items) > 1 and any(map(is_capture_file, items)):
            items = sort_captures(items)
        self.is_only_input = len(items) == 1
        yield from self.read_files(delegate(self, items))
        self.can_defer = False
        yield from self.read_files(delegate(self, self.status.deferred))
        yield from self._finish_binary_readers()
        siblings = []
        if self.options.names:
            self.events_only, seen = True, {item.path.resolve() for item in items if item.path}
            paths = find_sibling_logs(self.status.conn_logs)
            siblings = [Input(path, named=False) for path in paths if path.resolve() not in seen]
            yield from self.read_files(delegate(self, siblings))
        self._check_result(", ".join(map(str, names[:3])), items, siblings)

    def read_files(self, items: Sequence[Input]) -> Iterator[Batch]:
        sizes = {item: item.size for item in items}
        total = None if None in sizes.values() else sum(filter(None, sizes.values()))
        done, remaining = 0, dict.fromkeys(items)
        groups = group_small_logs(items, self.get_group_key) if len(items) > 1 else ()
        for group, status, batches in self._map(
            lambda group: self.fork()._read_group(group), groups
        ):
            if status:
                self.status.merge(status)
                yield from batches
                done += sum(sizes[item] or 0 for item in group)
                self.options.progress("reading", done, total)
                for item in group:
                    del remaining[item]
        for item in remaining:
            with open_stream(item) as stream:
                for batch in self._read_stream(stream):
                    self.options.progress("reading", done + stream.consumed, total)
                    yield batch
                done += sizes[item] or stream.consumed
            self.options.progress("reading", done, total)

    def _map[Item, Result](
        self, work: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        return (map_in_threads if self.uses_threads else map)(work, items)

    def get_group_key(self, item: Input) -> tuple[str, str | None]:
        return get_sensor_path(item.name), self.options.get_zone(item.path)

    def _create_context(self, name: str, modified: float | None = None) -> ReadContext:
        context = self.options.create_context(name, self.status.ledger, modified)
        return replace(context, reference_time=self.status.reference_time)

    def _read_group(self, items: list[Input]) -> tuple[list[Input], ReadStatus | None, list[Batch]]:
        """Read files as one. The status is None if a message would have to name one of them."""
        context, ledger = self._create_context(items[0].name), self.status.ledger
        builder = create_batch_builder(
            self.options, context.name, self.options.get_zone(items[0].path)
        )
        batches, record_counts = list[Batch](), Counter[int]()
        try:
            head, blocks, context.segments = concatenate_logs(items)
            log = TextLog(head, context, events_only=self.events_only)
            if not log.can_concatenate:
                raise ConcatenationError
            for records in log.parse(blocks):
                if records is not None and records.height:
                    record_counts.update(dict(records["source"].value_counts().iter_rows()))
                    batches += self._count_records(records, Source("", ""), builder)
                batches += self._build_event_batches(log.take_events(), builder)
        except ConcatenationError, InputError:
            return items, None, []
        if log.has_errors or (log.parser and len(record_counts) < len(items)):
            return items, None, []
        ledger.sources.clear()
        for item, source_id in zip(items, log.source_ids, strict=True):
            if log.parser:
                ledger.sources.append(Source(item.name, log.parser.name, record_counts[source_id]))
                self._remember_conn_log(item, log)
            else:
                ledger.event_logs.append(item.name)
        return items, self.status, batches

    def _read_stream(self, stream: Stream, zone: str | None = None) -> Iterator[Batch]:
        item, status = stream.source, self.status
        ledger, zone = status.ledger, zone or self.options.get_zone(item.path)
        is_only_input, read_before = self.is_only_input and not item.member, ledger.read
        try:
            if self.events_only:
                yield from self._read_sibling(stream, zone)
            elif is_archive(stream):
                yield from self._read_archive(stream, zone)
            else:
                yield from self._read_log(stream, zone)
        except _MissingYearError:
            status.deferred.append(item)
        except _NoRecordsError as error:
            status.errors.append(str(error))
        except EmptyLogError as error:
            status.empty_files.append(str(error))
            if ledger.read == read_before:  # otherwise its records are listed as skipped
                ledger.ignored_files.append(item.name)
        except UnknownFormatError as error:
            if item.named and (is_only_input or not isinstance(error, OtherLogError)):
                raise
            ledger.ignored_files.append(item.name)
        except InputError as error:
            if item.named or is_only_input:
                raise
            status.errors.append(f"{error}; the rest of that file was not read")

    def _read_sibling(self, stream: Stream, zone: str | None) -> Iterator[Batch]:
        try:
            with suppress(UnknownFormatError):
                yield from self._read_log(stream, zone)
        except InputError as error:
            self.status.ledger.warn(f"names are missing: {error}")

    def _read_archive(self, archive: Stream, zone: str | None) -> Iterator[Batch]:
        status, member_count = self.status, 0
        progress_before = (status.ledger.used, len(status.errors))
        for member in iter_members(archive, status.errors.append):
            member_count += 1
            yield from self._read_stream(member, zone)
        is_unchanged = progress_before == (status.ledger.used, len(status.errors))
        has_pending = any(
            r.has_pending_records for readers, _ in self._binary_readers.values() for r in readers
        )
        if archive.broken:
            status.errors.append(f"{archive.name}: {archive.broken}; the rest of it was not read")
        elif self.is_only_input and is_unchanged and not (has_pending or status.ledger.event_count):
            status.errors.append(
                f"{archive.name}: no flow log among the archive's {member_count} files"
            )

    def _read_log(self, stream: Stream, zone: str | None) -> Iterator[Batch]:
        ledger, context = (
            self.status.ledger,
            self._create_context(stream.name, stream.source.modified),
        )
        skipped_before = Counter({reason: entry.count for reason, entry in ledger.reasons.items()})
        builder = create_batch_builder(self.options, stream.name, zone)
        readers, shared_builder = self._get_binary_readers(zone)
        reader = None if self.events_only else _select_binary_reader(stream, readers)
        has_events = False
        if reader:
            source = Source(stream.name, reader.name)
            chunks: Iterator[pl.DataFrame | None] = reader.read(stream, context, source)
            if isinstance(reader, CaptureReader):  # a flow may continue in the next capture
                builder = shared_builder
        else:
            log = self._open_text_log(stream, context)
            source = Source(stream.name, log.parser.name if log.parser else ZEEK.name)
            chunks = log.parse(self._select_blocks(stream, log), self._map)
        for records in chunks:
            if records is not None:
                yield from self._count_records(records, source, builder)
            events, context.events = context.events, []
            has_events |= any(map(len, events))
            yield from self._build_event_batches(events, builder)
            if context.malformed_count > _MAX_LEADING_MALFORMED_ROWS and not (
                source.records or has_events
            ):
                raise InputError(f"{context.name}: no usable row; {context.first_error}")
        if not reader:
            log.warn_of_event_errors(is_complete=True)
            if not log.parser:
                ledger.event_logs.append(stream.name)
                if stream.broken and not log.has_only_details:
                    context.warn(f"{stream.broken}; names after that are missing")
                return
            self._remember_conn_log(stream.source, log)
        if stream.broken:
            context.warn(f"{stream.broken}; the part before that was read")
        if source.records or self.shard[0]:
            return
        if reader and reader.has_pending_records:
            ledger.sources.append(source)
        elif not has_events:
            raise _explain_empty_log(stream, source, context, skipped_before)
        elif self.options.names:
            ledger.event_logs.append(stream.name)
        else:
            raise OtherLogError(f"{stream.name}: this {source.format} log has names, but no flows")

    def _open_text_log(self, stream: Stream, context: ReadContext) -> TextLog:
        try:
            log = TextLog(peek_head_text(stream), context, events_only=self.events_only)
        except UnknownFormatError as error:
            if stream.broken:
                raise _NoRecordsError(f"{stream.name}: {stream.broken}") from error
            raise
        if (
            log.has_only_details
            and self.is_only_input
            and not (self.events_only or stream.source.member)
        ):
            raise OtherLogError(
                f"{stream.name}: a Zeek log, but not a conn log with its #fields line"
            )
        can_reopen = self.can_defer and stream.source.size and not self.is_only_input
        if can_reopen and context.max_time and not context.reference_time:
            raise _MissingYearError
        return log

    def _select_blocks(self, stream: Stream, log: TextLog) -> Iterator[Block]:
        shard_index, shard_count = self.shard
        for index, block in enumerate(read_blocks(stream)):
            if index % shard_count != shard_index:
                log.skip(block)
            elif block.unfinished and stream.broken and log.parser:
                log.context.skip("cut short", block.get_line_numbers())
            else:
                yield block

    def _remember_conn_log(self, item: Input, log: TextLog) -> None:
        if (
            item.path
            and log.can_concatenate
            and log.parser
            and log.parser.name.startswith(ZEEK.name)
        ):
            self.status.conn_logs.append(item.path)

    def _get_binary_readers(self, zone: str | None) -> tuple[list[BinaryReader], BatchBuilder]:
        """Each zone has its own, because they hold open flows from one file to the next."""
        if zone not in self._binary_readers:
            builder = replace(create_batch_builder(self.options, "", zone), sensor=None)
            self._binary_readers[zone] = [create() for create in BINARY_READERS], builder
        return self._binary_readers[zone]

    def _finish_binary_readers(self) -> Iterator[Batch]:
        for readers, builder in self._binary_readers.values():
            for reader in readers:
                sources = (
                    s for s in reversed(self.status.ledger.sources) if s.format == reader.name
                )
                source = next(sources, Source(reader.name, reader.name))
                context = self._create_context(reader.name)
                for records in reader.finish(context):
                    yield from self._count_records(records, source, builder)
                yield from self._build_event_batches(context.events, builder)

    def _count_records(
        self, records: pl.DataFrame, source: Source, builder: BatchBuilder
    ) -> list[Batch]:
        if records.is_empty():
            return []
        ledger = self.status.ledger
        if not source.records:
            ledger.sources += [source] * all(source is not other for other in ledger.sources)
            if _has_doubled_packets(records.head(_DOUBLING_SAMPLE_ROWS)):
                ledger.warn(
                    "a sensor seems to get every packet twice, as from a mirror of both ingress"
                    " and egress: its counts of packets and bytes are double"
                )
        source.records += records.height
        ledger.used += records.height
        self.status.reference_time = records["start"][records.height // 2]
        return self._build_batches(records, builder)

    def _build_batches(self, records: pl.DataFrame, builder: BatchBuilder) -> list[Batch]:
        batches, outside_count = builder.build_record_batches(records)
        self.status.outside_count += outside_count
        self.status.zones.add(builder.zone)
        return batches

    def _build_event_batches(
        self, tables: list[pl.DataFrame], builder: BatchBuilder
    ) -> list[Batch]:
        batches = [builder.build_event_batch(rows) for rows in tables if self.options.names]
        for table, rows in batches:
            if table == "events" and rows.height:
                is_counted = (builder.time_bounds[0] <= START_SECONDS) & ~IS_DETAIL_KIND
                self.status.ledger.event_count += rows.select(is_counted.sum()).item()
                self.status.zones.add(builder.zone)
        return [batch for batch in batches if batch.rows.height]

    def _check_result(
        self, description: str, items: Sequence[Input], siblings: Sequence[Input]
    ) -> None:
        status, ledger = self.status, self.status.ledger
        if not (ledger.used or ledger.event_count):
            default = f"{description}: no flow log among {len(items)} files"
            raise InputError([*status.errors, *status.empty_files, default][0])
        for error in status.errors:
            ledger.warn(error)
        positions = {item.name: index for index, item in enumerate([*items, *siblings])}
        ledger.sort_files(lambda name: positions.get(name, len(items)), status.examples)
        suffix = r" (JSON|[CT]SV|Parquet|capture|table)\b"
        exporters = sorted({re.sub(suffix, "", source.format) for source in ledger.sources})
        if len(exporters) > 1:
            ledger.warn(
                f"the inputs mix {' and '.join(exporters)}: traffic that is in both counts twice"
                " unless their clocks agree"
            )
        self._check_period()

    def _check_period(self) -> None:
        ledger, outside_count = self.status.ledger, self.status.outside_count
        ledger.used -= outside_count
        ledger.skip(OUTSIDE_PERIOD, outside_count, damaged=False)
        if outside_count and not ledger.used:
            raise InputError(
                f"none of the {ledger.read:,} records falls between --since and --until"
            )


def read_records(
    inputs: Sequence[str | Path], ledger: Ledger, options: ReadOptions | None = None
) -> pl.DataFrame:
    """Return all records of the inputs in RECORD_SCHEMA, as their exporters wrote them."""
    batches = LogReader(options or ReadOptions(), ReadStatus(ledger)).read_inputs(inputs)
    tables = (
        conform_to_schema(rows, RECORD_SCHEMA) for table, rows in batches if table == "records"
    )
    return pl.concat(map(decode_text, tables))


def resolve_inputs(inputs: Sequence[str | Path]) -> list[Path]:
    """Return the files that would be read as flow logs. Standard input is not among them."""
    items = expand_inputs(inputs)
    return [item.path for item in items if item.path and (item.named or _is_flow_log(item))]


def _is_flow_log(item: Input) -> bool:
    with open_stream(item) as stream:
        try:
            readers = [create() for create in BINARY_READERS]
            if not (is_archive(stream) or _select_binary_reader(stream, readers)):
                create_parser(peek_head_text(stream), ReadContext(item.name, Ledger()))
        except InputError as error:
            return bool(stream.broken) or not isinstance(error, UnknownFormatError)
    return True


def _select_binary_reader(stream: Stream, readers: Sequence[BinaryReader]) -> BinaryReader | None:
    return next((reader for reader in readers if reader.matches(stream.peek(_MAGIC_BYTES))), None)


def _explain_empty_log(
    stream: Stream, source: Source, context: ReadContext, skipped_before: Counter[str]
) -> InputError:
    if context.first_error:
        return _NoRecordsError(f"{context.name}: no usable row; {context.first_error}")
    reasons, prefix = context.ledger.reasons, f"{stream.name}: {source.format} with no flows"
    if stream.broken:
        return _NoRecordsError(f"{prefix}: {stream.broken}")
    skipped = Counter({reason: entry.count for reason, entry in reasons.items()}) - skipped_before
    if not skipped:
        return EmptyLogError(f"{prefix}: no rows")
    cause = f"none of its {skipped.total()} records is an IP flow ({skipped.most_common(1)[0][0]})"
    has_malformed_rows = any(reasons[reason].damaged for reason in skipped)
    return (_NoRecordsError if has_malformed_rows else EmptyLogError)(f"{prefix}: {cause}")


def _has_doubled_packets(records: pl.DataFrame) -> bool:
    """A flow log cannot show which packets were duplicates, so the counts are left unchanged."""
    is_even = (pl.col("src_packets") % 2 == 0) & (pl.col("dst_packets") % 2 == 0)
    answered = records.select("packets", "src_packets", "dst_packets", "sampling").filter(
        pl.col("dst_packets") > 0, pl.col("sampling").is_null()
    )
    doubled = answered.filter(is_even)["packets"]
    min_count = max(0.9 * answered.height, _DOUBLING_MIN_ANSWERED)
    return len(doubled) >= min_count and doubled.n_unique() >= _DOUBLING_MIN_SIZES
