"""dnsmasq and Pi-hole query logs. Each answer is a separate line without the client address."""

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.read.columns import RawColumns
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.formats.line_format import TEXT, LineFormat, filter_lines, split_message
from stoutflow.read.formats.name_events import emit_dns_events, extract_addresses
from stoutflow.read.syslog import read_log_times

# With log-queries=extra, each line starts with its query's number, client and port.
_EXTRA_PREFIX = r"(?:(?:UDP|TCP) )?[0-9]+ [^ ]+/[0-9]+ "
_BLOCK_VERBS = "(?:gravity|regex|exactly|special) [a-z]+(?: upstream)?"
_ANSWER_VERBS = "reply|cached|cached-stale|config|/[^ ]+|DHCP|blocked"
_QUERY_VERB = r"query\[[^ ]+\]"
_LOOKBACK_LINES = 500  # maximum distance from a query to its answer across blocks
_VALUE = pl.col("value")


def _split_lines(lines: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    text = TEXT.str.replace(f"^{_EXTRA_PREFIX}", "").str.replace(f"^{_BLOCK_VERBS}", "blocked")
    rows = split_message(lines, " ", {"verb": 0, "name": 1, "value": 3}, text)
    rows = rows.with_columns(extra=lines["text"].str.extract(f"^{_EXTRA_PREFIX}", 0))
    rows = filter_lines(rows, pl.col("verb") != "forwarded", context)
    is_query, name = pl.col("verb").str.starts_with("query["), pl.col("name").str.to_lowercase()
    # Answers that follow a CNAME belong to the queried name.
    same_answer = (_VALUE.shift() == "<CNAME>") | (name == name.shift())
    continues = (~is_query & ~is_query.shift() & same_answer).fill_null(False)
    rows = rows.with_columns(is_query=is_query, name=pl.when(~continues).then(name))
    rows = rows.with_columns(pl.col("name").forward_fill())
    rows = rows.with_columns(query=pl.coalesce("extra", "name")).with_row_index()
    query_index = pl.when("is_query").then("index").forward_fill().over("query")
    question = rows.select(pl.col("name", "verb", "value").gather(query_index))
    rows = rows.with_columns(
        name=question["name"],
        client=question["value"],
        client_port=pl.col("extra").str.extract("/([0-9]+) "),
        query_type=question["verb"].str.strip_prefix("query[").str.strip_suffix("]"),
    )
    rows = filter_lines(rows, _VALUE.ne_missing("<CNAME>"), context, "alias within an answer")
    has_query = pl.col("is_query") | pl.col("name").is_not_null()
    return filter_lines(rows, has_query, context, "answer to no query")


def _convert_rows(columns: RawColumns) -> Columns:
    failed = _VALUE.is_in(["NXDOMAIN", "SERVFAIL", "REFUSED"])
    rcode = pl.when(failed).then(_VALUE).otherwise(pl.lit("NOERROR"))
    # A blocked name may exist, so it is not reported as NXDOMAIN.
    rcode = pl.when(pl.col("verb") == "blocked").then(pl.lit("REFUSED")).otherwise(rcode)
    when_answer = pl.when(~pl.col("is_query"))
    return emit_dns_events(
        columns,
        read_log_times(columns),
        query_type=pl.col("query_type").str.strip_prefix("type="),
        rcode=when_answer.then(rcode),
        answers=extract_addresses(when_answer.then(_VALUE)),
    )


DNSMASQ_LINES = LineFormat(
    TextFormat("dnsmasq", convert=_convert_rows),
    rf"^(?:{_EXTRA_PREFIX})?(?:{_QUERY_VERB} |forwarded [^ ]+ to "
    rf"|(?:{_ANSWER_VERBS}|{_BLOCK_VERBS}) [^ ]+ is )",
    _split_lines,
    context=lambda lines: lines.tail(_LOOKBACK_LINES),
    stamped=True,
)
