"""Which flows `show` selects."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from ipaddress import ip_network

import polars as pl

from stoutflow.analysis.conversations import Limits, TrafficAggregate, count_pairs, prepare_flows
from stoutflow.analysis.traffic import ShowReport, Traffic
from stoutflow.context.assets import Assets
from stoutflow.context.owners import GetOwner
from stoutflow.context.rules import parse_domain
from stoutflow.errors import InputError
from stoutflow.execution.flows import FlowDataset
from stoutflow.flows.addresses import normalize_addresses
from stoutflow.flows.aggregates import FlowPartition
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.networks import Network, is_in_networks, is_private, parse_network
from stoutflow.flows.period import Period
from stoutflow.flows.schema import DESCRIPTIONS, LABELS
from stoutflow.flows.services import PortRange, parse_ports
from stoutflow.flows.zones import ZoneMap, get_zone, split_zone

OptionValues = str | int | Sequence[str | int] | None
UNUSED_COLUMNS = (*LABELS, *DESCRIPTIONS)
SIDES = ("as_client", "as_server")
_DOMAIN_PATTERN = re.compile(r"^[^:/%]*[^\d.:/%][^:/]*$")


@dataclass(frozen=True)
class Selection:
    """Flows between any of `hosts` and any of `peers`, to any of `ports`. Empty matches any."""

    hosts: tuple[Network, ...]
    peers: tuple[Network, ...]
    domains: tuple[str, ...]  # further peers, by the names that the flows used or looked up
    ports: tuple[PortRange, ...]
    description: str
    # If all hosts or peers were given as ADDRESS%ZONE, those zones. Empty matches any.
    host_zones: frozenset[str] = frozenset()
    peer_zones: frozenset[str] = frozenset()

    @classmethod
    def parse(
        cls, host: OptionValues, peer: OptionValues, port: OptionValues, assets: Assets
    ) -> Selection:
        texts = {
            "host": _split_values(host),
            "peer": _split_values(peer),
            "port": _split_values(port),
        }
        if not any(texts.values()):
            raise InputError("say what to show: --host IP, --peer IP or --port N")
        names = list(filter(_DOMAIN_PATTERN.search, texts["peer"]))
        peers = _parse_values(
            "peer", [text for text in texts["peer"] if text not in names], _parse_address
        )
        # A proxy can be asked for an address, which is then the flow's name.
        requested = (str(peer.network_address) for peer in peers if peer.num_addresses == 1)
        return cls(
            _add_primary_addresses(_parse_values("host", texts["host"], _parse_address), assets),
            _add_primary_addresses(peers, assets),
            (*_parse_values("peer", names, parse_domain), *requested),
            _parse_values("port", texts["port"], parse_ports),
            " and ".join(f"{name} {', '.join(values)}" for name, values in texts.items() if values),
            _list_zones(texts["host"]),
            _list_zones(texts["peer"]),
        )

    def resolve_zones(self, zones: ZoneMap, ledger: Ledger) -> Selection:
        """Refuse unknown zones, and drop the conditions if addresses are not qualified."""
        names = sorted(filter(None, zones.names))
        unknown = ", ".join(sorted((self.host_zones | self.peer_zones) - zones.names))
        if unknown and names:
            raise InputError(f"the input has no zone {unknown}; it has {', '.join(names)}")
        # After an IPv6 address, it is more likely an interface's name.
        if unknown and any(network.version == 4 for network in (*self.hosts, *self.peers)):
            ledger.warn(f"the input has no zones, so {unknown} is ignored: give --zone NAME=PATH")
        if len(zones.names) > 1:
            return self
        return replace(self, host_zones=frozenset(), peer_zones=frozenset())

    def assign_groups(self, flows: pl.DataFrame) -> pl.DataFrame:
        """Select flows. `group` is the index in SIDES of the hosts, or else of the peers."""
        if self.ports:
            flows = flows.filter(pl.any_horizontal(map(_matches_ports, self.ports)))
        any_host, any_peer = not self.hosts, not (self.peers or self.domains)

        def matches(
            networks: Sequence[Network], zones: frozenset[str], matches_any: bool, end: str
        ) -> pl.Expr:
            is_match = pl.lit(True if matches_any else is_in_networks(flows[end], networks))
            if not zones:
                return is_match
            return is_match & get_zone(pl.col(end)).is_in(sorted(zones)).fill_null(
                pl.lit(~is_private(flows[end]))
            )

        is_host = partial(matches, self.hosts, self.host_zones, any_host)
        is_peer = partial(matches, self.peers, self.peer_zones, any_peer)
        is_outbound = is_host("src_ip") & (is_peer("dst_ip") | pl.col("domain").is_not_null())
        is_inbound = is_host("dst_ip") & is_peer("src_ip")
        # A flow inside a selected network is listed once: hosts as clients, peers as servers.
        index = 0 if self.hosts or any_peer else 1
        group = pl.when(is_outbound).then(index).when(is_inbound).then(1 - index)
        return flows.with_columns(group=group).drop_nulls("group")

    def aggregate(self, dataset: FlowDataset, limits: Limits) -> tuple[TrafficAggregate, int]:
        """Aggregate the selected flows, and count all flows."""
        hostnames, local, period, flow_counts = dataset.hostnames, dataset.local, dataset.period, []

        def aggregate_partition(partition: FlowPartition) -> TrafficAggregate:
            flows = prepare_flows(partition, hostnames, self.domains)
            flow_counts.append(len(partition.flows))
            return TrafficAggregate.from_flows(
                self.assign_groups(flows), count_pairs(flows, local), period, limits
            )

        merged = TrafficAggregate.merge(
            dataset.map_partitions("selecting", aggregate_partition), limits
        )
        return merged, sum(flow_counts)

    def build_report(
        self, traffic: Mapping[int, Traffic], ledger: Ledger, flow_count: int, period: Period
    ) -> ShowReport:
        if self.hosts or self.peers or self.domains:
            order = (0, 1) if self.hosts else (1, 0)
            sides = {SIDES[group]: traffic[group] for group in order if group in traffic}
        else:
            sides = {"all": traffic[0]} if traffic else {}
        return ShowReport(self.description, sides, ledger, flow_count, period)


def get_display_name(assets: Assets, get_owner: GetOwner, ip: str) -> str | None:
    return assets.get_asset(ip).name or get_owner(ip)


def _list_zones(texts: Sequence[str]) -> frozenset[str]:
    """Return the zones of `texts`, or none if a private address or network lacks one."""
    pairs = [split_zone(text.strip("[]")) for text in texts]
    bare = pl.Series([text.partition("/")[0] for text, zone in pairs if not zone], dtype=pl.String)
    if is_private(normalize_addresses(bare).drop_nulls().cast(pl.String)).any():
        return frozenset()
    return frozenset(zone for _, zone in pairs if zone)


def _split_values(values: OptionValues) -> list[str]:
    items = [values] if isinstance(values, str | int) else values or ()
    return [text.strip() for item in items for text in str(item).split(",")]


def _parse_values[Value](
    option: str, texts: list[str], parse: Callable[[str], Value]
) -> tuple[Value, ...]:
    values = []
    for text in texts:
        try:
            values.append(parse(text))
        except ValueError as error:
            raise InputError(f"--{option} {text!r} {error}") from None
    return tuple(values)


def _parse_address(text: str) -> Network:
    """Parse a network, or an address as logs write it: in brackets, scoped or IPv4-mapped."""
    text = text if text.startswith("[") else split_zone(text)[0]
    return parse_network(text if "/" in text else normalize_addresses(pl.Series([text]))[0] or text)


def _add_primary_addresses(networks: tuple[Network, ...], assets: Assets) -> tuple[Network, ...]:
    """A machine's flows have its first address, whichever of its addresses was selected."""
    primaries = (
        ip_network(primary)
        for alias, primary in assets.aliases.items()
        if any(ip_network(alias).network_address in network for network in networks)
    )
    return (*networks, *primaries)


def _matches_ports(ports: PortRange) -> pl.Expr:
    is_in_range = pl.col("dst_port").is_between(ports.low, ports.high)
    return is_in_range & (pl.col("proto") == ports.proto) if ports.proto else is_in_range
