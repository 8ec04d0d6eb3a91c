"""The watcher adds batches to the state, and scans it as event time passes.

Alerts and reports come only from an analysis of the whole period. Where that is costly, most scans
only screen what the new rows touch, and start that analysis if a finding is new or worse.
"""

import gc
import io
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import polars as pl

from stoutflow.alerts.outbox import Outbox
from stoutflow.errors import InputError
from stoutflow.execution.flows import sort_flows_by_time
from stoutflow.flows.encoding import decode_text, encode_text
from stoutflow.flows.join import hash_five_tuple, join_records
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.schema import END_SECONDS, RECORD_SCHEMA, START_SECONDS, conform_to_schema
from stoutflow.read.logs import Batch
from stoutflow.report.table import ISO_TIME
from stoutflow.run.scanner import Scanner, ScanOptions
from stoutflow.run.state_scanner import StateScanner, apply_decisions, save_settings
from stoutflow.signals.core.finding import MEDIUM, is_worse
from stoutflow.state.aggregates import DAY, Span, list_hour_spans, update_aggregates
from stoutflow.state.imports import save_reader_notes
from stoutflow.state.manifest import Clock
from stoutflow.state.records import RecordWriter, compact_files
from stoutflow.state.retention import Calendar, apply_retention
from stoutflow.state.store import CorruptStateError, DiskFullError, StateStore
from stoutflow.triage.result import ScanReport

_IDLE_SECONDS = 120  # after a flow's last record; a router exports a reply well within that
_MAX_SEGMENT_SECONDS = 2 * 3600  # a longer connection is written in segments


def spool_records(store: StateStore, records: pl.DataFrame) -> None:
    if records.height:
        rows = decode_text(conform_to_schema(records, RECORD_SCHEMA))
        store.manifest.unwritten.append(store.add_spool(rows))


def take_finished_flows(store: StateStore, now: float | None) -> bytes:
    """Return JSON Lines for the spooled records that are idle at `now`, or with None for all."""
    names, store.manifest.unwritten = store.manifest.unwritten, []
    if not names:
        return b""
    records = pl.concat(conform_to_schema(store.read_table(name), RECORD_SCHEMA) for name in names)
    records = records.filter(pl.col("interim").ne_missing(True))  # written once, when it closes
    if now is not None:
        times = encode_text(records).select(
            key=hash_five_tuple(), start=START_SECONDS, end=END_SECONDS
        )
        end, start = pl.max("end").over("key"), pl.min("start").over("key")
        is_recent = end.is_between(now - _IDLE_SECONDS, now + _MAX_SEGMENT_SECONDS)
        is_open = times.select(is_recent & (start > now - _MAX_SEGMENT_SECONDS)).to_series()
        spool_records(store, records.filter(is_open))
        records = records.filter(~is_open)
    flows, lines = sort_flows_by_time(join_records(records)), io.BytesIO()
    store.increment_counter("flows_written", flows.height)
    flows.with_columns(pl.col("start").dt.to_string(ISO_TIME)).write_ndjson(lines)
    return lines.getvalue()


# No wrong time zone puts a record further ahead of the wall clock.
MAX_CLOCK_LEAD_SECONDS = 15 * 3600
_CLOCK_SAMPLE_SIZE = 9  # event time is the median end of this many records
_MAX_LIVE_LAG_SECONDS = 3600  # behind the wall clock; an older feed is a backlog
_MAX_BUFFERED_ROWS = 400_000
_MAX_CACHED_ROWS = 8_000_000
_MIN_SCREENED_ROWS = 100_000  # in the period; with fewer, screening saves nothing
# The whole period is analyzed again once it has this share of new rows, or after this event time.
_MAX_SCREENED_SHARE, _MAX_SCREENED_SECONDS = 0.25, 6 * 3600
_MAX_SCREENED_HOURS = 3  # before the current one; older rows are not screened
# Coverage gaps that the readers have logged already, or that the next scan removes.
_UNLOGGED_GAPS = ("input warnings", "damaged records", "not yet scanned")


@dataclass(frozen=True)
class Schedule:
    window: float | None = None  # None keeps the state's
    every: float = 600.0
    max_records: int = 10_000_000  # that may wait for a scan

    def __post_init__(self) -> None:
        if 2 * self.every > (self.window or DAY):
            raise InputError("--every must be at most half of --window")


@dataclass
class _Baseline:
    """The last analysis of the whole period, and what has been screened since."""

    scanner: Scanner
    report: ScanReport
    time: float  # event time
    row_count: int
    scores: dict[str, float]  # the highest of each finding id, in the report or in a screening
    screened_row_count: int = 0


class ReloadingScanner:
    """Reads the allow file, the model and the other files again when they change, or on SIGHUP."""

    def __init__(self, options: ScanOptions, reload_requested: threading.Event) -> None:
        self._options, self.reload_requested = options, reload_requested
        self._stamps, self._scanner = self._get_stamps(), self._load_scanner()

    def get_current(self, log: Callable[[str], None]) -> Scanner:
        """An invalid file is logged, and the last valid ones stay in force."""
        if (stamps := self._get_stamps()) != self._stamps or self.reload_requested.is_set():
            self.reload_requested.clear()
            self._stamps = stamps
            try:
                self._scanner = self._load_scanner()
                log("read the changed rules or model")
            except InputError as error:
                log(f"{error}; keeping what was read before")
        return self._scanner

    def _get_stamps(self) -> list[tuple[int, int, int] | None]:
        statuses = (path.stat() if path.exists() else None for path in self._options.list_files())
        return [
            status and (status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses
        ]

    def _load_scanner(self) -> Scanner:
        scanner = Scanner.load(self._options)
        if scanner.reads_packets:
            raise InputError(f"{self._options.model}: watch needs a model of flows, not of packets")
        return scanner


class Watcher:
    def __init__(
        self,
        store: StateStore,
        outbox: Outbox,
        scanner: ReloadingScanner,
        options: ScanOptions,
        schedule: Schedule,
        log: Callable[[str], None],
    ) -> None:
        self._store, self._outbox, self._scanner, self._schedule = store, outbox, scanner, schedule
        self._reading, self._log, self._log_once = (
            replace(options.reading, since=None, until=None),
            log,
            cache(log),
        )
        if schedule.window:
            store.settings["window"] = str(math.ceil(schedule.window / 3600) * 3600)
        self._window = float(store.settings.get("window", 0))
        store.max_cached_rows = _MAX_CACHED_ROWS
        self._clock, self._writer, self._state_scanner = (
            store.manifest.clock,
            RecordWriter(store),
            StateScanner(store),
        )
        self._last_scan_time = self._pending_since = time.monotonic()
        self._logged_gap_kinds = set(_UNLOGGED_GAPS)
        self._baseline: _Baseline | None = None
        self._cache_time = self._clock.now  # event time at which the caches were last cleared
        self.commit: Callable[[], None] = store.commit  # the loop replaces it, to deliver as well
        self.feed_notes = Ledger()  # the readers' warnings, without their counts
        self.report: ScanReport | None = None  # of the last scan
        self.failure: InputError | None = None  # of the last scan that failed

    def add(self, batches: list[Batch]) -> None:
        """Scan only after the last of `batches`, because the checkpoints are past them all."""
        clock, has_stepped = self._clock, False
        if not clock.unscanned:
            self._pending_since = time.monotonic()  # after a silence too, a record awaits its reply
        for batch in batches:
            if batch.table == "records":
                has_stepped |= self._add_records(batch.rows)
            if batch.table == "records" or self._reading.names:
                self._writer.add(batch)
                clock.unscanned += batch.rows.height
        if clock.unscanned >= self._schedule.max_records or (has_stepped and self._is_live):
            self.scan()

    def _add_records(self, records: pl.DataFrame) -> bool:
        """Advance the clock, write the finished flows, and return whether a step has ended."""
        store, offset = self._store, 0
        steps, late_count = advance_clock(
            self._clock, records, self._schedule.every, self._window or DAY
        )
        store.increment_counter("late", late_count)
        if "flows" in self._outbox.sinks:
            for end, now in steps:
                spool_records(store, records[offset:end])
                self._outbox.post("flows", take_finished_flows(store, now))
                offset = end
            spool_records(store, records[offset:])
        return bool(steps)

    @property
    def is_full(self) -> bool:
        return (
            self._writer.buffered_row_count + self._store.unwritten_row_count > _MAX_BUFFERED_ROWS
        )

    def write_buffers(self) -> None:
        """Call it before each commit, because the checkpoints are past the buffered rows."""
        if self._writer.buffered_row_count:
            self._writer.write()
            compact_files(self._store)

    @property
    def _is_live(self) -> bool:
        return abs(time.time() - (self._clock.now or 0.0)) < _MAX_LIVE_LAG_SECONDS

    def scan_backlog(self) -> None:
        """Neither what a feed holds at first nor logs that are shipped late wait for a step."""
        is_due = (
            not self._is_live and time.monotonic() - self._last_scan_time >= self._schedule.every
        )
        if self._clock.unscanned and (is_due or not self._clock.opened):
            self._clock.opened = True
            self.scan()

    def scan_if_overdue(self, force: bool = False) -> None:
        """Scan and write what is pending if event time has stood still for more than a step."""
        if force or time.monotonic() - self._pending_since > 1.5 * self._schedule.every:
            if "flows" in self._outbox.sinks:  # otherwise they wait for a run with --flows
                self._outbox.post("flows", take_finished_flows(self._store, None))
            has_screened = self._baseline and self._baseline.screened_row_count
            if self._clock.unscanned or has_screened or (force and not self.report):
                self.scan(may_screen=False)
        elif self._scanner.reload_requested.is_set():
            self.scan(may_screen=False)

    def clear_caches_if_due(self) -> None:
        """Call it while no batch is referenced.

        Polars frees its dictionary of all encoded text only when no frame uses it.
        """
        now, self._cache_time = self._clock.now or 0.0, self._cache_time or self._clock.now
        if self._cache_time and now - self._cache_time >= DAY:
            self.commit()
            self._store.clear_cache()
            self._state_scanner, self._cache_time = StateScanner(self._store), now
            gc.collect()

    def scan(self, *, may_screen: bool = True) -> None:
        """Aggregates and their alerts are in one commit, so a kill leaves nothing unscanned."""
        store, scanner = self._store, self._scanner.get_current(self._log)
        self._last_scan_time = time.monotonic()
        self.commit()
        save_settings(store, scanner)
        max_hour = (time.time() + MAX_CLOCK_LEAD_SECONDS) // 3600
        hours = {hour for hour in update_aggregates(store) if hour <= max_hour}
        if hours:
            save_reader_notes(
                store, self.feed_notes, min(hours) * 3600.0, (max(hours) + 1) * 3600.0
            )
        if not (may_screen and self._can_skip_analysis(scanner, hours)):
            for new_spans, period in self._plan_scans(hours):
                self._scan_period(scanner, new_spans, period)
            store.increment_counter("full_scans", 1)
        apply_retention(store)
        self._clock.unscanned = 0
        store.increment_counter("scans", 1)
        self.commit()
        gc.collect()  # a scan's tables are in cycles of too few objects to trigger a collection
        self._pending_since = time.monotonic()

    def _can_skip_analysis(self, scanner: Scanner, hours: set[int]) -> bool:
        """Screen the rows that end in `hours`, unless the whole period is due anyway."""
        baseline, now = self._baseline, self._clock.now or 0.0
        if not (baseline and hours) or baseline.scanner is not scanner:
            return False
        baseline.screened_row_count += self._clock.unscanned
        if (
            baseline.row_count < _MIN_SCREENED_ROWS
            or baseline.screened_row_count > _MAX_SCREENED_SHARE * baseline.row_count
            or now - baseline.time >= _MAX_SCREENED_SECONDS
            or min(hours) < now // 3600 - _MAX_SCREENED_HOURS
        ):
            return False
        scanner = replace(scanner, local=tuple(map(str, baseline.report.local.networks)))
        # At least half an hour, so that a burst which began before this step is seen whole.
        first_hour = min(*hours, int((now - 1800) // 3600))
        try:
            findings = self._state_scanner.screen(
                scanner, self._reading, first_hour, baseline.report.period.start
            )
        except InputError:  # the analysis of the whole period reports it, if it recurs
            return False
        scores, has_news = baseline.scores, False
        for finding in findings:
            if finding.score >= MEDIUM and is_worse(finding.score, scores.get(finding.id, 0)):
                scores[finding.id], has_news = finding.score, True
        return not has_news

    def _update_baseline(self, scanner: Scanner, report: ScanReport) -> None:
        now, previous = self._clock.now or 0.0, self._baseline
        is_same_day = (
            previous and previous.scanner is scanner and previous.time // DAY == now // DAY
        )
        scores = previous.scores if previous and is_same_day else {}
        for host in (*report.hosts, *report.outside):
            for finding in (finding for finding in host.evidence if finding.score >= MEDIUM):
                scores[finding.id] = max(finding.score, scores.get(finding.id, 0))
        files = self._store.list_files("conversations")
        row_count = sum(file.weight for file in files if file.last >= report.period.start)
        self._baseline = _Baseline(scanner, report, now, row_count, scores)

    def _plan_scans(self, hours: set[int]) -> Iterator[tuple[list[Span], Span | None]]:
        """With a window, new `hours` that it does not reach are scanned in overlapping windows."""
        if not (calendar := Calendar.from_store(self._store)):
            return
        if not self._window:
            yield list_hour_spans(hours), None
            return
        step, start = max(self._window // 7200, 1) * 3600, calendar.now - self._window
        outside = (hour * 3600 for hour in hours if not start <= hour * 3600 < calendar.horizon)
        for end in sorted({(seconds // step + 1) * step for seconds in outside}):
            yield [], (end - self._window, end)
        yield [], (start, calendar.horizon)

    def _scan_period(self, scanner: Scanner, new_spans: list[Span], period: Span | None) -> None:
        store = self._store
        ledger = Ledger(used=store.manifest.counts.get("used", 0))
        ledger.merge_warnings(self.feed_notes)
        try:
            report = self._state_scanner.scan(scanner, self._reading, ledger, new_spans, period)
        except CorruptStateError, DiskFullError:
            raise
        except InputError as error:
            self.failure, self._baseline = error, None
            store.increment_counter("scans_failed", 1)
            self._log_once(f"A scan failed: {error}")
            return
        self._update_baseline(scanner, report)
        self.report = apply_decisions(report, store, self._outbox, scanner)
        for gap in report.blind_spots:
            if gap.kind not in self._logged_gap_kinds:
                self._log_once(f"Not looked at: {gap.why}")
        self._logged_gap_kinds.update(
            gap.kind for gap in report.blind_spots if gap.kind != "damaged state file"
        )


def advance_clock(
    clock: Clock, records: pl.DataFrame, step_seconds: float, window: float
) -> tuple[list[tuple[int, float]], int]:
    """Advance event time. Return the steps that ended, and the number of late records.

    A step is the number of records until time passed a multiple of `step_seconds`, and that time.
    The result depends on the order of the records alone, and not on their batches.
    """
    ends = records.select(END_SECONDS).to_series().to_numpy()
    samples = np.concatenate(
        [clock.recent, np.where(ends > time.time() + MAX_CLOCK_LEAD_SECONDS, 0, ends)]
    )
    medians = (
        pl.Series(samples).rolling_median(_CLOCK_SAMPLE_SIZE).fill_null(0).to_numpy()[-len(ends) :]
    )
    times = np.maximum.accumulate(np.concatenate([[clock.now or 0.0], medians]))
    clock.now, clock.recent = float(times[-1]) or None, samples[1 - _CLOCK_SAMPLE_SIZE :].tolist()
    before, after = times[:-1], times[1:]
    crossings = np.flatnonzero((after // step_seconds > before // step_seconds) & (before > 0))
    is_late = (np.abs(ends - after) > window) & (after > 0)
    return list(zip((crossings + 1).tolist(), after[crossings].tolist(), strict=True)), int(
        is_late.sum()
    )
