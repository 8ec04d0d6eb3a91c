"""The main loop of `watch`: poll each feed, commit, deliver, and keep the counters."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from itertools import chain, count

from stoutflow.alerts.eve import stats_event
from stoutflow.alerts.outbox import Outbox
from stoutflow.flows.aggregates import overlaps_spans
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.schema import END_SECONDS, START_SECONDS
from stoutflow.flows.times import parse_timestamp
from stoutflow.formatting import format_count
from stoutflow.read.follow import Follower, FollowOptions
from stoutflow.read.logs import Batch, create_batch_builder
from stoutflow.read.options import ReadOptions
from stoutflow.read.pipe import PipeReader
from stoutflow.run.live.watcher import MAX_CLOCK_LEAD_SECONDS, Watcher
from stoutflow.state.store import StateStore
lazy from stoutflow.run.collector import Collector

_POLL_SECONDS = 0.25
_COMMIT_SECONDS = 1.0  # what a kill can cost of a feed that cannot be read again
_STATS_SECONDS = 300.0
_IDLE_SECONDS = 2.0  # a pipe that is silent for this long has delivered its backlog
_SILENCE_WARNING_SECONDS = 60.0
_MIN_BACKLOG_RECORDS = 1000  # the collector has caught up once it returns fewer
_GAUGES = ("sets_held", "sampling_rate")  # the collector's counts that are not totals


class FeedCounters:
    """Adds the feeds' counts to the state's, and logs their warnings."""

    def __init__(self, store: StateStore, log: Callable[[str], None]) -> None:
        self._store, self.log_once, self._previous = store, cache(log), Counter[str]()

    def update(self, ledgers: Iterable[Ledger], collector_counts: Mapping[str, int]) -> None:
        """The arguments hold this run's totals."""
        totals = Counter(collector_counts)
        self._store.manifest.counts |= {
            name: totals.pop(name) for name in _GAUGES if name in totals
        }
        for ledger in ledgers:
            totals.update(read=ledger.read, used=ledger.used, skipped=ledger.skipped)
            for reason, entry in ledger.reasons.items():
                totals["damaged"] += entry.count * entry.damaged
                if entry.damaged:
                    example = f" ({entry.examples[0]})" if entry.examples else ""
                    self.log_once(f"skipping records: {reason}{example}")
            for warning in ledger.warnings:
                self.log_once(warning)
        for name, total in totals.items():
            self._store.increment_counter(name, total - self._previous[name])
        self._previous = totals

    def get_stats(self) -> dict[str, int]:
        """Return every count, with `dropped` and `evicted` summed over the queues and tables."""
        counts = {"read": 0, "late": 0} | self._store.manifest.counts
        counts["records_evicted"] = counts.pop("evicted", 0)
        return counts | {
            "dropped": sum(n for name, n in counts.items() if name.startswith("datagrams_dropped")),
            "evicted": sum(n for name, n in counts.items() if name.endswith("_evicted")),
        }


class WatchLoop:
    def __init__(
        self,
        watcher: Watcher,
        store: StateStore,
        outbox: Outbox,
        options: ReadOptions,
        stop: threading.Event,
        log: Callable[[str], None],
    ) -> None:
        self._watcher, self._store, self._outbox = watcher, store, outbox
        self._stop, self._log, self._counters = stop, log, FeedCounters(store, log)
        self._span = replace(options, since=self._resolve_since(options)).get_time_bounds()
        # Events are parsed even with --no-names, so that their logs are recognized.
        self._options, self._ledger = replace(options, since=None, until=None, names=True), Ledger()
        self._collector_builder = create_batch_builder(self._options, "NetFlow", None)
        self._pipe: PipeReader | None = None
        self._collector: Collector | None = None
        self._start_time = self._commit_time = self._stats_time = self._arrival_time = (
            time.monotonic()
        )
        self._record_count, self._has_changes, watcher.commit = 0, True, self._commit

    def run(self, inputs: Sequence[str], collector: Collector | None, once: bool) -> None:
        """Run until stopped, until the only feed ends, or with `once` until all is read."""
        manifest, logs = self._store.manifest, [name for name in inputs if name != "-"]
        modified_since, is_final = (
            self._span[0] - MAX_CLOCK_LEAD_SECONDS,
            once and self._store.is_temporary,
        )
        options = FollowOptions(logs, self._options, manifest.created, modified_since, is_final)
        self._pipe, self._collector = (
            PipeReader(self._options) if "-" in inputs else None,
            collector,
        )
        if collector and manifest.templates:
            collector.restore(manifest.templates)
        has_flows = manifest.unwritten or any(spool.output == "flows" for spool in manifest.outbox)
        if has_flows and "flows" not in self._outbox.sinks:
            self._log("Flows of an earlier run wait in the state for a run with --flows.")
        with closing(Follower(options, manifest.checkpoints, self._ledger)) as follower:
            self._commit()
            for iteration in count():
                self._read_feeds(follower)
                self._watcher.clear_caches_if_due()
                is_piping = self._pipe is not None and not self._pipe.has_ended
                if self._stop.is_set() or (not is_piping and (once or not (logs or collector))):
                    break
                if logs and not iteration:
                    self._log(
                        f"Caught up, with {format_count(self._record_count, 'new record')}."
                        " Following."
                    )
                self._run_idle_tasks(bool(logs))
                self._stop.wait(_POLL_SECONDS)
            if collector:
                collector.stop()
            for batches in chain(
                self._pipe.finish() if self._pipe else (), self._poll_live_feeds(drain=True)
            ):
                self._add_batches(batches)
        self._watcher.scan_if_overdue(force=True)
        self._post_stats()
        self._commit(is_last=True)
        self._store.commit()  # so that it lists nothing that was delivered

    def _resolve_since(self, options: ReadOptions) -> datetime | None:
        """`--since 24h` counts from the state's first run, or a long stop would lose rows."""
        if options.since is None:
            return None
        manifest, text = self._store.manifest, f"{options.since} {options.tz}"
        if not manifest.since or manifest.since[0] != text:
            manifest.since = text, parse_timestamp(options.since, options.tz).timestamp()
        return datetime.fromtimestamp(manifest.since[1], UTC)

    def _run_idle_tasks(self, follows_logs: bool) -> None:
        idle_seconds = time.monotonic() - self._arrival_time
        if follows_logs or idle_seconds > _IDLE_SECONDS:
            self._watcher.scan_backlog()
        if idle_seconds > _SILENCE_WARNING_SECONDS and not self._record_count:
            self._counters.log_once("No flow record has come in the first minute; still waiting.")
        self._watcher.scan_if_overdue()
        self._commit_if_due()

    def _read_feeds(self, follower: Follower) -> None:
        for batches in self._poll_feeds(follower):
            self._add_batches(batches)
            if self._stop.is_set():
                break

    def _poll_feeds(self, follower: Follower) -> Iterator[list[Batch]]:
        for batches in follower.poll():
            yield batches
            yield from self._poll_live_feeds()  # a backlog of logs must not starve them
        yield from self._poll_live_feeds()

    def _poll_live_feeds(self, drain: bool = False) -> Iterator[list[Batch]]:
        if self._pipe:
            yield from self._pipe.poll()
        while self._collector and (records := self._collector.take(self._ledger)) is not None:
            yield self._collector_builder.build_record_batches(records)[0]
            if records.height < _MIN_BACKLOG_RECORDS and not drain:
                break

    def _add_batches(self, batches: list[Batch]) -> None:
        selected = []
        for table, rows in batches:
            if table == "records":
                read_count, rows = (
                    rows.height,
                    rows.filter(overlaps_spans(START_SECONDS, END_SECONDS, [self._span])),
                )
                self._store.increment_counter("outside_range", read_count - rows.height)
                self._record_count += rows.height
            selected += [Batch(table, rows)] * bool(rows.height)
        for ledger in self._list_ledgers():
            self._watcher.feed_notes.merge_warnings(ledger)
        self._watcher.add(selected)
        self._has_changes, self._arrival_time = True, time.monotonic()
        self._commit_if_due()

    def _commit_if_due(self) -> None:
        now = time.monotonic()
        if now - self._stats_time >= _STATS_SECONDS:
            self._post_stats()
        self._update_counters()
        outputs = self._outbox.pending_outputs
        is_due = (self._has_changes or outputs) and now - self._commit_time >= _COMMIT_SECONDS
        if is_due or outputs - self._outbox.failed_outputs or self._watcher.is_full:
            self._commit()

    def _commit(self, is_last: bool = False) -> None:
        self._update_counters()
        self._watcher.write_buffers()
        if self._collector:
            self._store.manifest.templates = self._collector.snapshot()
        self._store.commit()
        self._outbox.deliver(is_last)
        if self._outbox.is_stdout_closed:
            self._stop.set()
        self._commit_time, self._has_changes = time.monotonic(), False

    def _list_ledgers(self) -> list[Ledger]:
        return [self._ledger, *([self._pipe.ledger] if self._pipe else [])]

    def _update_counters(self) -> None:
        self._counters.update(
            self._list_ledgers(), self._collector.counts() if self._collector else {}
        )

    def _post_stats(self) -> None:
        self._update_counters()
        self._stats_time = time.monotonic()
        if "alerts" not in self._outbox.failed_outputs:  # only alerts are worth keeping for later
            event = stats_event(self._counters.get_stats(), self._stats_time - self._start_time)
            self._outbox.post("alerts", event.encode())
