"""AWS VPC flow logs: one record per direction, interface and aggregation interval."""

import re

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.ledger import ReadContext
from stoutflow.flows.schema import ACK, SYN
from stoutflow.read.columns import RawColumns, select_where
from stoutflow.read.delimited import LINE, normalize_column_name
from stoutflow.read.format import Columns, TextFormat, compute_observer_id
from stoutflow.read.formats.line_format import (
    TEXT,
    LineFormat,
    create_json_line_format,
    filter_lines,
    split_by_index,
)
from stoutflow.read.sessions import build_one_way_counters, read_endpoints, record_coverage_gap
from stoutflow.read.timestamps import read_times

_DEFAULT_LAYOUT = (
    "version account-id interface-id srcaddr dstaddr srcport dstport protocol packets bytes"
    " start end action log-status"
)
# The widely copied custom format from the AWS user guide.
_GUIDE_LAYOUT = (
    "version vpc-id subnet-id instance-id interface-id account-id type srcaddr dstaddr srcport"
    " dstport pkt-srcaddr pkt-dstaddr protocol bytes packets start end action tcp-flags log-status"
)
_LAYOUTS = {
    _DEFAULT_LAYOUT: r"^[0-9]+ [0-9a-z]+ (eni-[^ ]+|-) ([^ ]+ ){9}(ACCEPT|REJECT|-) [A-Z]+( |$)",
    _GUIDE_LAYOUT: r"^[0-9]+ vpc-[^ ]+ subnet-[^ ]+ [^ ]+ eni-([^ ]+ ){14}(ACCEPT|REJECT|-)"
    r" [^ ]+ [A-Z]+$",
}
_HEADER = r"^([a-z0-9-]+ )*(pkt-)?(src|dst)addr( [a-z0-9-]+)+$"
_KEYWORD, _TIME = "(eni-[0-9a-f]|ACCEPT|REJECT|NODATA|SKIPDATA)", "(^| )1[0-9]{8,9}( |$)"
_LINE_PATTERN = rf"{_HEADER}|^[^{{=,]*({_KEYWORD}[^=,]*{_TIME}|{_TIME}[^=,]*{_KEYWORD})"
_REQUIRED_FIELDS = ("start", "protocol", "bytes")
_FIELDS = (
    *(
        *_REQUIRED_FIELDS,
        "end",
        "packets",
        "srcaddr",
        "dstaddr",
        "pkt-srcaddr",
        "pkt-dstaddr",
        "srcport",
    ),
    *("dstport", "action", "log-status", "tcp-flags", "interface-id"),
)


def _split_lines(lines: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    """Split by the latest header. S3 files begin with one; CloudWatch exports have none."""
    is_header = TEXT.str.contains(_HEADER)
    layout = pl.when(is_header).then(TEXT).forward_fill()
    lines = lines.with_columns(layout=layout).filter(~is_header)
    if lines["layout"].has_nulls():
        configured = context.columns.get("aws_format")
        guesses = [pl.when(TEXT.str.contains(p)).then(pl.lit(f)) for f, p in _LAYOUTS.items()]
        lines = lines.with_columns(layout=pl.coalesce("layout", pl.lit(configured), *guesses))
        unknown = "AWS's fields in an unknown order: give aws_format under [columns]"
        lines = filter_lines(lines, pl.col("layout").is_not_null(), context, unknown, damaged=True)
    reason = "wrong number of fields"
    chunks = [pl.DataFrame(schema={LINE: pl.Int64})]
    for (fields,), group in lines.partition_by("layout", as_dict=True).items():
        names = re.findall(r"[\w-]+", fields)
        if missing := [name for name in _REQUIRED_FIELDS if name not in names]:
            advice = "add it to the flow log's format"
            raise InputError(f"{context.name}: no {missing[0]} field; {advice}")
        indexes = {normalize_column_name(n): names.index(n) for n in _FIELDS if n in names}
        rows = split_by_index(group, " ", indexes | {"last": len(names) - 1})
        chunks.append(
            filter_lines(rows, pl.col("last").is_not_null(), context, reason, damaged=True)
        )
    return pl.concat(chunks, how="diagonal")


def _convert_rows(columns: RawColumns) -> Columns:
    status = columns.get_raw("log_status")
    if (status == "SKIPDATA").any():
        description = "AWS marks some intervals SKIPDATA: it left flows out there."
        record_coverage_gap(columns, "records lost", description)
    columns.reject(status.is_in(["NODATA", "SKIPDATA"]), "interval with no data", damaged=False)
    # Behind a NAT gateway or secondary address, only the pkt-* fields hold the hosts' addresses.
    columns.rows = columns.rows.with_columns(
        src=columns.get_text("pkt_srcaddr").fill_null(columns.get_raw("srcaddr")),
        dst=columns.get_text("pkt_dstaddr").fill_null(columns.get_raw("dstaddr")),
        sport=columns.get_raw("srcport"),
        dport=columns.get_raw("dstport"),
        proto=columns.get_raw("protocol"),
    )
    endpoints, start = read_endpoints(columns), read_times(columns, "start")
    packets = columns.read_count("packets", required=False)
    end_column = "end" if columns.has("end") else "start"
    flags = columns.read_count("tcp_flags", required=False, max_value=255, description="TCP flags")
    # AWS logs ACK only as part of SYN-ACK, so it is implied in records without SYN.
    flags = select_where((flags & SYN) == 0, flags | ACK, flags)
    return {
        **endpoints,
        "start": start,
        "duration": columns.compute_duration(start, read_times(columns, end_column)),
        **build_one_way_counters(packets),
        "src_bytes": columns.read_count("bytes"),
        "dst_bytes": pl.lit(0),
        "state": columns.get_text("action"),
        "src_flags": select_where(endpoints["proto"] == "tcp", flags),
        "coarse": pl.lit(True),
        "denied": columns.get_raw("action").eq_missing("REJECT"),
        # Independent of the file name: AWS starts a randomly named file every few minutes.
        "observer": compute_observer_id(columns, "AWS", ["interface_id"]),
    }


AWS = TextFormat(
    name="AWS VPC",
    matches=lambda names: {"srcaddr", "dstaddr", "start", "bytes", "protocol"} <= set(names),
    columns=_FIELDS,
    convert=_convert_rows,
)
AWS_LINES = LineFormat(
    AWS,
    _LINE_PATTERN,
    _split_lines,
    seed_from_head=True,
    pattern_after_header=rf"{_HEADER}|^[^ ]+( [^ ]+){{4,}}$",
    context=lambda lines: lines.filter(TEXT.str.contains(_HEADER)).tail(1),
)
AWS_JSON = create_json_line_format(AWS, r'"(log[-_]status|interface[-_]id)"\s*:')
