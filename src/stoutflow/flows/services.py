"""Parsing of protocols and ports, from logs and from user input."""

import re
from dataclasses import dataclass

PROTOCOL_NAMES = {
    1: "icmp", 2: "igmp", 4: "ipip", 6: "tcp", 17: "udp", 33: "dccp", 41: "ipv6", 46: "rsvp",
    47: "gre", 50: "esp", 51: "ah", 58: "icmp", 88: "eigrp", 89: "ospf", 103: "pim", 112: "vrrp",
    115: "l2tp", 132: "sctp", 136: "udplite",
}  # fmt: skip
_PROTOCOL_ALIASES = {
    **dict.fromkeys(["icmp6", "icmpv6", "ipv6-icmp", "icmp-v6"], "icmp"),
    **dict.fromkeys(["rtp", "rtcp", "udt"], "udp"),  # Argus reports protocols inside UDP
}
PROTOCOLS_WITH_PORTS = ["tcp", "udp", "sctp", "dccp", "udplite"]
MAX_PORT = 65535
PROTOCOLS = ("tcp", "udp", "icmp")
_PORT_RANGE_PATTERN = re.compile(
    r"(?:(?P<prefix>[a-z]+)/)?(?P<low>[0-9]{1,9})(?:[-\u2013](?P<high>[0-9]{1,9}))?"
    r"(?:/(?P<suffix>[a-z]+))?"
)


@dataclass(frozen=True)
class PortRange:
    """Ports from `low` to `high` inclusive, of protocol `proto` or of any."""

    low: int
    high: int
    proto: str | None = None

    def holds(self, proto: str | None, port: int) -> bool:
        return self.low <= port <= self.high and self.proto in (None, proto)


def parse_ports(text: str) -> PortRange:
    match = _PORT_RANGE_PATTERN.fullmatch(text.lower())
    if match and not (match["prefix"] and match["suffix"]):
        low, high = int(match["low"]), int(match["high"] or match["low"])
        proto = match["prefix"] or match["suffix"]
        if low <= high <= MAX_PORT and proto in (None, "tcp", "udp", "sctp"):
            return PortRange(low, high, proto)
    raise ValueError(f"is not a port from 0 to {MAX_PORT}, such as 443, udp/123 or 8000-8080")


def normalize_protocol(text: str) -> str | None:
    text = text.lower().removesuffix(".0")
    if re.fullmatch("[0-9]{1,3}", text):
        return PROTOCOL_NAMES.get(int(text), str(int(text))) if int(text) < 256 else None
    return _PROTOCOL_ALIASES.get(text, text) if re.fullmatch(r"[a-z][\w/+.-]{0,23}", text) else None
