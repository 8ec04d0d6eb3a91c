"""One more pass over a scan's flows, for the conversations and neighbours behind its findings."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import polars as pl

from stoutflow.analysis.conversations import Limits, TrafficAggregate, count_pairs, prepare_flows
from stoutflow.analysis.traffic import HostDetail, Neighbour
from stoutflow.context.identity import HostIdentityMap
from stoutflow.execution.flows import FlowDataset
from stoutflow.flows.aggregates import FlowPartition
from stoutflow.flows.hostnames import HostnameIndex
from stoutflow.flows.networks import parse_network
from stoutflow.flows.selector import apply_selectors, tabulate_selectors
from stoutflow.flows.zones import split_zone
from stoutflow.read.options import ReadOptions
from stoutflow.report.html import detailed_hosts, shown_evidence
from stoutflow.run.scanner import Scanner
from stoutflow.run.selection import SIDES, get_display_name
from stoutflow.triage.result import RankedHost, ScanReport
lazy from stoutflow.state.queries import load_flows
lazy from stoutflow.state.store import StateStore

# With these, 40 hosts with five findings each still make a page that can be mailed.
_LIMITS = Limits(conversations=5, flows=5)
# The nodes that fit into a host's diagram.
_MAX_SUSPECT_PEERS, _MAX_PEERS_PER_FINDING, _MAX_SERVERS, _MAX_CLIENTS, _MAX_SHARERS = 5, 3, 8, 5, 2


def collect_host_details(
    dataset: FlowDataset, report: ScanReport, scanner: Scanner
) -> dict[str, HostDetail]:
    """Map the address of each host and attacker that the HTML report details to its traffic."""
    if not (hosts := detailed_hosts(report)) or dataset.is_empty:
        return {}
    local = report.local
    observations = dataset.zones.qualify(dataset.mac_observations, "address")
    dataset.group_by_host(HostIdentityMap.of(observations, local, scanner.assets.by_address))
    findings = [
        (host.ip, index, finding)
        for host in hosts
        for index, finding in enumerate(shown_evidence(host))
        if finding.selector.servers
    ]
    # The groups are each finding, and then each host as a client and as a server.
    sides = pl.DataFrame({"ip": [host.ip for host in hosts]}).with_columns(
        group=len(findings) + 2 * pl.int_range(pl.len(), dtype=pl.UInt32)
    )
    selectors = tabulate_selectors([finding.selector for _, _, finding in findings])
    domains = [domain for _, _, finding in findings for domain in finding.domains]
    is_suspect = pl.col("dst_ip").is_in(
        [peer for host in hosts for peer in _get_suspect_peers(host)]
    )
    involves_host = pl.any_horizontal(pl.col("src_ip", "dst_ip").is_in(sides["ip"].implode()))
    hostnames, period = dataset.hostnames, report.period

    def aggregate_partition(partition: FlowPartition) -> tuple[TrafficAggregate, pl.DataFrame]:
        flows = prepare_flows(partition, hostnames, domains)
        pairs, flows = count_pairs(flows, local), flows.filter(involves_host)
        groups = [
            apply_selectors(flows.filter("attempt"), selectors),
            flows.join(sides.rename({"ip": "src_ip"}), on="src_ip"),
            flows.join(sides.select(dst_ip="ip", group=pl.col("group") + 1), on="dst_ip"),
        ]
        aggregate = TrafficAggregate.from_flows(pl.concat(groups), pairs, period, _LIMITS)
        return aggregate, pairs.filter(involves_host | is_suspect)

    aggregates, nearby_pairs = zip(
        *dataset.map_partitions("detailing", aggregate_partition), strict=True
    )
    get_name = partial(get_display_name, scanner.assets, scanner.get_owner)
    traffic = TrafficAggregate.merge(aggregates, _LIMITS).build_traffic(
        _LIMITS, hostnames, get_name
    )
    pairs = pl.concat(nearby_pairs).sort(
        "flows", "src_ip", "dst_ip", descending=[True, False, False]
    )
    scores, details = {host.ip: host.score for host in report.hosts}, {}
    for host, first_group in zip(hosts, sides["group"], strict=True):
        clients = pairs.filter(dst_ip=host.ip).select("src_ip", "flows")
        details[host.ip] = HostDetail(
            findings={
                index: traffic[group]
                for group, (ip, index, _) in enumerate(findings)
                if ip == host.ip and group in traffic
            },
            sides={
                side: traffic[group]
                for group, side in enumerate(SIDES, first_group)
                if group in traffic
            },
            servers=_list_servers(host, pairs, scores, hostnames, get_name),
            server_count=len(pairs.filter(src_ip=host.ip)),
            clients=tuple(
                Neighbour(ip, flows, get_name(ip))
                for ip, flows in clients.head(_MAX_CLIENTS).iter_rows()
            ),
            client_count=len(clients),
        )
    return details


def collect_stored_details(
    store: StateStore, report: ScanReport, scanner: Scanner, options: ReadOptions
) -> dict[str, HostDetail]:
    """Call `collect_host_details` on those of a state's records that it needs."""
    addresses = [
        ip
        for host in detailed_hosts(report)
        for ip in (host.ip, *host.other_addresses, *_get_suspect_peers(host))
    ]
    if not (networks := [parse_network(split_zone(address)[0]) for address in addresses]):
        return {}
    options = replace(options, cluster=None, dropped_columns=scanner.unused_columns)
    span = (report.period.start, math.nextafter(report.period.end, math.inf))
    with load_flows(store, [span], options, scanner.assets, networks) as dataset:
        return collect_host_details(dataset, report, scanner)


def _get_suspect_peers(host: RankedHost) -> dict[str, float]:
    """Map the busiest peers of the strongest findings to their scores."""
    peers: dict[str, float] = {}
    for finding in shown_evidence(host):
        for peer in finding.peers[:_MAX_PEERS_PER_FINDING]:
            if len(peers) < _MAX_SUSPECT_PEERS:
                peers.setdefault(peer, finding.score)
    return peers


def _list_servers(
    host: RankedHost,
    pairs: pl.DataFrame,
    scores: dict[str, float],
    hostnames: HostnameIndex,
    get_name: Callable[[str], str | None],
) -> tuple[Neighbour, ...]:
    flow_counts = dict(pairs.filter(src_ip=host.ip).select("dst_ip", "flows").iter_rows())
    suspects = _get_suspect_peers(host)
    # A scan's further targets would displace what else the host does.
    reported = {peer for finding in shown_evidence(host) for peer in finding.peers}
    servers = [*suspects, *(ip for ip in flow_counts if ip not in reported)][:_MAX_SERVERS]
    names = hostnames.get_names((host.ip, ip) for ip in servers)
    other_pairs = pairs.filter("local", pl.col("src_ip") != host.ip)

    def create_neighbour(ip: str) -> Neighbour:
        name = names[host.ip, ip][0] if (host.ip, ip) in names else get_name(ip)
        # The other users of an inbound attack's target say nothing about the attack.
        is_relevant = ip in suspects and host.ip in scores
        sharers = other_pairs.filter(dst_ip=ip)["src_ip"].to_list() if is_relevant else []
        sharers.sort(key=lambda other: -scores.get(other, 0))
        return Neighbour(
            ip,
            flow_counts.get(ip, 0),
            name,
            suspects.get(ip, 0.0),
            tuple(sharers[:_MAX_SHARERS]),
            len(sharers),
        )

    return tuple(map(create_neighbour, servers))
