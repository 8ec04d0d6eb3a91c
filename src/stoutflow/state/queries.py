"""Reading a state: its records as flows, and its aggregates by address or by name.

`show`, `flows`, the triage page and the scans of a state all read through these functions.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import polars as pl

from stoutflow.context.assets import Assets
from stoutflow.context.indicators import Indicators
from stoutflow.context.matching import add_embedding_addresses, match_indirectly
from stoutflow.execution.flows import FlowDataset
from stoutflow.flows.aggregates import (
    HourlyAggregate,
    list_answer_hostnames,
    list_answers,
    list_request_hostnames,
    overlaps_spans,
)
from stoutflow.flows.direction import IS_ICMP
from stoutflow.flows.encoding import decode_text, map_text
from stoutflow.flows.events import IS_DETAIL_KIND
from stoutflow.flows.hostnames import HOSTNAME_SCHEMA, UNNAMED_SERVER, HostnameIndex, match_domains
from stoutflow.flows.ledger import CoverageGap, Source
from stoutflow.flows.networks import Network, is_in_networks
from stoutflow.flows.period import Period
from stoutflow.flows.schema import (
    END_SECONDS,
    LABELS,
    RECORD_SCHEMA,
    START_SECONDS,
    conform_to_schema,
)
from stoutflow.formatting import format_count
from stoutflow.read.logs import Batch
from stoutflow.read.options import ReadOptions
from stoutflow.state.aggregates import DAY, Span, StoredAggregate, list_aggregates, load_zones
from stoutflow.state.records import RAW_KINDS, RECORD_KINDS, read_batches
from stoutflow.state.store import StateStore
from stoutflow.threads import map_in_threads

ALL_TIME = (-math.inf, math.inf)
# One client's flows to one service, or its lookups of one name, in one hour.
CONTACT_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(("src_ip", "dst_ip", "proto", "name"), pl.String()),
        "dst_port": pl.UInt16(),
        "is_lookup": pl.Boolean(),
        **dict.fromkeys(("flows", "failures", "sent", "received"), pl.Int64()),
        **dict.fromkeys(("first", "last", "end"), pl.Float64()),
    }
)
_LOOKUP_LEAD_SECONDS = 3600  # before a flow, in which its name was usually looked up
_MAX_LISTED_DAMAGED_FILES = 20
_SUMMARY_KINDS = ("conversations", "lookups", "hostnames", "endpoints")


def load_flows(
    store: StateStore,
    spans: Sequence[Span],
    options: ReadOptions,
    assets: Assets | None = None,
    networks: Collection[Network] = (),
) -> FlowDataset:
    """Load the records that overlap `spans`. With `networks`, only those with an endpoint there."""
    dataset = FlowDataset(options, assets)
    dataset.zones, ledger = load_zones(store), dataset.ledger
    kinds = RAW_KINDS if options.names else ("flows",)
    lead_spans = [(since - _LOOKUP_LEAD_SECONDS, until) for since, until in spans]
    files = [file for file in store.list_files(*kinds) if file.overlaps(lead_spans)]

    def select_endpoints(rows: pl.DataFrame) -> pl.DataFrame:
        if not networks:
            return rows
        return rows.filter(
            is_in_networks(rows["src_ip"], networks) | is_in_networks(rows["dst_ip"], networks)
        )

    def select_rows(batch: Batch) -> pl.DataFrame:
        if batch.table != "records":
            return batch.rows
        rows = select_endpoints(
            batch.rows.filter(overlaps_spans(START_SECONDS, END_SECONDS, spans))
        )
        labels = (pl.lit(None, RECORD_SCHEMA[name]).alias(name) for name in LABELS)
        return rows.with_columns(labels).drop(options.dropped_columns)

    for batch in read_batches(store, files, select_rows):
        if batch.table == "events":
            events = batch.rows.filter(overlaps_spans(START_SECONDS, START_SECONDS, spans))
            dataset.add_rows("events", select_endpoints(events))
            dataset.add_rows("answers", select_endpoints(list_answers(batch.rows)))
            ledger.event_count += batch.rows.select((~IS_DETAIL_KIND).sum()).item()
        else:
            dataset.add(batch)
            ledger.used += batch.rows.height * (batch.table == "records")
    ledger.sources = [Source(str(store.directory), "state", ledger.used)]
    for gap in describe_damaged_files(store):
        ledger.warn(gap.why)
    return dataset


def get_coverage(store: StateStore, span: Span) -> tuple[Period | None, int, float]:
    """Return the period that has data, its record count, and the last expired time."""
    files = [file for file in store.list_files("flows", "conversations") if file.overlaps([span])]
    record_count = sum(file.rows for file in files if file.kind == "flows")
    expiry = max(
        (file.last for file in files if file.status == "sealed" and file.rows), default=-math.inf
    )
    if not (files := [file for file in files if file.weight]):
        return None, 0, expiry
    start, end = max(min(f.first for f in files), span[0]), min(max(f.last for f in files), span[1])
    hours = {hour for file in files for hour in range(file.hour, int(file.last // 3600) + 1)}
    return Period(start, end, min(len(hours) * 3600, end - start)), record_count, expiry


def list_coverage_gaps(store: StateStore, spans: Sequence[Span], until: float) -> list[CoverageGap]:
    """List what a report of `spans` misses. `until` is the requested end."""
    files = [file for file in store.list_files(*RAW_KINDS) if file.overlaps(spans)]
    list(map_in_threads(store.verify_file, files))
    gaps = [gap for span in spans for gap in store.list_gaps(*span)]
    gaps += describe_damaged_files(store)
    named_days = {file.first // DAY for file in files if file.kind == "names"}
    flow_files = [file for file in files if file.kind == "flows"]
    unnamed = [file for file in flow_files if file.first // DAY not in named_days]
    # The few long flows that began before the first event do not count.
    if named_days and sum(f.rows for f in unnamed) > sum(f.rows for f in flow_files) / 100:
        why = (
            f"Until {_format_time(unnamed[-1].last)}, some days have no DNS, TLS or HTTP names, so"
            " their servers were judged by their addresses alone."
        )
        gaps.append(CoverageGap("no names", why))
    records = store.list_files(*RECORD_KINDS)
    if count := sum(
        file.rows for file in records if file.status == "pending" and file.first < until
    ):
        why = f"The state holds {format_count(count, 'record')} that no scan has looked at yet."
        gaps.append(CoverageGap("not yet scanned", why))
    later = [
        file for file in records if spans[0][1] <= file.first < until and not file.overlaps(spans)
    ]
    if later:
        why = (
            f"The state holds {format_count(sum(file.rows for file in later), 'record')} dated far"
            f" after all others, from {_format_time(later[0].first)} on. Give --since to scan them."
        )
        gaps.append(CoverageGap("stray times", why))
    return list(dict.fromkeys(gaps))


def describe_damaged_files(store: StateStore) -> list[CoverageGap]:
    files = sorted(store.damaged_files.values(), key=lambda file: (file.first, file.name))
    reasons = [
        f"The state's file {file.name} is missing or damaged, so its data from"
        f" {_format_time(file.first)} to {_format_time(file.last)} was not read."
        " Give the logs of that time again to restore it."
        for file in files[:_MAX_LISTED_DAMAGED_FILES]
    ]
    if (count := len(files) - len(reasons)) > 0:
        reasons.append(f"{format_count(count, 'later file')} of the state are damaged too.")
    return [CoverageGap("damaged state file", why) for why in reasons]


def _format_time(seconds: float) -> str:
    return Period(seconds, seconds, 0).clock(seconds)


def merge_endpoints(
    aggregates: Iterable[StoredAggregate], merged: pl.DataFrame | None
) -> pl.DataFrame:
    tables = [aggregate.scan("endpoints") for aggregate in aggregates]
    groups = pl.concat(tables + ([] if merged is None else [merged.lazy()])).group_by(
        "dst_ip", "name", "is_answer"
    )
    return groups.agg(pl.sum("count"), pl.min("first"), pl.max("last")).collect()


def select_listed(stored: StoredAggregate, indicators: Indicators) -> HourlyAggregate:
    """Select the groups that may match an indicator."""
    endpoints, aggregate = stored.read("endpoints"), stored.load()
    names = match_domains(endpoints["name"], indicators.domains)["name"].implode()
    servers = endpoints.filter(pl.col("name").is_in(names))["dst_ip"].drop_nulls().implode()
    tables = (aggregate.conversations.groups, aggregate.lookups.groups)
    hostnames = conform_to_schema(aggregate.hostnames, HOSTNAME_SCHEMA)
    indirect = match_indirectly(indicators, *tables, hostnames, aggregate.details)
    is_listed = pl.col("src_ip", "dst_ip").map_batches(
        lambda ips: add_embedding_addresses(indicators.networks, ips).contains(ips), pl.Boolean
    )
    server = map_text(pl.col("dst_ip"), lambda text: text.str.replace("%.*", ""), pl.Categorical())
    is_named = pl.col("name").is_in(names) | server.is_in(servers)
    if indirect.height:  # "certificate" events have UNNAMED_SERVER as their server
        is_named |= pl.col("name").is_in(indirect["name"].drop_nulls().unique().to_list())
        matched_servers = indirect["server"].drop_nulls().unique()
        is_named |= pl.col("dst_ip").is_in([*matched_servers, UNNAMED_SERVER])
    return aggregate.filter_groups((pl.any_horizontal(is_listed) | is_named).fill_null(False))


class AggregateQuery:
    """Queries on the aggregates that overlap `span`. Addresses are as they were logged."""

    def __init__(self, store: StateStore, span: Span = ALL_TIME) -> None:
        self._span = span
        self._aggregates = [
            a for a in list_aggregates(store) if a.overlaps(*span) and a.verify(*_SUMMARY_KINDS)
        ]

    def select_contacts(self, predicate: pl.Expr, *, lookups: bool = False) -> pl.DataFrame:
        """Return CONTACT_SCHEMA. `predicate` may read `src_ip`, `dst_ip` and `name`."""
        count = pl.col("count")
        has_failed = (
            pl.col("result").is_in(["no_such_name", "failed"]) if lookups else pl.col("failed")
        )
        is_attempt = pl.lit(True) if lookups else pl.col("purpose") == "attempt"
        rows = self._select("lookups" if lookups else "conversations", predicate & is_attempt)
        if rows is None:
            return pl.DataFrame(schema=CONTACT_SCHEMA)
        rows = rows.filter(
            overlaps_spans(pl.col("first"), pl.col("end"), [self._span])
        ).with_columns(
            pl.when(~IS_ICMP).then("dst_port"),
            flows=count,
            failures=count * has_failed,
            is_lookup=lookups,
        )
        return conform_to_schema(decode_text(rows), CONTACT_SCHEMA).with_columns(
            pl.col("sent", "received").fill_null(0)
        )

    def select_contacts_by_name(self, domains: Sequence[str]) -> tuple[HostnameIndex, pl.DataFrame]:
        """Return the names under `domains`, and their lookups and the flows that used them."""
        tables = [
            aggregate.scan("endpoints").select(pl.col("name").unique())
            for aggregate in self._aggregates
        ]
        names = (
            match_domains(pl.concat(tables).collect()["name"], domains)["name"]
            if tables
            else pl.Series([], dtype=pl.String)
        )
        is_match = pl.col("name").is_in(names.cast(pl.String).to_list())
        hostnames = self._index_hostnames(is_match, is_match)
        pairs = hostnames.names.select("src_ip", "dst_ip").drop_nulls().unique()
        # The lookup of an unnamed flow may have been in an earlier hour.
        is_unnamed = pl.col("name").is_null() & pl.col("name_source").is_null()
        flows = self.select_contacts(
            is_match | (is_unnamed & pl.col("dst_ip").is_in(pairs["dst_ip"].to_list()))
        )
        unnamed = flows.filter(pl.col("name").is_null()).join(pairs, on=pairs.columns)
        return hostnames, pl.concat(
            [flows.drop_nulls("name"), unnamed, self.select_contacts(is_match, lookups=True)]
        )

    def count_clients(self, servers: Sequence[str]) -> pl.DataFrame:
        """Return the number of `hosts` that contacted each `dst_ip`."""
        contacts = self.select_contacts(pl.col("dst_ip").is_in(servers))
        return contacts.group_by("dst_ip").agg(hosts=pl.n_unique("src_ip"))

    def sample_conversations(self) -> pl.DataFrame:
        """Return the groups of the largest aggregate."""
        return max(self._aggregates, key=lambda aggregate: aggregate.summary.rows).read(
            "conversations"
        )

    def index_hostnames(self, servers: Collection[str]) -> HostnameIndex:
        is_server = pl.col("dst_ip").is_in(list(servers))
        bare_servers = [server.partition("%")[0] for server in servers]
        endpoints = self._select(
            "endpoints", pl.col("dst_ip").is_in(bare_servers) & pl.col("is_answer")
        )
        names = [] if endpoints is None else endpoints["name"].unique().to_list()
        hostnames = self._index_hostnames(is_server, pl.col("name").is_in(names))
        return replace(hostnames, table=hostnames.table.filter(is_server))

    def _index_hostnames(self, predicate: pl.Expr, lookup_predicate: pl.Expr) -> HostnameIndex:
        conversations, lookups = (
            self._select("conversations", predicate),
            self._select("lookups", lookup_predicate),
        )
        others = self._select("hostnames", predicate)
        if conversations is None or lookups is None or others is None:
            return HostnameIndex()
        tables = (
            list_request_hostnames(conversations),
            list_answer_hostnames(lookups),
            conform_to_schema(others, HOSTNAME_SCHEMA),
        )
        return HostnameIndex.from_rows(pl.concat(tables))

    def _select(self, kind: str, predicate: pl.Expr) -> pl.DataFrame | None:
        tables = [aggregate.scan(kind).filter(predicate) for aggregate in self._aggregates]
        return pl.concat(tables, how="diagonal").collect() if tables else None
