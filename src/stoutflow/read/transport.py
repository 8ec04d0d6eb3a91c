"""Normalization of protocols, ports and TCP flags."""

import re
import socket
from contextlib import suppress

import polars as pl

from stoutflow.flows.schema import ACK, FIN, PSH, RST, SYN
from stoutflow.flows.services import PROTOCOL_NAMES, PROTOCOLS_WITH_PORTS, normalize_protocol
from stoutflow.read.columns import RawColumns, map_distinct_values, select_where

FLAG_LETTERS = {"F": FIN, "S": SYN, "R": RST, "P": PSH, "A": ACK, "U": 0x20, "E": 0x40, "C": 0x80}
# Such as "tcp.", "TCP (6)", "6 - tcp", "udp4" and "TCP/IP".
_DECORATED = re.compile(r"[\W\d]*(tcp|udp|icmp|sctp)(?:[-_]?v?[46]|/ip)?(?:\W+\d+)?\W*")
_KNOWN_PROTOCOL = rf"^(\d+|{'|'.join(PROTOCOL_NAMES.values())})$"


def parse_protocol(text: str) -> str | None:
    return match[1] if (match := _DECORATED.fullmatch(text.lower())) else normalize_protocol(text)


def is_unknown_protocol(proto: pl.Series) -> pl.Series:
    """Whether it is an unlisted name: a rare protocol, an application, or a typo."""
    return ~proto.cast(pl.String).str.contains(_KNOWN_PROTOCOL)


def read_protocol(columns: RawColumns, texts: pl.Series) -> pl.Series:
    proto = map_distinct_values(texts, parse_protocol, texts.dtype)
    columns.reject(proto.is_null(), "bad protocol", texts)
    return proto


def read_port(columns: RawColumns, proto: pl.Series, *names: str) -> pl.Series:
    """Read a port column, also for ICMP. Protocols without ports get null."""
    texts = columns.get_raw(*names)
    has_ports = proto.is_in(PROTOCOLS_WITH_PORTS)
    ports = texts.cast(pl.UInt16, strict=False)
    is_unparsed = ports.is_null() & texts.is_not_null()
    if is_unparsed.any():
        columns.check_spreadsheet_numbers(
            select_where(is_unparsed & has_ports, texts).alias(texts.name), ports
        )
        indices = is_unparsed.arg_true()
        unparsed = texts.gather(indices)
        digits = unparsed.str.extract(r"^\s*0x([0-9a-fA-F]{1,4})\s*$")  # Argus, for ICMP
        hexadecimal = digits.str.to_integer(base=16, dtype=pl.Int32)
        numbers = hexadecimal.fill_null(
            map_distinct_values(select_where(digits.is_null(), unparsed), _parse_port, pl.Int32)
        )
        signed_ports = ports.cast(pl.Int32).scatter(indices, numbers)
        columns.reject((signed_ports < 0) & has_ports, "bad port", texts)
        ports = signed_ports.cast(pl.UInt16, strict=False)
    keeps_port = has_ports | (proto == "icmp")
    # Rare protocols have no ports, so an unknown name with a port is invalid.
    if (has_unexpected_port := ~keeps_port & (ports > 0)).any():
        columns.reject(has_unexpected_port & is_unknown_protocol(proto), "bad protocol", proto)
    return select_where(keeps_port, ports)


def _parse_port(text: str) -> int:
    """Return -1 if `text` is no port. Without -n, Argus writes service names."""
    with suppress(ValueError, OSError):
        if text[0].isalpha():
            return socket.getservbyname(text)
        number = int(re.sub(r"[.,]0{1,2}$", "", text))
        return number if 0 <= number < 1 << 16 else -1
    return -1


def parse_flag_letters(letters: str, meanings: dict[str, int] = FLAG_LETTERS) -> int:
    bits = 0
    for letter in letters:
        bits |= meanings.get(letter, 0)
    return bits


def mask_tcp_flags(proto: pl.Series, flags: pl.Series, sent: pl.Series) -> pl.Series:
    """Return `flags` for TCP and otherwise null, or 0 if the packet or byte count `sent` is 0."""
    return select_where(proto == "tcp", select_where(sent == 0, 0, flags)).cast(pl.UInt8)


def has_flag(flags: pl.Series, flag: int) -> pl.Series:
    return ((flags & flag) != 0).fill_null(False)
