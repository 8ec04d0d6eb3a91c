"""Scanning a period of a state's aggregates, with the settings that the state has stored."""

import hashlib
import json
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from functools import partial
from importlib.metadata import version

import polars as pl

from stoutflow.alerts.outbox import Outbox
from stoutflow.alerts.tracking import track_findings
from stoutflow.analysis.findings import AnalysisResult
from stoutflow.analysis.network import EarlierHistory
from stoutflow.context.assets import Asset, Assets
from stoutflow.context.indicators import Indicators
from stoutflow.context.lists import PublicLists
from stoutflow.errors import InputError
from stoutflow.execution.executor import ThreadExecutor
from stoutflow.flows.aggregates import HourlyAggregate
from stoutflow.flows.encoding import hash_codes
from stoutflow.flows.ledger import Ledger, Source
from stoutflow.flows.period import Period
from stoutflow.formatting import format_count
from stoutflow.read.options import ReadOptions
from stoutflow.run.review import load_decisions, save_queue
from stoutflow.run.scanner import Scanner
from stoutflow.signals.core.finding import LOW, Finding
from stoutflow.signals.core.signal import Signal
from stoutflow.state.aggregates import DAY, Span, StoredAggregate, list_aggregates, load_zones
from stoutflow.state.documents import DocumentCodec
from stoutflow.state.imports import load_framing
from stoutflow.state.queries import list_coverage_gaps, load_flows, merge_endpoints, select_listed
from stoutflow.state.records import load_mac_observations
from stoutflow.state.retention import Calendar
from stoutflow.state.store import StateStore, StoredFinding
from stoutflow.threads import map_in_threads
from stoutflow.triage.decisions import is_indicator_hit
from stoutflow.triage.persistence import add_status, rebin_finding
from stoutflow.triage.result import RankedHost, ScanReport
lazy from stoutflow.learn.modelfile import Model

REPORT_SECONDS = 7 * DAY
_MAC_LIFETIME_SECONDS = 30 * DAY  # so that a machine keeps its first address
_MAX_RARE_SERVER_CLIENTS = 5
_FINDINGS = DocumentCodec(Finding)


def save_settings(store: StateStore, scanner: Scanner) -> None:
    store.settings["analysis"] = _serialize_settings(scanner)


def load_settings(store: StateStore, scanner: Scanner) -> Scanner:
    """Complete `scanner` with the settings that were last given with logs."""
    if not (stored := json.loads(store.settings.get("analysis", "{}"))):
        return scanner
    thresholds = {
        name: {**stored["thresholds"].get(name, {}), **scanner.thresholds.get(name, {})}
        for name in (*stored["thresholds"], *scanner.thresholds)
    }
    assets = Assets(Asset(tuple(ips), name, tuple(roles)) for ips, name, roles in stored["assets"])
    return replace(
        scanner,
        local=scanner.local or stored["local"],
        thresholds=thresholds,
        assets=scanner.assets if scanner.assets.by_address else assets,
        model=scanner.model or (stored["model"] and Model.model_validate_json(stored["model"])),
        lists=scanner.lists if scanner.lists.folder else PublicLists.given(stored["lists"]),
    )


def describe_settings(scanner: Scanner) -> str:
    """Return the version and a digest of the settings, with which results are stored."""
    return (
        f"{version('stoutflow')}"
        f" {hashlib.sha256(_serialize_settings(scanner).encode()).hexdigest()[:16]}"
    )


def _serialize_settings(scanner: Scanner) -> str:
    settings = {
        "local": scanner.local,
        "thresholds": scanner.thresholds,
        "assets": list(map(astuple, scanner.assets.by_address.values())),
        "model": scanner.model and scanner.model.model_dump_json(),
        "lists": scanner.lists.folder and str(scanner.lists.folder.absolute()),
    }
    return json.dumps(settings, sort_keys=True)


def apply_decisions(
    report: ScanReport, store: StateStore, outbox: Outbox, queue_scanner: Scanner | None
) -> ScanReport:
    """Restore earlier ids, post the alerts, and with `queue_scanner` store the triage queue."""
    decisions = load_decisions(store)
    report = track_findings(report, store, outbox, decisions)
    if queue_scanner and store.is_writer:
        save_queue(store, report, bool(queue_scanner.indicators))
        store.settings["queue_made_by"] = describe_settings(queue_scanner)
    return decisions.apply(report)


@dataclass(frozen=True)
class _Request:
    scanner: Scanner
    options: ReadOptions
    spans: list[Span]
    aggregates: list[StoredAggregate]  # all that the state has

    @property
    def since(self) -> float:
        return min(since for since, _ in self.spans)

    @property
    def until(self) -> float:
        return max(until for _, until in self.spans)


class StateScanner:
    """Keeps what it has derived from earlier days, so that `watch` does not read them again."""

    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._endpoints: tuple[set[str], pl.DataFrame | None] = (set(), None)
        self._indicators: Indicators | None = None
        self._listed: dict[str, HourlyAggregate] = {}

    def scan(
        self,
        scanner: Scanner,
        options: ReadOptions,
        ledger: Ledger,
        new_spans: Sequence[Span] = (),
        period: Span | None = None,
    ) -> ScanReport:
        """Scan `new_spans` and `period`, by default --since to --until or the last week."""
        store, aggregates = self._store, list_aggregates(self._store)
        since, until = options.get_time_bounds()
        spans = [(max(start, since), min(end, until)) for start, end in new_spans]
        spans = [
            period or self._choose_period(aggregates, since, until),
            *(s for s in spans if s[0] < s[1]),
        ]
        request = _Request(scanner, options, spans, aggregates)
        result = self._analyze_period(request)
        if scanner.indicators:
            result = self._add_earlier_hits(result, request, scanner.indicators, since)
        ledger = replace(ledger, sources=ledger.sources or [Source(str(store.directory), "state")])
        ledger.framing |= load_framing(store)
        ledger.unseen = [
            *ledger.unseen,
            *list_coverage_gaps(store, spans, until if period is None else period[1]),
        ]
        report = scanner.build_report(result, ledger, load_zones(store))
        first_times = store.get_first_times(max(request.since, self._get_expiry(request)))

        def add_statuses(host: RankedHost) -> RankedHost:
            evidence = (
                add_status(f, first_times.get(f.id, math.inf), report.period) for f in host.evidence
            )
            return replace(host, evidence=tuple(evidence))

        hosts, outside = (
            tuple(map(add_statuses, ranked)) for ranked in (report.hosts, report.outside)
        )
        return replace(report, hosts=hosts, outside=outside)

    def screen(
        self, scanner: Scanner, options: ReadOptions, first_hour: int, period_start: float
    ) -> list[Finding]:
        """Analyze only what the rows from `first_hour` on touch. The scores are estimates.

        That is all traffic of those hours, and the last day of its conversations with rare servers.
        """
        since = first_hour * 3600.0
        request = _Request(scanner, options, [(since, math.inf)], list_aggregates(self._store))
        start = max(since - DAY, period_start)
        stored = [a for a in request.aggregates if a.summary.last >= start and a.verify()]
        is_recent, aggregates = pl.col("hour") >= first_hour, [a.load() for a in stored]
        if not aggregates:
            return []
        keys = hash_codes("src_ip", "dst_ip"), hash_codes("src_ip", "name")
        recent = pl.concat(
            a.conversations.groups.select("hour", "src_ip", "dst_ip", "name").filter(is_recent)
            for a in aggregates
        )
        touched = recent.filter(pl.n_unique("src_ip").over("dst_ip") <= _MAX_RARE_SERVER_CLIENTS)
        pairs = touched.select(keys[0]).to_series().implode()
        names = touched.drop_nulls("name").select(keys[1]).to_series().implode()
        is_touched = (keys[0].is_in(pairs) | keys[1].is_in(names)) & (pl.col("first") >= start)
        selected = [aggregate.filter_groups(is_recent | is_touched) for aggregate in aggregates]
        return self._run_analysis(request, selected, scanner.signals, start, None).findings

    def _choose_period(self, aggregates: list[StoredAggregate], since: float, until: float) -> Span:
        calendar = Calendar.from_store(self._store)
        last_starts = [a.summary.last for a in aggregates if a.overlaps(since, until)]
        if not (calendar and last_starts):
            bounds = " between --since and --until" * (math.isfinite(since) or math.isfinite(until))
            raise InputError(f"{self._store.directory} holds nothing that was scanned{bounds}")
        if math.isfinite(since):
            return since, calendar.horizon if since < calendar.horizon and math.isinf(
                until
            ) else until
        now = min(max(last_starts), until) if math.isfinite(until) else calendar.now
        return (now - REPORT_SECONDS) // 3600 * 3600, until if math.isfinite(
            until
        ) else calendar.horizon

    def _get_expiry(self, request: _Request) -> float:
        """Return the time until which the period's single flows have expired."""
        sealed = (a for a in request.aggregates if a.is_sealed and a.summary.rows)
        ends = (
            (a.day + 1.0) * DAY for a in sealed if any(a.overlaps(*span) for span in request.spans)
        )
        return max(ends, default=-math.inf)

    def _analyze_period(self, request: _Request) -> AnalysisResult:
        """Where single flows have expired, only the signals that count by the hour can run."""
        signals, expiry = request.scanner.signals, self._get_expiry(request)
        if math.isinf(expiry):
            result = self._analyze(request, signals)
            self._archive_findings(result, request, expiry)
            return result
        hourly = [signal for signal in signals if {"history", "indicators"} & set(signal.needs)]
        result = self._analyze(request, hourly)
        findings, period = list(result.findings), result.period
        timed = [
            a
            for a in request.aggregates
            if not a.is_sealed and any(a.overlaps(*s) for s in request.spans)
        ]
        if timed:
            recent = self._analyze(
                request, [s for s in signals if s not in hourly], timed_only=True
            )
            findings += (
                rebin_finding(finding, recent.period, period) for finding in recent.findings
            )
            result = replace(
                result, som=recent.som, notes=recent.notes, omitted_counts=recent.omitted_counts
            )
        result = replace(result, findings=findings)
        self._archive_findings(result, request, expiry)
        return self._add_archived_findings(result, request, expiry)

    def _analyze(
        self, request: _Request, signals: Sequence[Signal], *, timed_only: bool = False
    ) -> AnalysisResult:
        spans = request.spans
        # A flow may get its name from a lookup of the day before.
        nearby = [
            a
            for a in request.aggregates
            if any(a.overlaps(s - DAY, u) for s, u in spans) and a.verify()
        ]

        def load(stored: StoredAggregate) -> HourlyAggregate:
            aggregate = stored.load()
            if timed_only and stored.is_sealed:
                return aggregate.select_spans([(request.until, request.until)])  # only the answers
            return aggregate.select_spans(spans)

        aggregates = list(map_in_threads(load, nearby))
        starts = [a.summary.first for a in nearby if not a.is_sealed]
        since = max(request.since, min(starts)) if timed_only and starts else request.since
        earlier = [
            a for a in request.aggregates if a.summary.first < since and a.verify("endpoints")
        ]
        is_whole = sum(a.row_count for a in aggregates) == sum(
            a.summary.weight for a in {*nearby, *earlier}
        )
        if is_whole and not request.options.since:
            since = -math.inf  # a long flow may have begun earlier, as in a scan without a state
        history = self._load_history(
            earlier, min(since, request.until) if not is_whole else math.inf
        )
        return self._run_analysis(request, aggregates, signals, since, history)

    def _run_analysis(
        self,
        request: _Request,
        aggregates: list[HourlyAggregate],
        signals: Sequence[Signal],
        since: float,
        history: EarlierHistory | None,
    ) -> AnalysisResult:
        store, scanner, reading = self._store, request.scanner, request.options
        if not aggregates:
            raise InputError(f"{store.directory} has no intact data for that period")
        if not reading.names:
            aggregates = [aggregate.drop_names() for aggregate in aggregates]
        span = (
            request.since - _MAC_LIFETIME_SECONDS,
            request.until if reading.names else -math.inf,
        )
        options = scanner.create_analysis_options(
            since, load_mac_observations(store, *span), load_zones(store)
        )
        options = replace(options, signals=signals, earlier=history)
        open_flows = partial(load_flows, store, request.spans, reading, scanner.assets)
        with closing(ThreadExecutor()) as executor:
            tasks = list(map(executor.broadcast, aggregates))
            return scanner.analyze(tasks, options, executor, reading.progress, open_flows)

    def _load_history(self, earlier: list[StoredAggregate], since: float) -> EarlierHistory | None:
        if not earlier:
            return None
        names, endpoints = self._endpoints
        if not names <= {aggregate.summary.name for aggregate in earlier}:
            names, endpoints = set(), None
        if added := [aggregate for aggregate in earlier if aggregate.summary.name not in names]:
            endpoints = merge_endpoints(added, endpoints)
            self._endpoints = ({aggregate.summary.name for aggregate in earlier}, endpoints)
        assert endpoints is not None
        calendar = Calendar.from_store(self._store)
        days = {day for run in calendar.runs for day in run} if calendar else set()
        # A few rows with a wrong time do not lengthen the history.
        times = [a.summary.first for a in earlier if a.day in days or not a.summary.weight]
        return EarlierHistory(endpoints.filter(pl.col("first") < since), times)

    def _add_earlier_hits(
        self, result: AnalysisResult, request: _Request, indicators: Indicators, since: float
    ) -> AnalysisResult:
        """Match the indicators against the whole history from `since` on."""
        if indicators is not self._indicators:
            self._indicators, self._listed = indicators, {}
        history = [a for a in request.aggregates if a.overlaps(since, request.until)]

        def select(stored: list[StoredAggregate]) -> list[HourlyAggregate]:
            missing = [a for a in stored if a.summary.name not in self._listed and a.verify()]
            matches = map_in_threads(partial(select_listed, indicators=indicators), missing)
            self._listed.update(zip((a.summary.name for a in missing), matches, strict=True))
            return [self._listed[a.summary.name] for a in stored if a.summary.name in self._listed]

        self._listed = {
            a.summary.name: rows for a in history if (rows := self._listed.get(a.summary.name))
        }
        earlier = [
            a
            for a in history
            if not any(s <= a.summary.first and a.summary.last < u for s, u in request.spans)
        ]
        if since >= request.since or not any(rows.group_count for rows in select(earlier)):
            return result
        matches = [rows.select_spans([(since, request.until)]) for rows in select(history)]
        scanner = replace(request.scanner, local=tuple(map(str, result.local.networks)))
        signals = [signal for signal in scanner.signals if "indicators" in signal.needs]
        try:
            hits = self._run_analysis(
                replace(request, scanner=scanner), matches, signals, since, None
            )
        except InputError:  # no flow matches
            return result
        findings = [finding for finding in result.findings if not is_indicator_hit(finding)]
        findings += (
            rebin_finding(finding, hits.period, result.period) for finding in hits.findings
        )
        return _add_absent_hosts(replace(result, findings=findings))

    def _archive_findings(self, result: AnalysisResult, request: _Request, expiry: float) -> None:
        """Store the findings of the stored settings, for the time when their flows have expired."""
        store, options = self._store, request.options
        is_trial = store.settings.get("analysis") not in (
            None,
            _serialize_settings(request.scanner),
        )
        if store.is_writer and not (is_trial or options.since or options.until):
            common = (result.period.start, result.period.end, describe_settings(request.scanner))
            findings = (
                StoredFinding(
                    f.id, f.signal, f.score, f.first_seen, f.last_seen, *common, _FINDINGS.encode(f)
                )
                for f in result.findings
                if f.score >= LOW and not is_indicator_hit(f)
            )
            since, until = request.spans[0]
            store.replace_findings(findings, max(since, expiry), until)

    def _add_archived_findings(
        self, result: AnalysisResult, request: _Request, expiry: float
    ) -> AnalysisResult:
        findings, made_by = (
            {(f.id, f.signal): f for f in result.findings},
            describe_settings(request.scanner),
        )
        restored_count = 0
        for stored in self._store.list_findings(request.since, min(expiry, request.until)):
            current = findings.get((stored.id, stored.signal))
            if not current or (stored.score > current.score and stored.made_by == made_by):
                finding = _FINDINGS.decode(stored.finding, self._store.directory)
                period = Period(stored.period_start, stored.period_end, 0)
                finding = replace(finding, first_seen=stored.first, last_seen=stored.last)
                findings[stored.id, stored.signal] = rebin_finding(finding, period, result.period)
                restored_count += 1
        note = (
            f"The flows before {result.period.clock(expiry)} have expired. Earlier scans made"
            f" {format_count(restored_count, 'finding')} of that time, with their own settings."
        )
        return _add_absent_hosts(
            replace(result, findings=list(findings.values()), notes=[*result.notes, note])
        )


def _add_absent_hosts(result: AnalysisResult) -> AnalysisResult:
    """Add the local hosts that have a finding, but no flow in the period."""
    addresses = pl.Series("src_ip", list({f.selector.host for f in result.findings}), pl.String)
    absent = (
        addresses.filter(result.local.holds(addresses))
        .to_frame()
        .join(result.hosts, "src_ip", "anti")
    )
    absent = absent.with_columns(bins=[0], counts=[0], flows=0)
    return replace(result, hosts=pl.concat([result.hosts, absent], how="diagonal_relaxed"))
