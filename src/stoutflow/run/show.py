"""`show`: the conversations of some hosts, servers or ports, from inputs or from a state."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import polars as pl

from stoutflow.analysis.conversations import Limits, TrafficAggregate, select_most_active
from stoutflow.analysis.traffic import ShowReport
from stoutflow.context.assets import Assets, read_assets
from stoutflow.context.owners import read_owners
from stoutflow.errors import InputError
from stoutflow.execution.flows import open_flows
from stoutflow.features.channel.conversations import CONVERSATION_KEY
from stoutflow.flows.hostnames import HostnameIndex
from stoutflow.flows.ledger import Ledger, Source
from stoutflow.flows.networks import LocalNetworks, infer_local_networks, parse_network_option
from stoutflow.flows.period import Period
from stoutflow.read.options import Inputs, ReadOptions
from stoutflow.run.scan import NO_INPUT
from stoutflow.run.selection import UNUSED_COLUMNS, OptionValues, Selection, get_display_name
lazy from stoutflow.state.aggregates import Span, load_zones
lazy from stoutflow.state.migration import read_state
lazy from stoutflow.state.queries import AggregateQuery, get_coverage, load_flows
lazy from stoutflow.state.store import StateStore

_MAX_HOURS_READ = 6  # for the first flows of a name's conversations; its counts need none


@dataclass(frozen=True)
class ShowOptions:
    read_options: ReadOptions
    host: OptionValues = None
    peer: OptionValues = None
    port: OptionValues = None
    top: int = 20
    flows: bool = True  # whether to list each conversation's first `top` flows
    assets: str | Path | None = None
    state: Path | None = None  # queried if there is no input


def show(inputs: Inputs | None, options: ShowOptions) -> ShowReport:
    if options.top < 1:
        raise InputError("--top must be at least 1")
    assets, limits = read_assets(options.assets), Limits(options.top, options.top * options.flows)
    selection = Selection.parse(options.host, options.peer, options.port, assets)
    read_options = replace(options.read_options, dropped_columns=UNUSED_COLUMNS)
    get_name = partial(get_display_name, assets, read_owners(read_options.asn))
    if inputs is not None:
        with open_flows(inputs, read_options, assets) as dataset:
            selection = selection.resolve_zones(dataset.zones, dataset.ledger)
            aggregate, flow_count = selection.aggregate(dataset, limits)
        traffic = aggregate.build_traffic(limits, dataset.hostnames, get_name)
        return selection.build_report(traffic, dataset.ledger, flow_count, dataset.period)
    if not options.state:
        raise InputError(NO_INPUT)
    with read_state(options.state) as store:
        query = _StateQuery(store, read_options, assets)
        selection = selection.resolve_zones(load_zones(store), query.ledger)
        stored, hostnames = query.aggregate(selection, limits)
    traffic = stored.build_traffic(limits, hostnames, get_name) if stored else {}
    return selection.build_report(traffic, query.ledger, query.ledger.used, query.period)


class _StateQuery:
    """Who used a name is answered from the aggregates, and anything else from the records."""

    def __init__(self, store: StateStore, options: ReadOptions, assets: Assets) -> None:
        self._store, self._options, self._assets = store, options, assets
        self._span = options.get_time_bounds()
        period, record_count, self._expiry = get_coverage(store, self._span)
        if not period:
            raise InputError(f"{store.directory} holds nothing of that time")
        self.period: Period = period
        self.ledger = Ledger(
            record_count, sources=[Source(str(store.directory), "state", record_count)]
        )

    def aggregate(
        self, selection: Selection, limits: Limits
    ) -> tuple[TrafficAggregate | None, HostnameIndex]:
        query, hostnames = AggregateQuery(self._store, self._span), None
        if selection.domains and not selection.peers:
            hostnames, contacts = query.select_contacts_by_name(selection.domains)
            contacts = selection.assign_groups(
                self._assets.merged(contacts).with_columns(domain=True)
            )
            aggregate = (
                TrafficAggregate.from_contacts(contacts, self.period) if contacts.height else None
            )
            aggregate = aggregate and self._add_first_flows(aggregate, selection, limits)
        else:
            if self._expiry > self.period.start:
                expiry = self.period.clock((self._expiry // 86400 + 1) * 86400)
                self.ledger.warn(
                    f"flows from before {expiry} are gone; only names can be asked for there"
                )
            aggregate = self._aggregate_records(selection, [self._span], limits)
        if not aggregate:
            return None, HostnameIndex()
        # Only the selected flows were read, so a server's other users come from the aggregates.
        servers = aggregate.conversations["dst_ip"].unique().to_list()
        pairs = self._assets.merged(query.select_contacts(pl.col("dst_ip").is_in(servers)))
        pairs = pairs.select("src_ip", "dst_ip").unique()
        aggregate = aggregate.with_users(
            pairs.filter(self._get_local_networks(query).holds(pairs["src_ip"]))
        )
        return aggregate, hostnames or query.index_hostnames(servers)

    def _get_local_networks(self, query: AggregateQuery) -> LocalNetworks:
        if self._options.local:
            return LocalNetworks.given(self._options.local)
        return infer_local_networks(query.sample_conversations())

    def _add_first_flows(
        self, aggregate: TrafficAggregate, selection: Selection, limits: Limits
    ) -> TrafficAggregate:
        active = select_most_active(aggregate.conversations, limits.conversations)
        hours = sorted(set(active["first_seen"] // 3600 * 3600))[
            : _MAX_HOURS_READ * bool(limits.flows)
        ]
        clients = parse_network_option(active["src_ip"].str.replace("%.*", "").unique(), "--host")
        client_selection = replace(selection, hosts=selection.hosts or clients)
        limits = Limits(aggregate.conversations.height, limits.flows)
        detail = hours and self._aggregate_records(
            client_selection, [(hour, hour + 3600) for hour in hours], limits
        )
        if not detail:
            return aggregate
        flows = detail.conversations.select(*CONVERSATION_KEY, "first_flows")
        rows = aggregate.conversations.drop("first_flows").join(
            flows, CONVERSATION_KEY, "left", nulls_equal=True
        )
        return replace(
            aggregate, conversations=rows.with_columns(pl.col("first_flows").fill_null([]))
        )

    def _aggregate_records(
        self, selection: Selection, spans: list[Span], limits: Limits
    ) -> TrafficAggregate | None:
        # A flow to a named peer, or a lookup of a peer, has that peer at neither end.
        is_narrow = not self._assets.aliases and (
            selection.hosts or len(selection.domains) <= len(selection.peers)
        )
        networks = (selection.hosts or selection.peers) if is_narrow else ()
        with load_flows(self._store, spans, self._options, self._assets, networks) as dataset:
            self.ledger.merge_warnings(dataset.ledger)
            if dataset.is_empty:
                return None
            dataset.period, dataset.local = self.period, LocalNetworks(())
            return selection.aggregate(dataset, limits)[0]
