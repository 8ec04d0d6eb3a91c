"""BIND query logs, including the response lines that Infoblox adds."""

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.read.columns import RawColumns
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.formats.line_format import TEXT, LineFormat, split_message
from stoutflow.read.formats.name_events import emit_dns_events, extract_addresses
from stoutflow.read.syslog import DATED_TIMESTAMP, read_log_times

_CLIENT_PATTERN = "[0-9a-fA-F.:]+#[0-9]+"
_FIELD_INDEXES = {"name": 0, "query_type": 2, "flags": 3, "last": 4}


def _split_lines(lines: pl.DataFrame, _: ReadContext) -> pl.DataFrame:
    question = TEXT.str.replace("^.*? query: ", "")
    client = TEXT.str.extract(_CLIENT_PATTERN, 0).str.splitn("#", 2).struct
    response, last = pl.col("flags") == "response:", pl.col("last")
    extra_fields = lines.select(
        client=client[0],
        client_port=client[1],
        message_timestamp=TEXT.str.extract(f"^(?:[a-z-]+: )?({DATED_TIMESTAMP})"),
        records=TEXT.str.extract(" response: .*", 0),
    )
    rows = split_message(lines, " ", _FIELD_INDEXES, question).hstack(extra_fields)
    return rows.with_columns(
        timestamp=pl.coalesce("message_timestamp", "timestamp"),
        rcode=pl.when(response).then(last),
        server=pl.when(~response).then(last.str.strip_chars("()")),
    )


def _convert_rows(columns: RawColumns) -> Columns:
    columns.reject(columns.get_raw("flags").is_null(), "wrong number of fields")
    addresses = pl.col("records").str.extract_all(" IN A{1,4} [^ ;]+").list.join(" ")
    return emit_dns_events(columns, read_log_times(columns), answers=extract_addresses(addresses))


BIND_LINES = LineFormat(
    TextFormat("BIND", convert=_convert_rows),
    rf'^[^{{"]*{_CLIENT_PATTERN}[ :].* ?query: ',
    _split_lines,
    stamped=True,
)
