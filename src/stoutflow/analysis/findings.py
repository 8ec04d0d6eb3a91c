"""The analysis: from hourly aggregates to findings, in tasks that leave the client only those."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from stoutflow.analysis.network import AnalysisOptions, Network, build_network
from stoutflow.analysis.sensor_alerts import attach_sensor_alerts
from stoutflow.context.identity import HostIdentityMap
from stoutflow.execution.dataset import AddRows, PartitionedDataset, Tables
from stoutflow.execution.executor import Executor, Task
from stoutflow.features.channel.activity import Activity
from stoutflow.features.channel.visibility import OneSidedSubnets
from stoutflow.features.som import SomMap, find_graph_outliers
from stoutflow.flows.aggregates import GroupedRows, HourlyAggregate
from stoutflow.flows.encoding import TEXT, decode_text
from stoutflow.flows.hostnames import HostnameIndex, is_under_domains
from stoutflow.flows.networks import LocalNetworks
from stoutflow.flows.period import Period
from stoutflow.progress import Progress
from stoutflow.signals.core.describe import RetentionByRow, run_signal
from stoutflow.signals.core.finding import Finding
from stoutflow.signals.core.signal import Signal

_GRAPH_WINDOW_SECONDS = 3600.0
_MIN_FLOWS_FOR_A_REPLY = 100
_MAX_PROCESS_COUNT = 20  # of one finding
_MAX_CLAIMED_NAME_COUNT = 20  # of one finding
_MAX_NAMED_PEER_COUNT = 100  # of one finding; a finding with more is hidden by no name
_SUPPLIER_LOG_ODDS = -2.5
_SUPPLIER_SIGNALS = ("c2", "beacon", "long", "rare", "slow")  # which a supplier's software triggers

# Given the local networks and the hosts' identities, returns a model's verdicts by conversation.
type ScoreFlows = Callable[[LocalNetworks, HostIdentityMap], pl.DataFrame | None]


@dataclass(frozen=True)
class AnalysisResult:
    """All that the signals found, before any of it is hidden, merged or ranked."""

    findings: list[Finding]
    omitted_counts: Mapping[str, int]  # by host, of findings that are too weak to describe
    hosts: pl.DataFrame  # each local client's `flows`, roles, and `counts` in timeline `bins`
    period: Period
    local: LocalNetworks
    identity: HostIdentityMap
    som: SomMap | None
    one_sided: OneSidedSubnets
    active_host_count: int
    flow_count: int
    transit_flow_count: int  # attempts without a local endpoint
    sampling_rate: int  # the highest, if most flows are sampled, and otherwise 0
    has_names: bool
    has_no_replies: bool
    notes: Sequence[str] = ()


def analyze_aggregates(
    aggregates: Sequence[Task],
    options: AnalysisOptions,
    executor: Executor,
    progress: Progress,
    score_flows: ScoreFlows | None = None,
) -> AnalysisResult:
    """`aggregates` are tasks whose results are the `HourlyAggregate`s of the period."""
    submit, shared_options = executor.submit, executor.broadcast(options)
    summaries = [submit("split-stage", _drop_timings, aggregate) for aggregate in aggregates]
    network = submit("merging", build_network, shared_options, *summaries)
    offsets = [
        executor.get_result(submit("split-stage", _count_groups, task)) for task in summaries
    ]
    local, identity = executor.get_result(submit("split-stage", _get_addressing, network))
    verdicts = executor.broadcast(score_flows(local, identity) if score_flows else None)
    graph = submit("graph", _find_graph_outliers, network)
    by_client = PartitionedDataset(executor, pl.col("client"), progress)
    timelines, starts = [], (0, 0)
    for aggregate, counts in zip(aggregates, offsets, strict=True):
        timelines.append(
            by_client.add_from_task("selecting", _select_rows, aggregate, network, starts)
        )
        starts = (starts[0] + counts[0], starts[1] + counts[1])
    scores = list(by_client.submit("examining", _score_clients, network, shared_options, verdicts))
    result: AnalysisResult = executor.get_result(
        submit(
            "collecting",
            _collect_result,
            network,
            shared_options,
            graph,
            len(scores),
            *scores,
            *timelines,
        )
    )
    return result


def _drop_timings(aggregate: HourlyAggregate) -> HourlyAggregate:
    return aggregate.map_timings(lambda _: None)


def _count_groups(aggregate: HourlyAggregate) -> tuple[int, int]:
    return aggregate.conversations.groups.height, aggregate.lookups.groups.height


def _get_addressing(network: Network) -> tuple[LocalNetworks, HostIdentityMap]:
    return network.traffic.local, network.traffic.identity


def _select_rows(
    add: AddRows, aggregate: HourlyAggregate, network: Network, starts: tuple[int, int]
) -> pl.DataFrame:
    """Add the single flows and lookups that signals read. Return the local clients' timelines."""
    traffic, period = network.traffic, network.traffic.period

    def read_rows(grouped: GroupedRows, row_indices: pl.Series, start: int) -> pl.DataFrame:
        rows = grouped.read_timings()
        if period.strays:
            end = pl.col("time") + (pl.col("duration") if "duration" in rows else 0)
            rows = rows.with_columns(end=end).with_columns(period.clip_outliers("time")).drop("end")
        return rows.with_columns(row=row_indices.slice(start).gather(rows["group"]))

    def add_candidates(
        table: str, grouped: GroupedRows, rows: pl.DataFrame, targets: pl.DataFrame
    ) -> None:
        rows = rows.with_columns(is_first=pl.col("group").ne_missing(pl.col("group").shift()))
        rows = rows.filter(targets["channel"].is_not_null().gather(rows["row"]))
        first_groups = rows.select(pl.when("is_first").then("group")).to_series()
        rows = rows.hstack(targets[rows["row"]]).with_columns(
            grouped.groups["origin_id"].gather(first_groups)
        )
        add(table, rows.drop("group", "row", "is_first", "reply_packets", strict=False))

    conversations, lookups = aggregate.conversations, aggregate.lookups
    flows, targets = (
        read_rows(conversations, traffic.conversations.row_indices, starts[0]),
        network.conversation_targets,
    )
    add_candidates("flows", conversations, flows, targets.drop("host"))
    if lookups.groups.height:
        rows = read_rows(lookups, traffic.lookups.row_indices, starts[1])
        add_candidates("lookups", lookups, rows, network.lookup_targets)
    starts_by_host = flows.select(
        targets["host"].gather(flows["row"]), bins=period.get_bin(pl.col("time"))
    )
    return starts_by_host.drop_nulls().group_by("host", "bins").len("counts")


def _list_activities(
    network: Network, signals: Sequence[Signal], verdicts: pl.DataFrame | None
) -> Iterator[tuple[Activity, list[Signal]]]:
    outbound, inbound = replace(network.outbound, verdicts=verdicts), network.inbound
    yield (
        outbound,
        [signal for signal in signals if signal.outbound and outbound.has(*signal.needs)],
    )
    inbound_signals = [
        signal for signal in signals if signal.inbound and inbound.has(*signal.needs)
    ]
    yield inbound, inbound_signals
    if network.transit.height:
        matchers = [signal for signal in inbound_signals if "indicators" in signal.needs]
        yield replace(inbound, channels=network.transit, foreign=True), matchers


def _score_clients(
    tables: Tables, network: Network, options: AnalysisOptions, verdicts: pl.DataFrame | None
) -> tuple[list[Finding], Counter[str]]:
    """Run the signals on all single flows and lookups of some clients."""
    findings, described = list[Finding](), RetentionByRow(bool)
    for whole, signals in _list_activities(network, options.signals, verdicts):
        activity = whole.select_clients(tables.get("flows"), tables.get("lookups"))
        if activity.channels.is_empty():
            continue
        views = {view: activity.select_view(view) for view in {signal.view for signal in signals}}
        for signal in signals:
            findings += run_signal(signal, views[signal.view], described)
    return findings, Counter(key[0] for key, is_finding in described.items() if not is_finding)


def _find_graph_outliers(network: Network) -> tuple[pl.DataFrame, SomMap | None]:
    """Return the outliers, with the `flows` that each started in its span of flagged hours."""
    hours = network.hours.with_columns(
        window=(pl.col("first") // _GRAPH_WINDOW_SECONDS).cast(pl.Int64)
    )
    forward = (pl.max_horizontal("packets", "count") - pl.col("reply_packets")).clip(0)
    edges = hours.filter(pl.col("logged") & network.outbound.has("many hosts")).select(
        "window", "src_ip", "dst_ip", src_packets=forward, dst_packets="reply_packets"
    )
    outliers, som = find_graph_outliers(
        edges, _GRAPH_WINDOW_SECONDS, network.hosts["src_ip"].to_list()
    )
    spans = outliers.select("ip", "first_seen", "last_seen", src_ip=pl.col("ip").cast(TEXT))
    counts = (
        hours.select("src_ip", "first", "count")
        .join(spans, on="src_ip")
        .filter(pl.col("first").is_between("first_seen", "last_seen", closed="left"))
        .group_by("ip")
        .agg(flows=pl.sum("count"))
    )
    outliers = outliers.join(counts, on="ip", how="left", maintain_order="left")
    roles = network.hosts.drop("flows", "observed", "daily_observed").rename({"src_ip": "ip"})
    return outliers.with_columns(pl.col("flows").fill_null(0)).join(roles, on="ip", how="left"), som


def _collect_result(
    network: Network,
    options: AnalysisOptions,
    graph: tuple[pl.DataFrame, SomMap | None],
    score_count: int,
    *results: Any,
) -> AnalysisResult:
    """`results` are those of `_score_clients`, followed by those of `_select_rows`."""
    traffic, (outliers, som) = network.traffic, graph
    findings = [finding for batch, _ in results[:score_count] for finding in batch]
    outbound, signals = next(_list_activities(network, options.signals, None))
    if listed := outbound.indicators:  # a lookup that a transit flow followed is reported with it
        pairs = network.transit.select(client="src_ip", server="dst_ip")
        listed = replace(listed, named=listed.named.join(pairs, on=pairs.columns, how="anti"))
    outbound = replace(outbound, outliers=outliers, indicators=listed)
    findings += (finding for signal in signals for finding in signal.find_in_aggregates(outbound))
    peers = {peer for finding in findings for peer in finding.peers[:_MAX_NAMED_PEER_COUNT]}
    has_names = outbound.lookups is not None
    if has_names or traffic.hostnames.height:
        hostnames = traffic.build_hostname_index(pl.Series(list(peers), dtype=pl.String))
        findings = list(_attach_hostnames(findings, hostnames))
    findings = list(attach_sensor_alerts(findings, outbound.events))
    timelines = pl.concat(results[score_count:]).group_by("host", "bins").sum()
    timelines = decode_text(timelines.group_by(src_ip="host").agg("bins", "counts"))
    logged = traffic.conversations.rows.filter("logged")
    flow_count = int(logged["count"].sum())
    has_reply = logged["visibility"].is_in(["answered", "reply"]).any()
    return AnalysisResult(
        [_discount_supplier(finding, network.suppliers) for finding in findings],
        sum((counts for _, counts in results[:score_count]), Counter[str]()),
        network.hosts.join(timelines, on="src_ip"),
        traffic.period,
        traffic.local,
        traffic.identity,
        som,
        network.one_sided,
        outbound.hosts,
        flow_count,
        network.transit_flow_count,
        logged.select(pl.max("sampling")).item() if outbound.sampled else 0,
        has_names,
        flow_count >= _MIN_FLOWS_FOR_A_REPLY and not has_reply,
    )


def _attach_hostnames(findings: Sequence[Finding], hostnames: HostnameIndex) -> Iterator[Finding]:
    """Add to each finding its host's names for its peers, and the programs behind it."""
    pairs = [
        (item.selector.host, peer)
        for item in findings
        for peer in item.peers[:_MAX_NAMED_PEER_COUNT]
    ]
    known, claimed = hostnames.get_names(pairs), hostnames.get_claimed_names(pairs)
    for finding in findings:
        host, domains, names_by_peer = finding.selector.host, finding.domains, {}
        claims = dict[str, None]()
        for peer in () if finding.forged else finding.peers[:_MAX_NAMED_PEER_COUNT]:
            names = known.get((host, peer), ())
            claims |= dict.fromkeys(n for n in claimed.get((host, peer), ()) if n not in names)
            if domains:  # a CDN's address has other sites' names too
                names = tuple(name for name in names if is_under_domains(name, domains))
            if names:
                names_by_peer[peer] = names
        processes = hostnames.get_processes(host, finding.peers, finding.ports, domains)
        if names_by_peer or processes or claims:
            finding = replace(
                finding,
                names=names_by_peer,
                claimed_names=tuple(claims)[:_MAX_CLAIMED_NAME_COUNT],
                processes=processes[:_MAX_PROCESS_COUNT],
            )
        yield finding


def _discount_supplier(finding: Finding, suppliers: frozenset[str]) -> Finding:
    """Lower the score of persistent contact with sites that many hosts have always used."""
    if not (
        finding.signal in _SUPPLIER_SIGNALS
        and finding.domains
        and suppliers.issuperset(finding.domains)
    ):
        return finding

    def discount(score: float) -> float:
        return score / (score + (1 - score) * math.exp(-_SUPPLIER_LOG_ODDS))

    return replace(
        finding,
        score=round(discount(finding.score), 4),
        proven_score=math.floor(discount(finding.proven_score) * 1e4) / 1e4,
        harmless="A supplier: many hosts have used it from the start.",
    )
