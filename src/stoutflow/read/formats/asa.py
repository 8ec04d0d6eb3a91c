"""Cisco ASA and Firepower syslog: built, teardown and deny messages."""

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.flows.schema import ACK, FIN, RST, SYN
from stoutflow.read.columns import RawColumns, map_distinct_values, select_where
from stoutflow.read.delimited import LINE
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.formats.line_format import TEXT, LineFormat, filter_lines, split_by_pattern
from stoutflow.read.sessions import LATE_PACKET_REASON, read_endpoints, record_combined_bytes
from stoutflow.read.syslog import extract_timestamps, read_log_times, subtract_seconds

_PREFIX_PATTERN = r'^[^{"%]*%(?:ASA|FTD|PIX|FWSM)-(?:[a-z]+-)?[0-7]-[0-9]{6}'
# Parenthesized usernames and other annotations, which may follow any address.
_ANNOTATION_PATTERN = r" ?\([^)]*[^)0-9][^)]*\)"
_USERNAME_PATTERN = r"(/[0-9]+) [^/:]+ (to|duration) "
# Endpoints as "address/port", as "interface:address/port", and as "interface/address(port)".
_SRC, _DST = (rf"(?P<{n}>[^ /(]+)(?:/(?P<{n[0]}port>[0-9]+))?" for n in ("src", "dst"))
_IF_SRC, _IF_DST = f"[^:]+:{_SRC}", f"[^:]+:{_DST}"
_ACL_SRC, _ACL_DST = (rf"[^ /]+/(?P<{n}>[^ (]+)\((?P<{n[0]}port>[0-9]+)\)" for n in ("src", "dst"))
_PROTO, _DIRECTION = "(?P<proto>[A-Za-z0-9]+)", "(?P<direction>in|out)bound"
_ICMP = r"(?:.*type (?P<icmp_type>[0-9]+),? code (?P<icmp_code>[0-9]+))?"
# The outside endpoint comes first, regardless of the initiator. These patterns are several times
# faster while they remain one-pass: the next character must determine every branch.
_AFTER_NAT = r"(?:\([^)]*\) )?"
_CONNECTION = rf"{_PROTO} connection (?P<id>[0-9]+) for {_IF_DST} {_AFTER_NAT}to {_IF_SRC}"
_TOTALS = "duration (?P<elapsed>[0-9:]+) bytes (?P<bytes>[0-9]+)(?: (?P<reason>[^(]*))?"
_DENIED = rf"Deny (?:inbound )?(?:protocol )?{_PROTO} src {_IF_SRC} dst {_IF_DST}{_ICMP}"
_MESSAGE_PATTERNS = {
    **dict.fromkeys(("302013", "302015"), f"Built {_DIRECTION} {_CONNECTION}"),
    **dict.fromkeys(("302014", "302016"), f"Teardown {_CONNECTION} {_TOTALS}"),
    "302020": f"Built {_DIRECTION} {_PROTO} connection for faddr {_DST} gaddr [^ ]+ laddr"
    f" {_SRC}{_ICMP}",
    **dict.fromkeys(("106023", "106010", "106014"), _DENIED),
    **dict.fromkeys(("106006", "106007"), f"Deny inbound {_PROTO} from {_SRC} to {_DST}"),
    "106001": f"Inbound {_PROTO} connection denied from {_SRC} to {_DST}",
    "710003": f"{_PROTO} access denied by ACL from {_SRC} to {_IF_DST}",
    "106100": f"access-list [^ ]+ (?P<verdict>[a-z-]+) {_PROTO} {_ACL_SRC} -> {_ACL_DST}"
    " hit-cnt (?P<hits>[0-9]+) (?P<first>first)?",
}
_MIN_REGISTERED_PORT, _MIN_EPHEMERAL_PORT = 1024, 32768
_ALLOWED_MESSAGE_IDS = ["302013", "302014", "302015", "302016", "302020"]


def _split_lines(lines: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    prefix, header = lines["text"].str.extract(_PREFIX_PATTERN, 0), lines["header"]
    if header.has_nulls() or not prefix.str.starts_with("%").all():
        header = header.fill_null("") + prefix  # may contain the device's timestamp or time zone
    body = TEXT.str.slice(prefix.str.len_chars())
    lines = lines.with_columns(text=body, header=header, message=prefix.str.tail(6))
    lines = filter_lines(lines, pl.col("message") != "106015", context, LATE_PACKET_REASON)
    lines = filter_lines(lines, pl.col("message").is_in(list(_MESSAGE_PATTERNS)), context)
    if not context.tz and lines["header"].str.contains(" [A-Z]{1,2}[SD]T:").any():
        context.warn("its times name a zone by a few letters, and were read as UTC: give --tz")
    chunks = [pl.DataFrame(schema={LINE: pl.Int64, "proto": pl.String})]
    for (message,), group in lines.partition_by("message", as_dict=True).items():
        rows = _parse_fields(group, f"^:? {_MESSAGE_PATTERNS[message]}")
        timestamps = extract_timestamps(group["header"])
        chunks.append(rows.with_columns(group["message"], timestamp=timestamps))
    rows = pl.concat(chunks, how="diagonal").sort(LINE)
    return filter_lines(
        rows, pl.col("proto").is_not_null(), context, "unknown wording", damaged=True
    )


def _parse_fields(lines: pl.DataFrame, pattern: str) -> pl.DataFrame:
    """Match `pattern`. Stripping annotations doubles the cost, so it is done only on a mismatch."""
    rows = split_by_pattern(lines, pattern)
    if not rows["proto"].has_nulls():
        return rows
    text = TEXT.str.replace("(type", "type", literal=True).str.replace_all(_ANNOTATION_PATTERN, "")
    stripped = lines.with_columns(text.str.replace_all(_USERNAME_PATTERN, "$1 $2 "))
    return split_by_pattern(stripped, pattern)


def _infer_inbound(columns: RawColumns) -> pl.Series:
    """A teardown omits the initiator: infer it from the "Built" message, or else the ports."""
    inbound = columns.get_raw("direction") == "in"
    if not columns.has("elapsed"):
        return inbound.fill_null(False)
    inside, outside = (pl.col(port).cast(pl.UInt16, strict=False) for port in ("sport", "dport"))
    from_ephemeral = (inside < _MIN_EPHEMERAL_PORT) & (outside >= _MIN_EPHEMERAL_PORT)
    inside_is_server = (inside < outside) & ((inside < _MIN_REGISTERED_PORT) | from_ephemeral)
    rows = columns.rows.with_columns(inbound=inbound)
    built = rows.drop_nulls(["inbound", "id"]).unique("id", keep="last")
    known = pl.col("id").replace_strict(built["id"], built["inbound"], default=None)
    inferred = pl.when(pl.col("elapsed").is_not_null()).then(pl.coalesce(known, inside_is_server))
    return rows.select(pl.coalesce("inbound", inferred, False)).to_series()


def _convert_rows(columns: RawColumns) -> Columns:
    inbound, is_acl = _infer_inbound(columns), columns.get_raw("message") == "106100"
    swaps = {"src": "dst", "dst": "src", "sport": "dport", "dport": "sport"}
    columns.rows = columns.rows.with_columns(
        **{
            a: select_where(inbound, columns.get_raw(b), columns.get_raw(a))
            for a, b in swaps.items()
        },
        icmp_type=select_where(is_acl, columns.get_raw("sport"), columns.get_raw("icmp_type")),
        icmp_code=select_where(is_acl, columns.get_raw("dport"), columns.get_raw("icmp_code")),
    )
    permitted = columns.get_raw("verdict").ne_missing("denied") & is_acl
    denied = ~columns.get_raw("message").is_in(_ALLOWED_MESSAGE_IDS) & ~permitted
    repeated = permitted & columns.get_raw("first").is_null()
    columns.reject(repeated, "count of earlier hits", damaged=False)
    endpoints, total = read_endpoints(columns), columns.read_count("bytes", required=False)
    teardown, tcp = total.is_not_null(), endpoints["proto"] == "tcp"
    reason, duration = (
        columns.get_raw("reason").fill_null(""),
        columns.read_clock_duration("elapsed"),
    )
    timed_out = tcp & (total == 0) & reason.str.contains("SYN Timeout", literal=True)
    reset = reason.str.contains("Reset", literal=True)
    refused = tcp & (total == 0) & reset & (duration == 0)
    end_flags = select_where(reset, RST, select_where(reason.str.contains("FINs"), FIN, 0)) | ACK
    established = teardown & ~timed_out & ~refused
    if teardown.any():
        record_combined_bytes(columns, "Cisco ASA's syslog")
    return {
        **endpoints,
        "start": subtract_seconds(read_log_times(columns), duration),
        "duration": duration,
        "src_packets": select_where(denied, columns.read_count("hits", required=False)),
        "src_bytes": select_where(refused, 0),
        "dst_bytes": select_where(refused, 40, total.clip(1)),
        "byte_layer": pl.lit("ip"),
        "state": map_distinct_values(reason, lambda t: t.partition(" from ")[0][:40], pl.String),
        "origin_id": columns.get_raw("id"),
        "src_flags": select_where(tcp, select_where(established, end_flags, SYN)),
        "dst_flags": select_where(refused, RST | ACK),
        "opened": ~teardown,
        "continues": teardown & ~denied,
        "payload": refused,
        "denied": denied | timed_out,
    }


ASA_LINES = LineFormat(
    TextFormat("Cisco ASA", convert=_convert_rows), _PREFIX_PATTERN, _split_lines, stamped=True
)
