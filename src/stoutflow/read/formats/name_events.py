"""Hostname and process events from the rows of vendor logs."""

import polars as pl

from stoutflow.flows.addresses import normalize_addresses
from stoutflow.flows.events import normalize_events
from stoutflow.flows.hostnames import UNNAMED_SERVER
from stoutflow.read.columns import RawColumns
from stoutflow.read.events import read_reply_codes
from stoutflow.read.format import Columns

type _Field = pl.Expr | pl.Series
# Matching whole tokens excludes addresses that are substrings of a hostname.
_TOKEN_PATTERN = r"[\w.:-]+"
_ADDRESS_PATTERN = r"^([0-9]+(\.[0-9]+){3}|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*)$"
_SINKHOLE_ADDRESSES = ["0.0.0.0", "::"]


def _emit_events(columns: RawColumns, mask: pl.Series, times: pl.Series, **fields: _Field) -> None:
    """Emit an event for each usable row in `mask`. See `normalize_events` for `fields`."""
    mask = mask.fill_null(False) & columns.usable
    if not mask.any():
        return
    defaults: Columns = {"server": pl.lit(None, pl.String), "time": times.dt.epoch("us") / 1e6}
    rows = columns.rows.with_columns(**defaults | fields).select(*defaults | fields)
    columns.reject(mask & normalize_addresses(rows["client"]).is_null(), "bad address")
    server = normalize_addresses(rows["server"]).fill_null(UNNAMED_SERVER)
    rows = rows.with_columns(server=server).filter(mask & columns.usable)
    columns.context.events.append(normalize_events(rows))


def emit_name_events(
    columns: RawColumns, times: pl.Series, mask: pl.Series | None = None, **fields: _Field
) -> Columns:
    """Emit events for the rows in `mask` (default: all), and exclude those rows from flows."""
    mask = columns.usable if mask is None else mask
    _emit_events(columns, mask, times, **fields)
    columns.reject(mask, "read for its name, not as a flow", damaged=False)
    return {}


def emit_dns_events(
    columns: RawColumns, times: pl.Series, mask: pl.Series | None = None, **fields: _Field
) -> Columns:
    """Call `emit_name_events` for DNS. Columns named like event fields are the defaults."""
    names = ("client", "client_port", "server", "name", "query_type")
    inferred: Columns = {name: pl.col(name) for name in names if columns.has(name)}
    if columns.has("rcode"):
        inferred["rcode"] = read_reply_codes(columns, columns.get_raw("rcode"))
    defaults = {"kind": pl.lit("dns"), "proto": pl.lit("udp"), "server_port": pl.lit(53)}
    return emit_name_events(columns, times, mask, **defaults | inferred | fields)


def emit_process_events(
    columns: RawColumns, initiated: pl.Series, times: pl.Series, endpoints: dict[str, pl.Series]
) -> None:
    null, process = pl.lit(None, pl.String), columns.get_raw("process")
    keys = {"proto": "proto", "client": "src_ip", "server": "dst_ip", "server_port": "dst_port"}
    fields = {field: endpoints[key] for field, key in keys.items()}
    mask = initiated & process.is_not_null()
    _emit_events(columns, mask, times, kind=null, name=null, **fields, process=process)


def extract_addresses(text: pl.Expr) -> pl.Expr:
    token = pl.element()
    is_answer = token.str.contains(_ADDRESS_PATTERN) & ~token.is_in(_SINKHOLE_ADDRESSES)
    return text.str.extract_all(_TOKEN_PATTERN).list.eval(token.filter(is_answer))
