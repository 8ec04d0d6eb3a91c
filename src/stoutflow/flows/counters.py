"""Interpretation of routers' and firewalls' counters, from NetFlow or nfdump."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.flows.direction import IS_ICMP, IS_TCP
from stoutflow.flows.networks import is_private
from stoutflow.flows.schema import MAX_COUNT, SYN

IntArray = NDArray[np.int64]

CREATED, DELETED, DENIED, UPDATED = 1, 2, 3, 5  # IANA's firewall events
_ICMP_TYPES = [3, 4, 5, *range(8, 19), *range(128, 138), 143]
_MAX_ICMP_CODE = 15
_IPV4_HEADER_BYTES, _IPV6_HEADER_BYTES = 20, 40
_TCP_HEADER_BYTES, _DATAGRAM_HEADER_BYTES = 20, 8
_WEAK_VOTE = 0.05
_CARRIER_NAT_PATTERN = r"^100\.(6[4-9]|[7-9]\d|1[01]\d|12[0-7])\."


def compute_reply_votes(
    sent: tuple[IntArray, IntArray], out: tuple[IntArray, IntArray], is_tcp: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Score each record's `out` bytes and packets as a reply (positive) or a copy of `sent`.

    One record is inconclusive, since an echo reply is as large as its request; the sum over an
    exporter is not.
    """
    is_repeat = (sent[0] == out[0]) & (sent[1] == out[1])
    repeat_weight = np.where(is_tcp & (sent[1] > 1), 1.0, _WEAK_VOTE)
    return np.asarray(np.where(is_repeat, -repeat_weight, 1.0) * (out[0] > 0))


def decode_icmp_ports(src: IntArray, dst: IntArray) -> IntArray:
    """Return type * 256 + code from either port, packed or not; 0 is an echo reply or unknown."""
    src_packed = np.isin(src >> 8, _ICMP_TYPES) & (src & 255 <= _MAX_ICMP_CODE) & (dst == 0)
    return np.select(
        [dst > 255, src_packed, np.isin(src, _ICMP_TYPES), np.isin(dst, _ICMP_TYPES)],
        [dst, src, src << 8 | dst, dst << 8],
        0,
    )


def add_header_bytes(records: pl.DataFrame, is_payload: pl.Expr) -> pl.DataFrame:
    """Convert to IP bytes where `is_payload`, so that a SYN or a bare ACK has a nonzero size."""
    # Without packet counts, the initiator still sent one, and TCP data proves a reply.
    has_sent = {"src": pl.lit(True), "dst": IS_TCP & (pl.col("src_bytes") > 0)}

    def compute_ip_bytes(end: str) -> pl.Expr:
        byte_count = pl.col(f"{end}_bytes")
        packets = pl.col(f"{end}_packets").fill_null(
            (has_sent[end] & (byte_count == 0)).cast(pl.Int64)
        )
        ip_bytes = (byte_count + packets * _get_header_bytes()).clip(upper_bound=MAX_COUNT)
        return pl.when(is_payload).then(ip_bytes).otherwise(byte_count)

    return records.with_columns(
        src_bytes=compute_ip_bytes("src"), dst_bytes=compute_ip_bytes("dst")
    )


def convert_denials_to_attempts(records: pl.DataFrame, is_denied: pl.Expr) -> pl.DataFrame:
    """Convert each record where `is_denied` to at least one unanswered packet."""
    packets = pl.col("src_packets").fill_null(0).clip(1)
    values = {
        "packets": packets,
        "src_packets": packets,
        "src_bytes": pl.max_horizontal("src_bytes", _get_header_bytes()),
        "dst_packets": pl.lit(0),
        "dst_bytes": pl.lit(0),
        "src_flags": pl.col("src_flags").fill_null(pl.when(IS_TCP).then(SYN)),
    }
    return records.with_columns(
        pl.when(is_denied).then(value).otherwise(name).cast(records.schema[name]).alias(name)
        for name, value in values.items()
    )


def scale_sampled_counts(records: pl.DataFrame) -> pl.DataFrame:
    """Multiply packet and byte counts by the sampling interval."""
    rate = pl.col("sampling").fill_null(1).cast(pl.Int64)
    counts = pl.col("packets", "src_packets", "dst_packets", "src_bytes", "dst_bytes")
    return records.with_columns(counts.clip(upper_bound=MAX_COUNT // rate) * rate)


def _get_header_bytes() -> pl.Expr:
    is_ipv6 = pl.col("src_ip").str.contains(":", literal=True)
    is_datagram = IS_ICMP | (pl.col("proto") == "udp")
    transport = (
        pl.when(IS_TCP).then(_TCP_HEADER_BYTES).otherwise(_DATAGRAM_HEADER_BYTES * is_datagram)
    )
    return pl.when(is_ipv6).then(_IPV6_HEADER_BYTES).otherwise(_IPV4_HEADER_BYTES) + transport


def reverse_nat(records: pl.DataFrame, translated: pl.DataFrame) -> pl.DataFrame:
    """Restore hosts' own endpoints, given each record's post-NAT endpoints in `translated`.

    Vendors disagree on which of a reply's two addresses is post-NAT, so the more private one is
    taken as the host's. In a tie it is the source before translation and the destination after,
    unless other sources were translated to that destination.
    """
    nat_addresses = translated["src_ip"].filter(
        _is_translated(records["src_ip"], translated["src_ip"])
    )
    changes = {}
    for end in ("src", "dst"):
        ip, port = f"{end}_ip", f"{end}_port"
        privacy_gain = _rank_privacy(translated[ip]) - _rank_privacy(records[ip])
        use_address = privacy_gain > 0
        if end == "dst":
            use_address |= (privacy_gain == 0) & ~translated[ip].is_in(nat_addresses.implode())
        use_address = (use_address & _is_translated(records[ip], translated[ip])).fill_null(False)
        use_port = (
            pl.lit(use_address & (translated[port] > 0)) & ~IS_ICMP & pl.col(port).is_not_null()
        )
        changes[ip] = pl.when(use_address).then(translated[ip]).otherwise(ip)
        changes[port] = pl.when(use_port).then(translated[port].cast(pl.UInt16)).otherwise(port)
    return records.with_columns(**changes)


def _is_translated(before: pl.Series, after: pl.Series) -> pl.Series:
    """A zero address means unchanged. Across NAT64 the client's address family is retained."""
    same_family = before.str.contains(":", literal=True) == after.str.contains(":", literal=True)
    return ((before != after) & ~after.is_in(["0.0.0.0", "::"]) & same_family).fill_null(False)


def _rank_privacy(addresses: pl.Series) -> pl.Series:
    """Return 0 for a public address, 1 for carrier-grade NAT, and 2 for a private one."""
    filled = addresses.fill_null("0.0.0.0")
    return 2 * is_private(filled).cast(pl.Int8) - filled.str.contains(_CARRIER_NAT_PATTERN).cast(
        pl.Int8
    )
