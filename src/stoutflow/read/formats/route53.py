"""Route 53 Resolver query logs."""

import polars as pl

from stoutflow.read.columns import RawColumns
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.formats.line_format import create_json_line_format
from stoutflow.read.formats.name_events import emit_dns_events, extract_addresses
from stoutflow.read.timestamps import read_times

_COLUMNS = ("query_timestamp", "query_name", "query_type", "rcode", "answers", "transport")


def _convert_rows(columns: RawColumns) -> Columns:
    columns.reject(columns.get_raw("query_name").is_null(), "no name")
    answers = pl.lit(columns.get_raw("answers"))
    records = answers.str.extract_all(r'"Rdata": ".*?", "Type": "(?:TXT|NULL|CNAME|MX)"')
    wrapper_bytes = len('"Rdata": "", "Type": "TXT"')
    return emit_dns_events(
        columns,
        read_times(columns, "query_timestamp"),
        client=columns.get_raw("srcaddr"),
        client_port=columns.get_raw("srcport"),
        proto=columns.get_raw("transport").fill_null("udp"),
        name=columns.get_raw("query_name"),
        answers=extract_addresses(answers),
        answer_bytes=records.list.join("").str.len_bytes() - wrapper_bytes * records.list.len(),
    )


ROUTE53_LINES = create_json_line_format(
    TextFormat("Route 53", columns=(*_COLUMNS, "srcaddr", "srcport"), convert=_convert_rows),
    r'"query_timestamp"\s*:',
)
