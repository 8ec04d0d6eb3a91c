"""Which addresses are local: as the user says, or inferred from the traffic."""

import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_interface

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.addresses import (
    IPV4_MAPPED_OFFSET,
    AddressRange,
    AddressRanges,
    convert_addresses_to_integers,
)
from stoutflow.flows.direction import is_group_address
from stoutflow.flows.encoding import decode_text, map_distinct, map_text

PRIVATE = (
    *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "169.254.0.0/16"),
    *("127.0.0.0/8", "fc00::/7", "fe80::/10", "::1/128"),
)
_PRIVATE = tuple(map(ipaddress.ip_network, PRIVATE))
# The sizes of network tried, widest first: a site, a subnet, one server.
_PREFIX_LENGTHS = {4: (16, 24, 32), 6: (48, 64)}
_MIN_CONNECTION_COUNT = 100

Network = IPv4Network | IPv6Network


def parse_network(text: str) -> Network:
    try:
        interface = ip_interface(text)
    except ValueError:
        raise ValueError("is not an address or network, such as 10.0.0.5 or 10.0.0.0/24") from None
    if int(interface.ip) != int(interface.network.network_address):
        raise ValueError(
            f"is ambiguous: write {interface.ip} for the address, or {interface.network} for"
            " its network"
        )
    return unmap_ipv4(interface.network)


def unmap_ipv4(network: Network) -> Network:
    """Convert IPv4-mapped IPv6 to IPv4, which is how flows hold it."""
    if isinstance(network, IPv6Network) and (first := network.network_address.ipv4_mapped):
        return IPv4Network((first, network.prefixlen - 96))
    return network


def parse_network_option(texts: Iterable[str], option: str) -> tuple[Network, ...]:
    """Parse a repeatable option, whose values may also be lists with commas."""
    networks = []
    for text in filter(None, (texts if isinstance(texts, str) else ",".join(texts)).split(",")):
        try:
            networks.append(parse_network(text.strip()))
        except ValueError as error:
            raise InputError(f"{option} {text!r} {error}") from None
    return tuple(networks)


def is_in_networks(addresses: pl.Series, networks: Iterable[Network]) -> pl.Series:
    """Return whether each canonical address is in any of the networks."""
    return (
        networks if isinstance(networks, AddressRanges) else _get_address_ranges(*networks)
    ).contains(addresses)


@lru_cache(16)
def _get_address_ranges(*networks: Network) -> AddressRanges:
    return AddressRanges.of(map(AddressRange.of, networks))


def is_private(addresses: pl.Series) -> pl.Series:
    return is_in_networks(addresses, _PRIVATE)


@dataclass(frozen=True)
class LocalNetworks:
    """The networks whose hosts are monitored."""

    networks: tuple[Network, ...]
    inferred: bool = False

    @classmethod
    def given(cls, texts: Iterable[str]) -> LocalNetworks:
        return cls(parse_network_option(texts, "--local"))

    @classmethod
    def infer(cls, pairs: pl.DataFrame, flags: pl.DataFrame | None = None) -> LocalNetworks:
        """Private ranges, what the exporter `flags`, and prefixes at one end of most other flows.

        Each of the `pairs` may stand for several `flows`, and be of `single_packet` packets.
        """
        defaults = {"flows": 1, "single_packet": False}
        pairs = pairs.with_columns(**{k: v for k, v in defaults.items() if k not in pairs})
        src, dst = pl.col("src_ip"), pl.col("dst_ip")
        unicast = ~is_group_address(src) & ~is_group_address(dst) & ~src.is_in(["0.0.0.0", "::"])
        pairs = pairs.filter(unicast)
        if flags is None and (is_private(pairs["src_ip"]) | is_private(pairs["dst_ip"])).all():
            return cls(_PRIVATE, inferred=True)
        flagged = [] if flags is None else _find_flagged_networks(flags)
        networks = [*_PRIVATE, *flagged]
        # Anyone can spoof single packets by the million, so connections take precedence.
        connections = pairs.filter(~pl.col("single_packet"))
        evidence_sets = (
            [connections, pairs] if connections["flows"].sum() >= _MIN_CONNECTION_COUNT else [pairs]
        )
        for version in {4, 6} - {network.version for network in flagged}:
            for evidence in evidence_sets:
                networks += _find_dominant_prefixes(
                    evidence, version, networks, evidence is not evidence_sets[0]
                )
        return cls(tuple(networks), inferred=True)

    def holds(self, addresses: pl.Series) -> pl.Series:
        return is_in_networks(addresses, self.networks)

    def names(self) -> tuple[str, ...]:
        """For display: inferred networks name the private ranges as one."""
        if not self.inferred:
            return tuple(map(str, self.networks))
        return (*map(str, self.networks[len(PRIVATE) :]), "private ranges")


def infer_local_networks(rows: pl.DataFrame) -> LocalNetworks:
    """Infer them from rows of `src_ip`, `dst_ip`, `single_packet`, the local flags and `count`."""
    flags = None
    if rows["src_local"].any() or rows["dst_local"].any():
        ends = (rows.select(address=f"{end}_ip", local=f"{end}_local") for end in ("src", "dst"))
        flags = decode_text(pl.concat(ends).drop_nulls().unique())
    pairs = rows.group_by("src_ip", "dst_ip", "single_packet").agg(flows=pl.sum("count"))
    return LocalNetworks.infer(pairs, flags)


def _find_flagged_networks(flags: pl.DataFrame) -> list[Network]:
    """Return the public addresses flagged local, each with its subnet unless that is mixed.

    An exporter that was not told its networks flags none, or only the private ones.
    """
    address = pl.col("address")
    flags = flags.with_columns(address.str.replace("%.*", ""))
    flags = flags.filter(~is_group_address(address), ~address.is_in(["0.0.0.0", "::"]))
    local = flags.filter("local", ~is_private(flags["address"]))["address"].unique()
    if local.is_empty():
        return []
    external = flags.filter(~pl.col("local"), ~address.is_in(local.implode()))["address"]

    def get_subnet(ip: str) -> Network:
        return ipaddress.ip_network((ip, 64 if ":" in ip else 24), strict=False)

    subnets = set(map(get_subnet, local))
    mixed = set(map(get_subnet, external.filter(is_in_networks(external, subnets))))
    networks = [*(subnets - mixed), *map(parse_network, local.filter(is_in_networks(local, mixed)))]
    return [
        *ipaddress.collapse_addresses(n for n in networks if isinstance(n, IPv4Network)),
        *ipaddress.collapse_addresses(n for n in networks if isinstance(n, IPv6Network)),
    ]


def _find_dominant_prefixes(
    pairs: pl.DataFrame, version: int, known: list[Network], must_start_flows: bool
) -> list[Network]:
    """Return the prefixes of one IP version that give most of its flows a local end."""

    def drop_networks(rows: pl.DataFrame, networks: list[Network]) -> pl.DataFrame:
        return rows.filter(
            ~is_in_networks(rows["src_ip"], networks) & ~is_in_networks(rows["dst_ip"], networks)
        )

    is_ipv6 = map_text(pl.col("src_ip"), lambda text: text.str.contains(":"), pl.Boolean())
    family = pairs.filter(is_ipv6 == (version == 6))
    remaining, networks = drop_networks(family, known), list[Network]()
    # A few outlying flows, such as spoofed ones, make no network. IPv6 hosts have public addresses
    # beside their private ones, so there the private traffic is no measure.
    min_flow_count = (remaining if version == 6 and not must_start_flows else family)[
        "flows"
    ].sum() / 100
    while (remaining_count := remaining["flows"].sum()) > min_flow_count:
        # Where most flows already have a local end, a prefix that only answers is a server's.
        clients_only = must_start_flows or remaining_count < pairs["flows"].sum() / 2
        if (network := _find_dominant_prefix(remaining, version, clients_only)) is None:
            break
        networks.append(network)
        remaining = drop_networks(remaining, [network])
    return networks


def _find_dominant_prefix(
    pairs: pl.DataFrame, version: int, must_start_flows: bool
) -> Network | None:
    """Return the narrowest network at one end of most flows."""
    ends = pl.DataFrame(
        {
            name: map_distinct(pairs[name], convert_addresses_to_integers)
            for name in ("src_ip", "dst_ip")
        }
    )
    bounds = [pl.lit(end, pl.UInt128) for end in (0, 2**127)]
    best, min_flow_count = None, pairs["flows"].sum() / 2
    for length in _PREFIX_LENGTHS[version]:
        size = 2 ** ((32 if version == 4 else 128) - length)
        blocks = ends.select(pl.all() // pl.lit(size, pl.UInt128)).with_columns(pairs["flows"])
        answering = blocks.filter(pl.col("src_ip") != pl.col("dst_ip"))
        counts = pl.concat(
            [
                blocks.select("flows", block="src_ip", starts="flows"),
                answering.select("flows", block="dst_ip", starts=pl.col("flows") * 0),
            ]
        )
        ranked = counts.group_by("block").agg(pl.sum("flows"), pl.sum("starts"))
        ranked = ranked.filter(
            pl.col("flows") > min_flow_count,
            (pl.col("starts") > 0) | (not must_start_flows),
            (pl.col("block") * pl.lit(size, pl.UInt128)).is_between(bounds[0], bounds[1]),
        )
        if ranked.is_empty():
            break
        block, flows, _ = ranked.sort("flows", "starts", "block").row(-1)
        first = block * size
        # A narrower one must lie within it, or it would be the other end's.
        bounds = [pl.lit(end, pl.UInt128) for end in (first, first + size - 1)]
        address = (
            ipaddress.IPv4Address(first - IPV4_MAPPED_OFFSET)
            if version == 4
            else ipaddress.IPv6Address(first)
        )
        # Narrow further only where that loses next to nothing.
        best, min_flow_count = parse_network(f"{address}/{length}"), 0.999 * flows
    return best
