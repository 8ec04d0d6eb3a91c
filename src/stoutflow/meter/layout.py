"""Packet rows, their conversion to columns, and capture detection. Loads no Numba."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.files.inputs import Input
from stoutflow.files.streams import open_stream
from stoutflow.flows.addresses import normalize_addresses
from stoutflow.flows.services import normalize_protocol

Bytes = NDArray[np.uint8]
Rows = NDArray[np.void]

# Offsets are relative to the start of `PacketBlock.data`; -1 means absent.
PACKET = np.dtype(
    [
        ("time", "i8"),  # nanoseconds since 1970
        # The 128 bits of each address, as two signed words. IPv4 is mapped: ::ffff:a.b.c.d.
        ("src_high", "i8"),
        ("src_low", "i8"),
        ("dst_high", "i8"),
        ("dst_low", "i8"),
        ("datagram", "i8"),  # a hash that the fragments of one datagram share
        ("wire", "i8"),  # length of the frame before the snap length truncated it
        ("frame", "i4"),  # offset of the link-layer frame
        ("captured", "i4"),  # its bytes in the block; no offset lies past frame + captured
        ("ip", "i4"),  # offset of the innermost IP header
        ("transport", "i4"),  # offset of what follows IP's options and extension headers
        ("payload", "i4"),  # offset of what follows the TCP, UDP or ICMP header
        ("ip_length", "i4"),  # including the header, as sent
        ("payload_length", "i4"),  # as sent
        ("payload_captured", "i4"),  # payload bytes in the block
        ("src_port", "i4"),  # ICMP: the type. -1 if the protocol has none, or it was not captured
        ("dst_port", "i4"),  # ICMP: the code
        ("seq", "u4"),
        ("ack", "u4"),
        ("link_type", "u2"),
        ("fragment_offset", "u2"),  # bytes
        ("status", "u1"),  # the fields of IP and above are valid only if DECODED or DUPLICATE
        ("bad_time", "?"),  # outside 1970 to 2106, so `time` is the previous packet's, if any
        ("version", "u1"),
        ("proto", "u1"),
        ("tos", "u1"),
        ("fragment", "u1"),
        ("tunnels", "u1"),  # number of IP headers outside the innermost
        ("flags", "u1"),  # TCP's; 0 if not captured
        ("tcp_header", "u1"),  # bytes, with options; 0 if not captured
        ("has_extensions", "?"),  # IPv6 extension headers or AH precede `proto`
    ],
    align=True,
)

DECODED, NOT_IP, UNSUPPORTED_LINK, TRUNCATED = range(4)
BAD_HEADER, BAD_TIME, BAD_RECORD, DUPLICATE = range(4, 8)
# FIRST_OF_TUNNEL: the fragmented datagram is a tunnel's, and the row describes the packet inside.
UNFRAGMENTED, FIRST_FRAGMENT, LATER_FRAGMENT, FIRST_OF_TUNNEL = range(4)

ICMP, TCP, UDP, ICMP6 = 1, 6, 17, 58
SECOND = 10**9
MAPPED_IPV4 = 0xFFFF << 32


@dataclass(frozen=True)
class PacketBlock:
    """Consecutive packet records of one capture. Its arrays are never reused."""

    data: Bytes
    packets: Rows  # of PACKET
    source: str  # the input's name
    first_number: int  # of the first packet in that input, counting from 1

    @property
    def has_valid_ip(self) -> NDArray[np.bool_]:
        """A mask of the packets with a valid IP header, including duplicates."""
        status = self.packets["status"].copy()
        return np.asarray((status == DECODED) | (status == DUPLICATE))

    def payload(self, index: int) -> bytes:
        """Return the captured part of the transport payload of packet `index`."""
        offset, length = self.packets["payload"][index], self.packets["payload_captured"][index]
        return self.data[offset : offset + length].tobytes()


PROTOCOLS = pl.Series([normalize_protocol(str(number)) for number in range(256)])
_OCTETS = pl.Series([str(octet) for octet in range(256)])


def format_addresses(rows: Rows | Mapping[str, np.ndarray], side: str) -> pl.Series:
    """Return the canonical text of each row's address on `side`, which is "src" or "dst"."""
    high, low = rows[f"{side}_high"], rows[f"{side}_low"]
    octets = (_OCTETS.gather(low >> shift & 255) for shift in (24, 16, 8, 0))
    texts = pl.select(pl.concat_str(octets, separator=".").alias(f"{side}_ip")).to_series()
    ipv6 = np.flatnonzero((high != 0) | (low >> 32 != 0xFFFF))
    if not len(ipv6):
        return texts
    words = np.stack([high[ipv6], low[ipv6]], axis=1).astype(">i8")
    unique, inverse = np.unique(words.view("V16")[:, 0], return_inverse=True)
    digits = pl.Series([unique.tobytes().hex(":", 2)]).str.extract_all(r"\w{4}(?::\w{4}){7}")
    return texts.scatter(ipv6, normalize_addresses(digits[0]).gather(inverse))


def mask_values(values: np.ndarray, is_valid: np.ndarray) -> pl.Series:
    """Return `values`, with nulls where `is_valid` is false."""
    return pl.select(pl.when(pl.Series(is_valid.copy())).then(pl.Series(values))).to_series()


_MAGIC = re.compile(
    rb"\xa1\xb2(\xc3\xd4|\x3c\x4d|\xcd\x34)|(\xd4\xc3|\x4d\x3c|\x34\xcd)\xb2\xa1"
    rb"|\n\r\r\n....(\x1a\x2b\x3c\x4d|\x4d\x3c\x2b\x1a)",
    re.DOTALL,
)
MAGIC_BYTES = 12


def is_capture(head: bytes) -> bool:
    """Return whether `head` is the start of a pcap or pcapng file."""
    return _MAGIC.match(head) is not None


def is_capture_file(item: Input) -> bool:
    if not item.size:  # a pipe can be read only once
        return False
    with open_stream(item) as stream:
        return is_capture(stream.peek(MAGIC_BYTES))
