"""FortiGate traffic logs. A long session is logged every two minutes, with cumulative counters."""

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.flows.mac_observations import parse_mac_address
from stoutflow.read.columns import RawColumns, select_where
from stoutflow.read.delimited import LINE
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.formats.line_format import LineFormat, filter_lines
from stoutflow.read.sessions import build_session_fields, read_counters, read_endpoints
from stoutflow.read.syslog import SYSLOG_HEADER, read_log_times, subtract_seconds
from stoutflow.read.text import Block
lazy from stoutflow.read.pairs import split_pairs

_KEYS = {
    **{"src": "srcip", "dst": "dstip", "sport": "srcport", "dport": "dstport"},
    **{"src_bytes": "sentbyte", "dst_bytes": "rcvdbyte"},
    **{"src_packets": "sentpkt", "dst_packets": "rcvdpkt"},
    **{"nat_dst": "tranip", "nat_dport": "tranport", "id": "sessionid"},
    **{key: key for key in ("eventtime", "proto", "action", "duration", "logid", "srcmac")},
    **{key: key for key in ("devid", "vd", "type", "date", "time")},
}
_INTERIM_LOGID_SUFFIX = "0020"
_IS_TRAFFIC = pl.col("type") == "traffic"


def _parse_fields(block: Block) -> pl.DataFrame:
    rows = split_pairs(block, list(_KEYS.values())).rechunk()
    rows = rows.rename({key: name for name, key in _KEYS.items()})
    if rows["eventtime"].has_nulls():  # before FortiOS 5.6
        local_time = pl.col("date") + " " + pl.col("time")
        rows = rows.with_columns(pl.col("eventtime").fill_null(local_time))
    return rows.hstack([block.get_line_numbers().alias(LINE)])


def _split_block(block: Block) -> pl.DataFrame:
    # Exclude lines that are only quoted in another program's message.
    is_top_level = pl.col("prefix").str.contains(f"(?:^|{SYSLOG_HEADER})[a-z_]+=$")
    has_logid = pl.col("logid").str.contains("^[0-9]{10}")
    return _parse_fields(block).filter(is_top_level, _IS_TRAFFIC, has_logid)


def _split_lines(lines: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    rows = _parse_fields(Block.of(lines))
    rows = filter_lines(rows, pl.col("type").is_not_null(), context, "no type", damaged=True)
    return filter_lines(rows, _IS_TRAFFIC, context)


def _convert_rows(columns: RawColumns) -> Columns:
    endpoints, counts = read_endpoints(columns), read_counters(columns)
    action, duration = columns.get_raw("action"), columns.read_seconds("duration")
    answered = (counts["dst_packets"] > 0).fill_null(counts["dst_bytes"] > 0)
    denied = action.eq_missing("deny") & ~answered.fill_null(False)
    one_exchange = (endpoints["proto"] != "tcp") & (counts["src_packets"] == 1)
    one_exchange &= counts["dst_packets"] <= 1
    ends = (action == reason for reason in ("close", "client-rst", "server-rst"))
    return {
        **endpoints,
        **counts,
        **build_session_fields(columns.get_raw("id"), endpoints["proto"], answered, denied, *ends),
        "start": subtract_seconds(read_log_times(columns, columns.get_raw("eventtime")), duration),
        # The logged duration of UDP and ICMP sessions includes the idle timeout.
        "duration": select_where(one_exchange, 0.0, duration),
        "byte_layer": pl.lit("ip"),
        "state": action,
        "src_mac": parse_mac_address(pl.lit(columns.get_raw("srcmac"))),
        "interim": columns.get_raw("logid").str.ends_with(_INTERIM_LOGID_SUFFIX)
        | (action == "start"),
    }


FORTIGATE_LINES = LineFormat(
    TextFormat("FortiGate", convert=_convert_rows, observers=("devid", "vd")),
    r'^(?:[a-z_]+=.*[ ,])?logid="?[0-9]{10}',
    _split_lines,
    bulk=_split_block,
)
