"""The one way from aggregates to a ranked report, for every mode of `scan` and for `watch`."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import polars as pl

from stoutflow.analysis.findings import AnalysisResult, analyze_aggregates
from stoutflow.analysis.network import AnalysisOptions
from stoutflow.context.assets import Assets, read_assets
from stoutflow.context.identity import HostIdentityMap
from stoutflow.context.indicators import Indicators, read_indicators
from stoutflow.context.lists import PublicLists
from stoutflow.context.owners import GetOwner, read_owners
from stoutflow.execution.executor import Executor, Task
from stoutflow.execution.flows import FlowDataset
from stoutflow.features.channel.prevalence import MIN_HOST_COUNT
from stoutflow.features.som import SomMap
from stoutflow.flows.aggregates import HourlyAggregate
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.networks import LocalNetworks
from stoutflow.flows.schema import DESCRIPTIONS, LABELS
from stoutflow.flows.zones import ZoneMap
from stoutflow.formatting import format_truncated_list
from stoutflow.progress import Progress
from stoutflow.read.options import ReadOptions
from stoutflow.signals import Thresholds, create_signals
from stoutflow.signals.core.signal import Signal
from stoutflow.triage import coverage
from stoutflow.triage.allow import AllowList, read_allow
from stoutflow.triage.annotate import annotate_ranked_host
from stoutflow.triage.incidents import link_hosts
from stoutflow.triage.ranking import (
    by_host,
    merge_by_target,
    rank_hosts,
    rank_outside,
    rank_servers,
    split_attacks,
)
from stoutflow.triage.result import RankedHost, ScanReport
lazy from stoutflow.learn.modelfile import Model, load_flow_model
lazy from stoutflow.run.score import score_conversations
lazy from stoutflow.state.retention import Retention

_MAX_DISPLAYED_LOGS = 4

# An alias is evaluated lazily. A dataclass field that named these classes would import them.
type OptionalModel = Model | None
type OptionalRetention = Retention | None
type OpenFlows = Callable[[], AbstractContextManager[FlowDataset]]


@dataclass(frozen=True)
class ScanOptions:
    reading: ReadOptions = field(default_factory=lambda: ReadOptions(names=True))
    allow: str | Path | None = None
    ioc: str | Path | None = None
    assets: str | Path | None = None
    model: OptionalModel | str | Path = None
    thresholds: Thresholds = field(default_factory=dict)
    state: Path | None = None
    alerts: str | None = None
    lists: str | Path | None = None  # a directory of newer public lists
    details: bool = False  # whether to find the conversations that the HTML report shows
    retention: OptionalRetention = None
    synthetic: bool = False  # the input is generated, and reports must say so

    def list_files(self) -> list[Path]:
        paths = (self.allow, self.ioc, self.assets, self.model)
        return [Path(path) for path in paths if isinstance(path, str | Path)]


@dataclass(frozen=True)
class Scanner:
    """The signals, and what the user knows beyond the flows."""

    local: Sequence[str]
    thresholds: Thresholds
    assets: Assets
    model: OptionalModel
    lists: PublicLists
    allow: AllowList
    indicators: Indicators | None
    get_owner: GetOwner

    @classmethod
    def load(cls, options: ScanOptions) -> Scanner:
        model, lists = options.model, PublicLists.given(options.lists)
        create_signals(options.thresholds)  # so that invalid values are refused before any work
        return cls(
            tuple(map(str, LocalNetworks.given(options.reading.local).networks)),
            options.thresholds,
            read_assets(options.assets),
            load_flow_model(Path(model)) if isinstance(model, str | Path) else model,
            lists,
            read_allow(Path(options.allow)) if options.allow else AllowList(),
            read_indicators(Path(options.ioc), lists) if options.ioc else None,
            read_owners(options.reading.asn),
        )

    @property
    def signals(self) -> Sequence[Signal]:
        return create_signals(self.thresholds)

    @property
    def reads_packets(self) -> bool:
        return bool(self.model and self.model.detector.packet_features)

    @property
    def unused_columns(self) -> tuple[str, ...]:
        """No scan reads labels, and only a model reads most of the exporter's descriptions."""
        return LABELS if self.model else (*LABELS, *set(DESCRIPTIONS) - {"service"})

    def scan(self, dataset: FlowDataset, *, keep_rows: bool = True) -> ScanReport:
        executor, aggregates = dataset.executor, dataset.aggregate()
        if not (keep_rows or self.model):
            dataset.release_rows()
        since, until = dataset.options.get_time_bounds()
        if math.isfinite(since):
            select = partial(HourlyAggregate.select_spans, spans=[(since, until)])
            aggregates = [executor.submit("selecting", select, task) for task in aggregates]
        options = self.create_analysis_options(since, dataset.mac_observations, dataset.zones)
        result = self.analyze(
            aggregates, options, executor, dataset.progress, lambda: nullcontext(dataset)
        )
        return self.build_report(result, dataset.ledger, dataset.zones)

    def create_analysis_options(
        self, since: float, mac_observations: pl.DataFrame, zones: ZoneMap
    ) -> AnalysisOptions:
        local = LocalNetworks.given(self.local) if self.local else None
        observations = zones.qualify(mac_observations, "address")
        return AnalysisOptions(
            self.signals, self.assets, self.lists, self.indicators, local, since, observations
        )

    def analyze(
        self,
        aggregates: Sequence[Task],
        options: AnalysisOptions,
        executor: Executor,
        progress: Progress,
        open_flows: OpenFlows,
    ) -> AnalysisResult:
        """`open_flows` gives the records behind `aggregates`, which only a model reads."""
        notes: list[str] = []

        def score_flows(local: LocalNetworks, identity: HostIdentityMap) -> pl.DataFrame | None:
            if not (self.model and any("model" in signal.needs for signal in options.signals)):
                return None
            with open_flows() as dataset:
                if not dataset.ledger.used:
                    notes.append("The model was not used, because the input has no flows.")
                    return None
                dataset.local = local
                dataset.group_by_host(identity)
                verdicts, notes[:] = score_conversations(dataset, self.model)
            return verdicts

        return replace(
            analyze_aggregates(aggregates, options, executor, progress, score_flows), notes=notes
        )

    def build_report(self, result: AnalysisResult, ledger: Ledger, zones: ZoneMap) -> ScanReport:
        evidence, hidden = self.allow.apply(by_host(result.findings), zones.only_zone)
        evidence = {host: merge_by_target(findings) for host, findings in evidence.items()}
        evidence, attacks = split_attacks(evidence, result.local)
        hosts, incidents = link_hosts(rank_hosts(result.hosts, evidence))
        if not result.active_host_count:  # however many broadcasts and ICMP errors they sent
            hosts = tuple(replace(host, too_little_data=True) for host in hosts)
        gaps = list(coverage.list_gaps(result, self.signals))
        notes = [*(gap.why for gap in gaps), *self._list_notes(result, ledger)]
        notes += (f"An allow rule has expired: {rule.rule}" for rule in hidden if rule.expired)
        gaps += [coverage.NO_NAMES] * (not result.has_names)

        def annotate_host(host: RankedHost) -> RankedHost:
            host = annotate_ranked_host(
                host, self.get_owner, self.assets, result.identity, ledger.framing, zones.only_zone
            )
            return replace(host, left_out=host.left_out + result.omitted_counts.get(host.ip, 0))

        return ScanReport(
            hosts=tuple(map(annotate_host, hosts)),
            outside=tuple(map(annotate_host, rank_outside(attacks))),
            incidents=incidents,
            input=ledger,
            flows=result.flow_count,
            period=result.period,
            local=result.local,
            servers=rank_servers(hosts) if result.active_host_count < MIN_HOST_COUNT else (),
            notes=tuple(notes),
            blind_spots=tuple(dict.fromkeys([*gaps, *ledger.blind_spots()])),
            hidden=hidden,
            som=result.som and _drop_trusted_hosts(result.som, self.allow, zones.only_zone),
            zone=zones.only_zone,
        )

    def _list_notes(self, result: AnalysisResult, ledger: Ledger) -> list[str]:
        notes = list(result.notes)
        if result.identity:
            notes.append("Machines were followed from address to address, by DHCP or their MACs.")
        if result.has_names:
            notes.append(f"Names were judged by public lists: {self.lists.dates()}.")
        if ledger.event_logs:
            logs = format_truncated_list(ledger.event_logs, _MAX_DISPLAYED_LOGS)
            notes.append(f"Server names were read from {logs}.")
        if self.indicators:
            notes += self.indicators.notes(names_seen=result.has_names)
        return notes


def _drop_trusted_hosts(som: SomMap, allow: AllowList, zone: str | None) -> SomMap:
    cells = (
        replace(c, local_hosts=tuple(ip for ip in c.local_hosts if not allow.trusts(ip, zone)))
        for c in som.cells
    )
    return replace(som, cells=tuple(cells))
