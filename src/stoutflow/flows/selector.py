"""The flows of a finding, and their forms as packet filters, rule conditions and commands."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import polars as pl

from stoutflow.flows.addresses import get_subnet
from stoutflow.flows.bpf import Framing, PacketFilter
from stoutflow.flows.hostnames import UNNAMED_SERVER, list_name_suffixes
from stoutflow.flows.services import PROTOCOLS
from stoutflow.flows.zones import split_zone, strip_zones

# Longer lists of a sweep's ports or targets are useless, since they change daily.
MAX_LISTED_ITEMS = 12
# Limits for other findings' servers. Above the second, they are treated as a sweep's.
_MAX_LISTED_SERVERS, _MAX_RULE_SERVERS = 64, 1000


@dataclass(frozen=True)
class Selector:
    """Flows from `host` to any of `peers` on any of `ports`. An empty tuple matches any."""

    host: str
    peers: tuple[str, ...] = ()  # busiest first; may be thousands
    proto: str | None = None
    ports: tuple[int, ...] = ()  # of the servers, busiest first
    domains: tuple[str, ...] = ()  # if set, only flows to these names or their subdomains
    via: tuple[str, ...] = ()  # proxies or resolvers on the path, which are not peers
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # all addresses of a host
    portless: bool = False  # some flows have no port, as with ICMP
    framing: Framing = field(default_factory=Framing)
    roving: bool = False  # the targets change daily, as in a sweep

    @property
    def servers(self) -> tuple[str, ...]:
        """The packets' destination addresses."""
        return (*self.peers, *self.via)

    @property
    def logged_via(self) -> tuple[str, ...]:
        """`via` for display, without the placeholder for an unknown resolver or proxy."""
        return tuple(server for server in self.via if server != UNNAMED_SERVER)

    @property
    def zones(self) -> tuple[str, ...]:
        """The host's zone, or else the servers' zones if every server has one."""
        if zone := split_zone(self.host)[1]:
            return (zone,)
        zones = {split_zone(server)[1] or "" for server in self.servers}
        return () if self.domains or "" in zones else tuple(sorted(zones))

    def covers(self, other: Selector) -> bool:
        """Whether this selector matches every flow of `other`."""
        covers_domains = (
            set(self.domains).issuperset(other.domains) if self.domains else not other.via
        )
        return (
            covers_domains
            and (not self.domains or bool(other.domains))
            and set(self.servers).issuperset(other.servers)
            and set(self.ports).issuperset(other.ports)
            and self.proto in (None, other.proto)
        )

    def merge_with(self, other: Selector) -> Selector:
        """Return the union with `other`, or self if only one of them has `domains`."""
        if bool(self.domains) != bool(other.domains):
            return self
        values_by_key: dict[str, Any] = {
            name: tuple(dict.fromkeys([*getattr(self, name), *getattr(other, name)]))
            for name in ("peers", "ports", "domains", "via")
        }
        proto = self.proto if self.proto == other.proto else None
        return replace(self, **values_by_key, proto=proto, portless=self.portless or other.portless)

    @cached_property
    def networks(self) -> tuple[str, ...]:
        """The servers, or else their subnets, if few enough to list; otherwise empty."""
        if len(self.servers) <= (MAX_LISTED_ITEMS if self.roving else _MAX_LISTED_SERVERS):
            return self.servers
        for wide in (False, True):
            if len(subnets := self.blocks(wide)) <= MAX_LISTED_ITEMS:
                return subnets
        return ()

    def blocks(self, wide: bool = False) -> tuple[str, ...]:
        peers = pl.lit(pl.Series(strip_zones(self.servers), dtype=pl.String))
        return tuple(pl.select(get_subnet(peers, wide).unique().sort()).to_series())

    def format_bpf(self) -> str:
        """Format a capture filter, as for tcpdump or tshark -f."""
        servers = () if UNNAMED_SERVER in self.via else self.networks
        hosts, peers = (self._expand_aliases(addresses) for addresses in ([self.host], servers))
        ports = self._get_listed_ports()
        return str(PacketFilter(hosts, peers, self.proto, ports, self.portless, self.framing))

    def format_allow_conditions(self) -> str:
        """Format allowlist conditions. A site is matched by name, since its addresses change."""
        is_named = self.domains and (len(self.domains) <= MAX_LISTED_ITEMS or not self.roving)
        return _format_conditions(
            host=_list_bare([self.host]),
            name=self.domains if is_named else (),
            peer=() if is_named else _list_bare(self._get_rule_peers()),
            **self._get_service_conditions(),
            zone=self.zones,
        )

    def format_label_conditions(self, first_seen: float, last_seen: float) -> str:
        hosts, peers = (
            self._expand_aliases([self.host]),
            self._expand_aliases(self._get_rule_peers()),
        )
        since, until = (
            [format_rule_time(math.floor(seconds))] for seconds in (first_seen, last_seen + 1)
        )
        return _format_conditions(
            host=hosts, peer=peers, **self._get_service_conditions(), since=since, until=until
        )

    def show_command(self) -> str:
        arguments = {
            "host": self.aliases.get(self.host, [self.host]),  # `show` accepts a zone here
            "peer": self._expand_aliases(self.networks),
        }
        if 0 < len(self.domains) <= MAX_LISTED_ITEMS:
            arguments["peer"] = list(self.domains)
        arguments["port"] = self._get_service_conditions().get("port", [])
        options = (f"--{name} {','.join(values)}" for name, values in arguments.items() if values)
        return f"stoutflow show INPUT {' '.join(options)}"

    def _get_rule_peers(self) -> tuple[str, ...]:
        """List all fixed servers, since a wider rule would hide or label other channels."""
        return (
            self.networks if self.roving or len(self.servers) > _MAX_RULE_SERVERS else self.servers
        )

    def _expand_aliases(self, addresses: Sequence[str]) -> list[str]:
        return _list_bare(address for ip in addresses for address in self.aliases.get(ip, (ip,)))

    def _get_listed_ports(self) -> tuple[int, ...]:
        return self.ports if len(self.ports) <= MAX_LISTED_ITEMS else ()

    def _get_service_conditions(self) -> dict[str, list[str]]:
        if ports := self._get_listed_ports():
            proto = f"{self.proto}/" if self.proto in ("tcp", "udp", "sctp") else ""
            return {"port": [f"{proto}{port}" for port in ports]}
        return {"proto": [self.proto]} if self.proto in PROTOCOLS else {}


def apply_selectors(rows: pl.DataFrame, selectors: pl.DataFrame) -> pl.DataFrame:
    """The flows or channels of each selector, with its `group`. See `tabulate_selectors`.

    A selector with domains takes the rows whose `domain` lies under one of them.
    """
    pairs = selectors.select("group", "src_ip", dst_ip="servers", only="proto").explode("dst_ip")
    ports = selectors.select("group", dst_port="ports", chosen=True).explode("dst_port")
    found = rows.join(pairs, on=["src_ip", "dst_ip"])
    found = found.join(ports, on=["group", "dst_port"], how="left")
    same_proto = pl.col("only").is_null() | (pl.col("proto") == pl.col("only"))
    same_port = pl.col("chosen") | pl.col("dst_port").is_null()
    found = found.filter(same_proto, same_port).drop("only", "chosen")
    wanted = selectors.select("group", wanted="domains").explode("wanted").drop_nulls()
    if wanted.is_empty():
        return found
    by_address = found.join(wanted, on="group", how="anti")
    tails = list_name_suffixes(found["domain"]).join(wanted, left_on="tail", right_on="wanted")
    by_name = found.join(tails, left_on=["group", "domain"], right_on=["group", "name"], how="semi")
    return pl.concat([by_address, by_name])


def tabulate_selectors(selectors: Sequence[Selector]) -> pl.DataFrame:
    """One row a selector, numbered by `group`."""
    text, texts = pl.String(), pl.List(pl.String)
    schema = {"src_ip": text, "servers": texts, "proto": text, "ports": pl.List(pl.UInt16)}
    rows = [(s.host, list(s.servers), s.proto, list(s.ports), list(s.domains)) for s in selectors]
    return pl.DataFrame(rows, schema | {"domains": texts}, orient="row").with_row_index("group")


def _list_bare(addresses: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(strip_zones(addresses)))


def _format_conditions(**values_by_key: Sequence[str]) -> str:
    return " ".join(f"{key}={','.join(values)}" for key, values in values_by_key.items() if values)


def format_rule_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}Z"
