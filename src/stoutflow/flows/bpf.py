"""Packet filters in libpcap syntax, as short as the input's encapsulation allows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from ipaddress import ip_network

_KEYWORDS = {"tcp": "tcp", "udp": "udp", "sctp": "sctp", "icmp": "(icmp or icmp6)"}
_PROTOCOL_NUMBERS = {"tcp": (6,), "udp": (17,), "sctp": (132,), "icmp": (1, 58)}
_PORT_PROTOCOLS = ("tcp", "udp", "sctp")
_EXTENSION_HEADERS = {4: (51,), 6: (0, 43, 44, 51, 60)}
# Byte offsets in an IP header, by version.
_PROTOCOL_OFFSET, _ADDRESS_OFFSETS = {4: 9, 6: 6}, {4: (12, 16), 6: (8, 24)}
_HEADER_BYTES = {4: 20, 6: 40}
_MAX_OFFSET_COUNT = 16


@dataclass(frozen=True)
class PacketFilter:
    """Packets between any of `hosts` and any of `peers`, on any of `ports`. Empty means any."""

    hosts: Sequence[str]
    peers: Sequence[str]
    proto: str | None
    ports: Sequence[int]
    portless: bool  # also match protocols that have no ports
    framing: Framing

    def __str__(self) -> str:
        text = plain = self._format_keywords()
        if self.framing.wrapped:
            # Most tunnels have no keyword, and the keywords that exist shift all later offsets.
            positions = sorted(self.framing.places)[:_MAX_OFFSET_COUNT]
            inner = filter(None, (self._format_at_offset(*position) for position in positions))
            return " or ".join(f"({term})" for term in (plain, *inner))
        for _ in range(self.framing.tags):
            text = f"({plain}) or (vlan and ({text}))"
        return text

    def _format_keywords(self) -> str:
        endpoints = [
            _join_or(f"{'net' if '/' in address else 'host'} {address}" for address in addresses)
            for addresses in (self.hosts, self.peers)
        ]
        ports = _join_or(f"port {port}" for port in self.ports)
        service = _join_and([_KEYWORDS.get(self.proto or "", ""), ports])
        # Keywords match neither ports in later fragments nor protocols after extension headers.
        others = [f"not ({' or '.join(_PORT_PROTOCOLS)})"] if self.portless and self.ports else []
        for version in sorted({6 if ":" in ip else 4 for ip in (*self.hosts, *self.peers)}):
            others += self._format_unparsed("ip" if version == 4 else "ip6", 0, version)
        if service and others:
            service = _join_or([f"({service})", *others])
        return _join_and([*endpoints, service])

    def _format_unparsed(self, layer: str, offset: int, version: int) -> list[str]:
        terms = []
        if self.framing.fragments and version == 4 and self.ports:
            terms.append(f"{layer}[{offset + 6}:2] & 0x1fff != 0")
        if self.framing.extensions:
            protocol = f"{layer}[{offset + _PROTOCOL_OFFSET[version]}]"
            terms += (f"{protocol} = {number}" for number in _EXTENSION_HEADERS[version])
        return terms

    def _format_at_offset(self, offset: int, version: int) -> str:
        """Match an IP header at `offset`. Return "" if the addresses are of another `version`."""
        endpoints = [
            _join_or(
                _format_address(address, offset + field, version)
                for address in addresses
                for field in _ADDRESS_OFFSETS[version]
            )
            for addresses in (self.hosts, self.peers)
            if addresses
        ]
        if not all(endpoints):
            return ""
        protocol = f"link[{offset + _PROTOCOL_OFFSET[version]}]"
        length = f"(link[{offset}] & 15) * 4" if version == 4 else _HEADER_BYTES[6]
        ports = (f"link[{length} + {offset + n}:2] = {p}" for p in self.ports for n in (0, 2))
        numbers = _join_or(f"{protocol} = {n}" for n in _PROTOCOL_NUMBERS.get(self.proto or "", ()))
        service = _join_and([numbers, _join_or(ports)])
        others = self._format_unparsed("link", offset, version)
        if self.portless and self.ports:
            terms = (f"{protocol} != {_PROTOCOL_NUMBERS[name][0]}" for name in _PORT_PROTOCOLS)
            others.append(f"({_join_and(terms)})")
        # A read past the packet's end would reject it, regardless of later terms.
        header = f"len >= {offset + _HEADER_BYTES[version]} and link[{offset}] >> 4 = {version}"
        return _join_and([header, *endpoints, service and _join_or([*others, f"({service})"])])


def _format_address(text: str, offset: int, version: int) -> str:
    network = ip_network(text)
    if network.version != version:
        return ""
    terms = []
    for start in range(0, network.max_prefixlen // 8, 4):
        value, mask = (
            int.from_bytes(address.packed[start : start + 4])
            for address in (network.network_address, network.netmask)
        )
        masked = "" if mask == 0xFFFFFFFF else f" & {mask:#x}"
        terms += [f"link[{offset + start}:4]{masked} = {value:#x}"] if mask else []
    return terms[0] if len(terms) == 1 else f"({_join_and(terms)})"


def _join_or(terms: Iterable[str]) -> str:
    nonempty = list(filter(None, terms))
    return f"({' or '.join(nonempty)})" if len(nonempty) > 1 else "".join(nonempty)


def _join_and(terms: Iterable[str]) -> str:
    return " and ".join(filter(None, terms))


@dataclass(frozen=True)
class Framing:
    """An input's encapsulation, which a packet filter must skip. Combine several with `|`."""

    tags: int = 0  # maximum count of VLAN tags on a frame
    wrapped: bool = False  # some IP headers follow a tunnel, MPLS or PPPoE header
    # (frame offset, IP version) of each encapsulated IP header.
    places: frozenset[tuple[int, int]] = frozenset()
    fragments: bool = False
    extensions: bool = False  # IPv6 extension headers, or an authentication header

    def __or__(self, other: Framing) -> Framing:
        return Framing(
            max(self.tags, other.tags),
            self.wrapped or other.wrapped,
            self.places | other.places,
            self.fragments or other.fragments,
            self.extensions or other.extensions,
        )
