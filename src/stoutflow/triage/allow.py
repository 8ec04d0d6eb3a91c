"""The allow file: known noise, hidden when the report is made and counted rule by rule."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path

import polars as pl

from stoutflow.context.rules import RuleLine, one_of, parse_domain, read_rules
from stoutflow.flows.addresses import normalize_addresses
from stoutflow.flows.hostnames import is_under_domains
from stoutflow.flows.networks import Network, parse_network
from stoutflow.flows.services import PROTOCOLS, PortRange, parse_ports
from stoutflow.flows.zones import parse_zone_name, split_zone, strip_zone
from stoutflow.signals import get_signal_classes
from stoutflow.signals.core.finding import Finding
from stoutflow.triage.result import Hidden

KEYS = ("host", "peer", "port", "proto", "signal", "name", "zone", "until")
EITHER_END = "address"  # the key of a bare address or network


@dataclass(frozen=True)
class AllowRule:
    """Traffic that meets every condition given. An empty condition is met by anything."""

    text: str
    reason: str = ""
    either_end: tuple[Network, ...] = ()
    hosts: tuple[Network, ...] = ()
    peers: tuple[Network, ...] = ()
    ports: tuple[PortRange, ...] = ()
    signals: tuple[str, ...] = ()
    protos: tuple[str, ...] = ()
    domains: tuple[str, ...] = ()
    until: datetime | None = None  # by the clock, whatever the times of the log
    zones: tuple[str, ...] = ()

    def covers_zone(self, zone: str | None) -> bool:
        return not self.zones or zone in self.zones

    def covers_names(self, names: Sequence[str]) -> bool:
        """Every name of the peer must be allowed: one harmless name vouches for no other."""
        return not self.domains or (
            bool(names) and all(is_under_domains(n, self.domains) for n in names)
        )

    def covers_signal(self, signal: str) -> bool:
        """A rule about one habit also covers the signal that sums a channel's habits up."""
        return not self.signals or not {signal, *get_signal_classes()[signal].subsumes}.isdisjoint(
            self.signals
        )

    def covered_ports(self, evidence: Finding) -> set[int | None]:
        """Those of the evidence's ports that this rule allows; None stands in for no port."""
        if self.protos and evidence.proto not in self.protos:
            return set()
        if not self.ports:
            return set(evidence.ports or [None])
        return {
            port
            for port in evidence.ports
            if any(ports.holds(evidence.proto, port) for ports in self.ports)
        }


class AllowList:
    """A set of allow rules. With none, it hides nothing."""

    def __init__(self, rules: Iterable[AllowRule] = ()) -> None:
        self.rules = tuple(rules)
        self._by_either_end = _NetworkIndex(rule.either_end for rule in self.rules)
        self._by_host = _NetworkIndex(rule.hosts for rule in self.rules)
        self._by_peer = _NetworkIndex(rule.peers + rule.either_end for rule in self.rules)
        self._expiring = [(n, rule.until) for n, rule in enumerate(self.rules) if rule.until]
        self._any_host = {n for n, rule in enumerate(self.rules) if not rule.hosts}
        self._any_peer = {
            n for n, rule in enumerate(self.rules) if not (rule.peers or rule.either_end)
        }

    def apply(
        self, evidence: Mapping[str, Sequence[Finding]], only_zone: str | None = None
    ) -> tuple[dict[str, list[Finding]], tuple[Hidden, ...]]:
        """Each host's remaining evidence, and how many pieces each rule had a part in hiding.

        `only_zone` is the zone of unqualified addresses.
        """
        hid: dict[int, set[tuple[str, str]]] = defaultdict(set)
        expired = self._expired()
        kept: dict[str, list[Finding]] = {host: [] for host in evidence}
        for host, pieces in evidence.items():
            for piece in pieces:
                hiders = self._hiders(host, piece, expired, only_zone)
                for rule in hiders:
                    hid[rule].add((host, piece.id))
                if not hiders:
                    kept[host].append(piece)
        hidden = (
            Hidden(rule.text, rule.reason, len(hid[n]), n in expired)
            for n, rule in enumerate(self.rules)
        )
        return kept, tuple(hidden)

    def trusts(self, ip: str, only_zone: str | None = None) -> bool:
        """Whether the host is on the graph method's trusted list: allowed whatever its peer."""
        rules = (self.rules[n] for n in self._whatever_the_peer(ip) - self._expired())
        rules = (rule for rule in rules if rule.covers_zone(split_zone(ip)[1] or only_zone))
        narrowed = (r.ports or r.protos or r.domains for r in rules if r.covers_signal("graph"))
        return not all(narrowed)

    def _expired(self) -> set[int]:
        now = datetime.now(UTC)
        return {n for n, until in self._expiring if until <= now}

    def _whatever_the_peer(self, host: str) -> set[int]:
        named = self._by_host.find(host) & self._any_peer
        return self._by_either_end.find(host) | named | (self._any_host & self._any_peer)

    def _hiders(
        self, host: str, piece: Finding, expired: set[int], only_zone: str | None
    ) -> set[int]:
        """The rules that together cover every port of every peer; none if anything is left.

        A finding does not say which peer had which port, so every combination must be allowed.
        """
        general, on_host = self._whatever_the_peer(host), self._by_host.find(host)
        port_count = len(set(piece.ports)) or 1
        hiders: set[int] = set()
        checked: set[object] = set()  # a scan's peers mostly meet the same rules
        for peer in piece.peers or [""]:
            on_peer, names = self._by_peer.find(peer) if peer else (), piece.names.get(peer, ())
            specific = frozenset(n for n in on_peer if n in on_host or n in self._any_host)
            zone = split_zone(host)[1] or split_zone(peer)[1] or only_zone
            if (specific, names, zone) in checked:
                continue
            checked.add((specific, names, zone))
            covered = {
                n: self.rules[n].covered_ports(piece)
                for n in (general | specific) - expired
                if self.rules[n].covers_signal(piece.signal)
                and self.rules[n].covers_zone(zone)
                and any(map(self.rules[n].covers_names, (piece.domains, names)))
            }
            if len(set().union(*covered.values())) < port_count:
                return set()
            hiders.update(n for n, ports in covered.items() if ports)
        return hiders


def read_allow(path: Path) -> AllowList:
    """The rules of an allow file. One bad line stops the reading: it might hide too much."""
    return AllowList(map(_rule, read_rules(path, KEYS, bare=EITHER_END)))


def _rule(line: RuleLine) -> AllowRule:
    rule = AllowRule(
        line.text,
        line.reason,
        either_end=line.values(EITHER_END, parse_network),
        hosts=line.values("host", parse_network),
        peers=line.values("peer", parse_network),
        ports=line.values("port", parse_ports),
        signals=line.values("signal", one_of(get_signal_classes())),
        protos=line.values("proto", one_of(PROTOCOLS)),
        domains=line.values("name", _name),
        until=line.moment("until", None),
        zones=line.values("zone", parse_zone_name),
    )
    if line.fields.keys() == {"until"}:
        raise line.error("until= alone would hide everything: add what the rule is about")
    if rule.either_end and (rule.hosts or rule.peers):
        raise line.error("for a pair, name both ends: host=ADDRESS peer=ADDRESS")
    if len({ports.proto is None for ports in rule.ports}) > 1:
        raise line.error("give every port its protocol, or none: port=udp/53,udp/123")
    return rule


def _name(text: str) -> str:
    """A proxy can be asked for an address, which then stands in the place of a name."""
    return normalize_addresses(pl.Series([text]))[0] or parse_domain(text)


class _NetworkIndex:
    """Finds the rules that name an address, with one look-up for each prefix length in use."""

    def __init__(self, networks_by_rule: Iterable[Iterable[Network]]) -> None:
        self._tables: dict[tuple[int, int], dict[int, set[int]]] = defaultdict(dict)
        for number, networks in enumerate(networks_by_rule):
            for network in networks:
                table = self._tables[network.version, int(network.netmask)]
                table.setdefault(int(network.network_address), set()).add(number)

    def find(self, ip: str) -> set[int]:
        found: set[int] = set()
        if self._tables:
            address = ip_address(strip_zone(ip))
            for (version, mask), table in self._tables.items():
                if version == address.version:
                    found.update(table.get(int(address) & mask, ()))
        return found
