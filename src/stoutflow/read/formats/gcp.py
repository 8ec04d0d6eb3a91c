"""Google Cloud VPC flow logs: sampled estimates, per direction and reporting endpoint."""

import polars as pl

from stoutflow.read.columns import RawColumns
from stoutflow.read.format import Columns, TextFormat, compute_observer_id
from stoutflow.read.formats.line_format import create_json_line_format
from stoutflow.read.sessions import build_one_way_counters, read_endpoints, record_coverage_gap
from stoutflow.read.timestamps import read_times

_ENDPOINT_FIELDS = {"src": "src_ip", "dst": "dest_ip", "sport": "src_port", "dport": "dest_port"}
_ENDPOINT_FIELDS |= {"proto": "protocol"}


def _convert_rows(columns: RawColumns) -> Columns:
    columns.rows = columns.rows.with_columns(
        columns.get_raw(f"connection_{field}").alias(name)
        for name, field in _ENDPOINT_FIELDS.items()
    )
    endpoints, start = read_endpoints(columns), read_times(columns, "start_time")
    duplicate = columns.get_raw("throughput_inclusion") == "INCLUDED"
    columns.reject(duplicate, "drops that another record counts", damaged=False)
    # A TCP connection's start may be logged without a sampled packet, and then has no counters.
    packets = columns.read_count("packets_sent", "packets_dropped", required=False)
    byte_count = columns.read_count("bytes_sent", "bytes_dropped", required=False).fill_null(
        packets * 0
    )
    record_coverage_gap(
        columns,
        "estimates",
        "Google Cloud estimates its flow logs from samples, at a rate that it does not give."
        " Short flows may be missing, and a missed reply looks like a failed attempt.",
    )
    return {
        **endpoints,
        "start": start,
        "duration": columns.compute_duration(start, read_times(columns, "end_time", "start_time")),
        **build_one_way_counters(packets),
        "src_bytes": byte_count,
        "dst_bytes": byte_count * 0,
        "payload": pl.lit(True),
        "denied": columns.get_raw("disposition") == "DROPPED",
        "observer": compute_observer_id(columns, "GCP", ["reporter"]),
    }


_COLUMNS = (
    *(f"connection.{field}" for field in _ENDPOINT_FIELDS.values()),
    *("start_time", "end_time", "reporter", "disposition", "throughput_inclusion"),
    *("bytes_sent", "packets_sent", "bytes_dropped", "packets_dropped"),
)
GCP_LINES = create_json_line_format(
    TextFormat("Google Cloud VPC", columns=_COLUMNS, convert=_convert_rows),
    r'"connection"\s*:\s*\{[^{}]*"dest_ip"',
)
