"""Unbound query and reply logs, which omit the resolved addresses."""

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.read.columns import RawColumns
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.formats.line_format import TEXT, LineFormat, filter_lines, split_message
from stoutflow.read.formats.name_events import emit_dns_events
from stoutflow.read.syslog import read_log_times

_PREFIX_PATTERN = r"^(?:\[[0-9]{10}\] )?(?:unbound)?\[[0-9]+:[0-9a-f]+\] [a-z]+: "
_QUERY_PATTERN = r"^[0-9a-f.:]+ [^ ]+ [A-Z0-9]+ [A-Z]+( |$)"


def _split_lines(lines: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    lines = lines.with_columns(
        TEXT.str.replace(_PREFIX_PATTERN, ""), seconds=TEXT.str.extract(r"^\[([0-9]{10})\]")
    )
    lines = filter_lines(lines, TEXT.str.contains(_QUERY_PATTERN), context)
    rows = split_message(lines, " ", {"client": 0, "name": 1, "query_type": 2, "rcode": 4})
    return rows.with_columns(pl.col("timestamp").fill_null(lines["seconds"]))


def _convert_rows(columns: RawColumns) -> Columns:
    return emit_dns_events(columns, read_log_times(columns))


UNBOUND_LINES = LineFormat(
    TextFormat("Unbound", convert=_convert_rows), _PREFIX_PATTERN, _split_lines, stamped=True
)
