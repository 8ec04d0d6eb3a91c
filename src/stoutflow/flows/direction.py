"""The one rule for which end of a flow is the client.

It reads addresses, ports, flags and the exporter's hints, never duration or size, so that padding
cannot reverse a flow.
"""

import polars as pl

from stoutflow.flows.encoding import map_text
from stoutflow.flows.schema import ACK, SYN

# Reply type -> request type: echo, timestamp, information, address mask, and ICMPv6 echo.
ICMP_REQUEST_OF = {0: 8, 14: 13, 16: 15, 18: 17, 129: 128}

# Ports above 1023 that are far more often a TCP server's than a client's.
_TCP_SERVICE_PORTS = [1433, 1521, 3128, 3306, 3389, 5222, 5223, 5228, 5432, 5900, 8000, 8080, 8443]
_MIN_EPHEMERAL_PORT = 32768
_PAIRED_COLUMNS = [
    ("src_" + name, "dst_" + name) for name in ("ip", "packets", "bytes", "tos", "flags", "local")
]
_MIRRORED_DIRECTION = {"->": "<-", "<-": "->", "?>": "<?", "<?": "?>"}

IS_TCP = pl.col("proto") == "tcp"
IS_ICMP = pl.col("proto") == "icmp"
IS_LOOKUP = (pl.col("proto") == "udp") & pl.col("dst_port").eq_missing(53)
# GRE, which also carries ERSPAN; then VXLAN, VXLAN-GPE, Geneve, Linux's VXLAN and TZSP.
IS_TUNNEL = (pl.col("proto") == "gre") | (
    (pl.col("proto") == "udp") & pl.col("dst_port").is_in([4789, 4790, 6081, 8472, 37008])
).fill_null(False)


def has_sent_flag(end: str, flag: int) -> pl.Expr:
    """Whether "src" or "dst" is known to have sent a TCP flag."""
    return ((pl.col(f"{end}_flags") & flag) != 0).fill_null(False)


def is_group_address(address: pl.Expr) -> pl.Expr:
    """Multicast, or the limited broadcast address."""
    pattern = r"^(?:22[4-9]\.|23\d\.|255\.255\.255\.255$|ff[0-9a-f]{2}:)"
    return map_text(address, lambda text: text.str.contains(pattern), pl.Boolean())


def compute_direction_confidence() -> pl.Expr:
    """Return the confidence that `src` is the client (positive) or the server (negative)."""
    src_port, dst_port = pl.col("src_port"), pl.col("dst_port")
    # SYN with ACK and no answer may be a single SYN-ACK, whatever the exporter took it for.
    is_handshake = (has_sent_flag("src", SYN) & ~has_sent_flag("src", ACK)) | (
        pl.col("opened") & (has_sent_flag("dst", SYN) | ~has_sent_flag("src", SYN))
    )
    by_service = _get_service_rank(dst_port) - _get_service_rank(src_port)
    by_range = (src_port >= _MIN_EPHEMERAL_PORT).cast(pl.Int8) - (dst_port >= _MIN_EPHEMERAL_PORT)
    return (
        pl.when(is_group_address(pl.col("src_ip")))
        .then(-4)
        .when(IS_ICMP)
        .then(pl.when(src_port.is_in(list(ICMP_REQUEST_OF))).then(-2).otherwise(3))
        .when(IS_TCP & is_handshake)
        .then(3)
        .when(by_service != 0)
        .then(pl.when(is_group_address(pl.col("dst_ip"))).then(4).otherwise(2 * by_service.sign()))
        .when(
            IS_TCP
            & ~has_sent_flag("src", SYN)
            & ~(pl.col("one_way") & pl.col("src_flags").is_null())
        )
        .then(by_range)
        .otherwise(0)
        .fill_null(0)
        .cast(pl.Int8)
    )


def swap_endpoints(records: pl.DataFrame, condition: pl.Expr) -> pl.DataFrame:
    """Swap the two endpoints, with their counters, where `condition` holds."""
    is_swapped = records.select(condition).to_series()
    swaps = [(a, b, is_swapped) for a, b in _PAIRED_COLUMNS if a in records]
    swaps.append(("src_port", "dst_port", is_swapped & records.select(~IS_ICMP).to_series()))
    changes = {
        name: pl.when(mask).then(other).otherwise(name)
        for first, second, mask in swaps
        for name, other in ((first, second), (second, first))
    }
    if "direction" in records:
        arrow, dtype = pl.col("direction"), records.schema["direction"]
        mirrored = map_text(arrow, lambda text: text.replace(_MIRRORED_DIRECTION), dtype)
        changes["direction"] = pl.when(is_swapped).then(mirrored).otherwise(arrow)
    records = records.with_columns(**changes) if is_swapped.any() else records
    return records.with_columns(
        src_port=pl.when(IS_ICMP).then(get_icmp_request_type()).otherwise("src_port")
    )


def get_icmp_request_type() -> pl.Expr:
    """Return the ICMP type, with a reply counting as its request."""
    return pl.col("src_port").replace(ICMP_REQUEST_OF)


def _get_service_rank(port: pl.Expr) -> pl.Expr:
    is_well_known = port.is_between(1, 1023).cast(pl.Int8)
    return 2 * is_well_known + (IS_TCP & port.is_in(_TCP_SERVICE_PORTS))
