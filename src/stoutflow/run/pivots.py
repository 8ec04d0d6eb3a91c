"""The traffic behind a finding, an address or a name, queried from a state for the triage page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from stoutflow.analysis.conversations import TOTALS, prepare_flows
from stoutflow.context.lists import PublicLists
from stoutflow.context.sites import Sites
from stoutflow.flows.aggregates import FlowPartition
from stoutflow.flows.hostnames import HostnameIndex, match_domains
from stoutflow.flows.networks import is_private, parse_network
from stoutflow.flows.period import TIMELINE_BINS, Period, build_timeline
from stoutflow.flows.schema import DESCRIPTIONS, LABELS
from stoutflow.flows.selector import Selector
from stoutflow.flows.zones import split_zone
from stoutflow.read.options import ReadOptions
from stoutflow.signals.core.finding import Finding
from stoutflow.state.aggregates import DAY, list_hour_spans
from stoutflow.state.queries import AggregateQuery, load_flows
from stoutflow.state.store import StateStore

MAX_ROW_COUNT = 100  # of a table; its `total` says how many there are
_MAX_HOURS_READ, _MAX_FLOW_COUNT = 12, 1000
_READ_OPTIONS = ReadOptions(names=True, dropped_columns=(*LABELS, *DESCRIPTIONS))
# Lookups count only where no flow followed them.
_IS_COUNTED = ~pl.col("is_lookup") | pl.col("is_lookup").all()


@dataclass(frozen=True)
class Table:
    rows: list[dict[str, Any]] = field(default_factory=list)
    total: int = 0

    @classmethod
    def from_frame(cls, rows: pl.DataFrame, offset: int = 0, limit: int = MAX_ROW_COUNT) -> Table:
        return cls(rows.slice(offset, limit).to_dicts(), rows.height)


@dataclass(frozen=True)
class FindingTraffic:
    days: Table  # its history, latest first
    users: Table  # of its targets
    flows: Table  # of its latest hours before `until`, latest first
    lookups: Table  # of the same hours
    earlier: float | None  # the `until` that gives the hours before these


@dataclass(frozen=True)
class Traffic:
    """The traffic of an address or a name."""

    period: Period | None  # of the timeline; None if there is no traffic
    timeline: tuple[int, ...]
    users: Table
    names: Table  # each with its address
    targets: Table = field(default_factory=Table)  # of an address as a client, rarest first


def query_name(store: StateStore, name: str, offset: int) -> Traffic:
    hostnames, contacts = AggregateQuery(store).select_contacts_by_name([name])
    clients = hostnames.names.select("src_ip").drop_nulls().unique()
    users = _sum_by_user(contacts).join(clients, on="src_ip", how="full", coalesce=True)
    users = users.sort("first", "src_ip", nulls_last=True)
    return Traffic(
        *_build_timeline(contacts), Table.from_frame(users, offset), _tabulate_names(hostnames)
    )


def query_address(
    store: StateStore, addresses: Sequence[str], since: float, offset: int
) -> Traffic:
    """Return what it did from `since` on, and who ever contacted it."""
    history, recent = AggregateQuery(store), AggregateQuery(store, (since, math.inf))
    inbound = history.select_contacts(pl.col("dst_ip").is_in(addresses))
    outbound = recent.select_contacts(pl.col("src_ip").is_in(addresses))
    users = recent.count_clients(outbound["dst_ip"].unique().to_list())
    # A flow's lookup may have been in an earlier hour.
    rows = outbound.with_columns(
        pl.col("name").fill_null(pl.col("name").drop_nulls().first().over("dst_ip"))
    )
    rows = Sites.from_lists(PublicLists()).attach(rows.join(users, on="dst_ip"))
    rows = rows.with_columns(
        is_ordinary=is_private(rows["dst_ip"]) | pl.col("popular").fill_null(False)
    )
    targets = rows.group_by(target=pl.coalesce("site", "dst_ip")).agg(
        *_sum_contacts(),
        pl.any("is_ordinary"),
        pl.max("hosts"),
        is_site=pl.col("site").is_not_null().any(),
    )
    targets = targets.sort("is_ordinary", pl.col("hosts") > 3, -pl.col("flows"), "target")
    return Traffic(
        *_build_timeline(outbound if outbound.height else inbound),
        Table.from_frame(_sum_by_user(inbound), offset),
        _tabulate_names(history.index_hostnames(addresses)),
        Table.from_frame(targets, offset),
    )


def query_finding(store: StateStore, finding: Finding, until: float = math.inf) -> FindingTraffic:
    selector = finding.selector
    hosts = selector.aliases.get(selector.host, (selector.host,))
    is_from_host = pl.col("src_ip").is_in(hosts)
    if selector.domains:
        _, contacts = AggregateQuery(store).select_contacts_by_name(selector.domains)
    elif 0 < len(selector.peers) <= MAX_ROW_COUNT:
        contacts = AggregateQuery(store).select_contacts(pl.col("dst_ip").is_in(selector.peers))
    else:  # the other users of thousands of targets say nothing
        contacts = AggregateQuery(store, (finding.last_seen - 7 * DAY, math.inf)).select_contacts(
            is_from_host
        )
    own = contacts.filter(is_from_host, _matches_selector(selector) if selector.servers else True)
    days = (
        own.group_by(day=pl.col("first") // DAY * DAY)
        .agg(*_sum_contacts())
        .sort("day", descending=True)
    )
    hours = sorted({int(hour) for hour in own["first"] // 3600 if hour * 3600 < until})
    flows, lookups = _query_single_rows(store, selector, hosts, hours[-_MAX_HOURS_READ:])
    return FindingTraffic(
        Table.from_frame(days),
        Table.from_frame(_sum_by_user(contacts.filter(~is_from_host))),
        Table.from_frame(flows, limit=_MAX_FLOW_COUNT),
        Table.from_frame(lookups),
        hours[-_MAX_HOURS_READ] * 3600 if len(hours) > _MAX_HOURS_READ else None,
    )


def _query_single_rows(
    store: StateStore, selector: Selector, hosts: Sequence[str], hours: Sequence[int]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the finding's flows and lookups in `hours`, latest first."""
    networks = [parse_network(split_zone(host)[0]) for host in hosts]
    with load_flows(
        store, list_hour_spans(set(hours)), _READ_OPTIONS, networks=networks
    ) as dataset:
        partitions = list(dataset.map_partitions("selecting", lambda partition: partition))
    if not partitions:
        return pl.DataFrame(), pl.DataFrame()
    partition = FlowPartition(*map(pl.concat, zip(*partitions, strict=True)))
    servers = [ip for server in selector.servers for ip in selector.aliases.get(server, (server,))]
    lookups = partition.events.filter(pl.col("src_ip").is_in(hosts), kind="dns").with_columns(
        pl.col("answers").str.split(",").fill_null([]),
        time=pl.col("start").dt.epoch("us") / 1e6,
        server="dst_ip",
    )
    if selector.domains:
        lookups = lookups.join(
            match_domains(lookups["name"], selector.domains), on="name", how="semi"
        )
    elif servers:
        lookups = lookups.filter(
            pl.col("answers").list.eval(pl.element().is_in(servers)).list.any()
        )
    has_reply = pl.col("result") != "asked"  # a capture has an event for the query too
    lookups = lookups.filter(has_reply | ~has_reply.any().over("name", "src_port"))
    flows = prepare_flows(partition, HostnameIndex(), selector.domains).filter(
        pl.col("src_ip").is_in(hosts)
    )
    if servers:
        flows = flows.filter(pl.col("dst_ip").is_in(servers), _matches_selector(selector))
    # Other tenants of a server are not the finding's, but a flow whose lookup came earlier is.
    if selector.domains and (flows["domain"].count() or not selector.peers):
        flows = flows.drop_nulls("domain")
    return flows.sort("start", descending=True), lookups.sort("time", descending=True)


def _matches_selector(selector: Selector) -> pl.Expr:
    port = pl.col("dst_port")
    is_match = port.is_null() | port.is_in(selector.ports) if selector.ports else pl.lit(True)
    is_match &= pl.col("proto") == selector.proto if selector.proto else True
    return is_match if selector.domains else is_match & pl.col("dst_ip").is_in(selector.servers)


def _tabulate_names(hostnames: HostnameIndex) -> Table:
    pairs = hostnames.names.group_by("name", server="dst_ip").agg(
        pl.min("first"), pl.max("last"), hosts=pl.n_unique("src_ip"), times=pl.sum("count")
    )
    return Table.from_frame(pairs.sort(-pl.col("times"), "name", "server"))


def _sum_contacts() -> list[pl.Expr]:
    service = pl.concat_str("proto", "dst_port", separator="/", ignore_nulls=True)
    services = service.filter(_IS_COUNTED).unique().sort().alias("services")
    return [pl.col(TOTALS).filter(_IS_COUNTED).sum(), pl.min("first"), pl.max("end"), services]


def _sum_by_user(contacts: pl.DataFrame) -> pl.DataFrame:
    return contacts.group_by("src_ip").agg(*_sum_contacts()).sort("first", "src_ip")


def _build_timeline(contacts: pl.DataFrame) -> tuple[Period | None, tuple[int, ...]]:
    if contacts.is_empty():
        return None, ()
    contacts = contacts.filter(_IS_COUNTED)
    first, end = contacts.select(pl.min("first"), pl.max("end")).row(0)
    # The counts are hourly, so shorter bins would show gaps that do not exist.
    start, hour_count = first // 3600 * 3600, int(end // 3600 - first // 3600) + 1
    hours_per_bin = math.ceil(hour_count / TIMELINE_BINS)
    bin_count = math.ceil(hour_count / hours_per_bin)
    period = Period(start, start + 3600 * hours_per_bin * bin_count, end - first)
    counts = contacts.group_by(bin=period.get_bin(pl.col("first"), bin_count)).agg(pl.sum("flows"))
    return period, build_timeline(counts["bin"].to_list(), counts["flows"].to_list())[:bin_count]
