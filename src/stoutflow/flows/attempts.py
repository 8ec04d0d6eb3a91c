"""Which flows are connection attempts, which failed, and which direction the sensor observed."""

import polars as pl

from stoutflow.flows.direction import IS_ICMP, IS_TCP, is_group_address
from stoutflow.flows.schema import MIN_FRAME_BYTES, get_frame_bytes, select_case

# A "small reply" without a request is backscatter, unless the sensor sees only replies.
PURPOSE = pl.Enum(["attempt", "small reply", "other"])
# "request" and "reply" prove that the sensor missed the other direction.
VISIBILITY = pl.Enum(["answered", "unanswered", "request", "reply"])
MISPLACED_PROTOCOL = pl.Enum(["http", "tls", "ssh"])
MIN_REPLY_BYTES = 400  # more than a SYN-ACK and its retransmissions
MAX_SYN_BYTES = 78  # frame bytes, with every usual option

# Errors, which answer another host's packet, and router, neighbour and group messages (v4 and v6).
_UNSOLICITED_ICMP_TYPES = [1, 2, 3, 4, 5, 9, 10, 11, 12, *range(130, 138), 143]
# For each protocol, the ports that firewalls leave open and on which it does not belong.
_MISPLACED_PORTS = {"http": (443, 53, 123), "tls": (80, 53, 123), "ssh": (443, 80, 53, 123)}
_SENT, _RECEIVED, _OUTCOME = pl.col("src_bytes"), pl.col("dst_bytes"), pl.col("outcome")
_SENT_FRAME_BYTES, _RECEIVED_FRAME_BYTES = map(get_frame_bytes, ("src", "dst"))


def is_attempt(is_request: pl.Expr | None = None) -> pl.Expr:
    """Whether the client tried to reach one server. Multicast and ICMP errors do not."""
    # A sensor may miss the client's direction, and flows from events have no sizes.
    has_request = ((_SENT > 0) | (_RECEIVED >= MIN_REPLY_BYTES)).fill_null(True)
    return has_request & (_is_unicast_request() if is_request is None else is_request)


def _is_unicast_request(sent: pl.Expr = _SENT_FRAME_BYTES) -> pl.Expr:
    is_unsolicited = IS_ICMP & pl.col("src_port").is_in(_UNSOLICITED_ICMP_TYPES).fill_null(False)
    # A single reset answers an unexpected SYN-ACK.
    is_single_reset = pl.col("src_packets").eq_missing(1) & (_OUTCOME == "reset")
    is_single_reset &= sent <= MIN_FRAME_BYTES
    return ~is_single_reset & ~is_unsolicited & ~is_group_address(pl.col("dst_ip"))


def is_failure(
    sent: pl.Expr = _SENT_FRAME_BYTES, received: pl.Expr = _RECEIVED_FRAME_BYTES
) -> pl.Expr:
    """Whether a flow was unanswered or refused, also if the exporter's state hides a refusal."""
    has_only_empty_replies = (
        (pl.col("dst_packets") == pl.col("src_packets"))
        & (pl.col("dst_packets") <= 3)
        & (received <= MIN_FRAME_BYTES * pl.col("dst_packets"))
        & (sent <= MAX_SYN_BYTES * pl.col("src_packets"))
    )
    is_ambiguous = IS_TCP & ((_OUTCOME == "reset") | (_OUTCOME == "unknown"))
    is_refusal = is_ambiguous & has_only_empty_replies.fill_null(False)
    return (_OUTCOME == "unanswered") | (_OUTCOME == "refused") | is_refusal


def estimate_reply_packets() -> pl.Expr:
    """Return the server's packets. A total alone is divided in proportion to the bytes."""
    total, sent, received = (
        pl.col("packets").fill_null(1),
        _SENT.fill_null(0),
        _RECEIVED.fill_null(0),
    )
    share = (total * (received / (sent + received).clip(1))).round().cast(pl.Int64)
    # An endpoint that sent any bytes sent at least one packet.
    estimate = pl.min_horizontal(pl.max_horizontal(share, received.sign()), total - sent.sign())
    return pl.coalesce("dst_packets", total - pl.col("src_packets"), estimate).clip(0)


def classify_flows(flows: pl.DataFrame) -> pl.DataFrame:
    """Add to named flows their frame bytes `sent` and `received`, and their classes."""
    sent, is_request, request_packets = (
        pl.col("sent"),
        pl.col("is_request"),
        pl.coalesce("src_packets", "packets"),
    )
    is_single_reply = IS_TCP & (pl.coalesce("dst_packets", "packets") <= 1)
    is_small_reply = (_SENT == 0) & ~is_single_reply & ~IS_ICMP & is_request
    # A TCP client that acknowledges or sends data was answered, and a large reply was requested.
    has_only_syns = sent <= MAX_SYN_BYTES * request_packets
    is_connected = IS_TCP & (request_packets >= 3) & ((_OUTCOME == "unknown") | ~has_only_syns)
    visibilities = {
        "request": is_connected & (_RECEIVED == 0),
        "reply": (_SENT == 0) & (_RECEIVED >= MIN_REPLY_BYTES),
        "unanswered": _RECEIVED == 0,
    }
    purposes = {"attempt": is_attempt(is_request), "small reply": is_small_reply}
    flows = flows.with_columns(sent=_SENT_FRAME_BYTES, received=_RECEIVED_FRAME_BYTES)
    return flows.with_columns(is_request=_is_unicast_request(sent)).with_columns(
        purpose=select_case(PURPOSE, purposes, "other"),
        failed=is_failure(sent, pl.col("received")),
        visibility=select_case(VISIBILITY, visibilities, "answered"),
        single_packet=(request_packets <= 1).fill_null(False),
        misplaced=_get_misplaced_protocol(),
    )


def _get_misplaced_protocol() -> pl.Expr:
    """Return the protocol, by a flow's events or its exporter, if it is on another one's port."""
    observed, service, cases = pl.col("protocol"), pl.col("service"), {}
    for name, ports in _MISPLACED_PORTS.items():
        is_reported = (service == name) | (service == "ssl") if name == "tls" else service == name
        is_observed = observed == name if name != "ssh" else False
        is_on_port = pl.any_horizontal(pl.col("dst_port") == port for port in ports)
        cases[name] = is_on_port & ((observed.is_null() & is_reported) | is_observed)
    return select_case(MISPLACED_PROTOCOL, cases, None)
