"""Squid access logs, in the native format or the Common Log Format."""

import polars as pl

from stoutflow.flows.addresses import normalize_addresses
from stoutflow.flows.ledger import ReadContext
from stoutflow.read.columns import RawColumns, select_where
from stoutflow.read.delimited import LINE
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.formats.line_format import TEXT, LineFormat, split_by_index, split_by_pattern
from stoutflow.read.formats.name_events import emit_name_events
from stoutflow.read.syslog import read_log_times, subtract_seconds

_NATIVE_PATTERN = r"^[0-9]{9,10}\.[0-9]{3} +-?[0-9]+ [^ ]+ [A-Z_]+/[0-9-]"
_FIELD_INDEXES = {"timestamp": 0, "elapsed": 1, "client": 2, "method": 5, "url": 6, "route": 8}
# Requires an absolute URL or host:port, which distinguishes a proxy log from a web server log.
_COMMON_LOG_PATTERN = (
    r'^(?P<client>[^ ]+) [^ ]+ [^ ]+ \[(?P<timestamp>[^\]]+)\] "(?P<method>[A-Z]+)'
    r' (?P<url>[a-z]+://[^ ]+|[^ /]+:[0-9]+) [^"]*" [0-9]+ [^ ]+.* [A-Z_]+:[A-Z_]+$'
)
_DEFAULT_PORTS = {"http": "80", "https": "443", "ftp": "21"}


def _split_lines(lines: pl.DataFrame, _: ReadContext) -> pl.DataFrame:
    native = lines["text"].str.contains(_NATIVE_PATTERN)
    rows = split_by_index(lines.filter(native), " ", _FIELD_INDEXES, TEXT.str.replace(" +", " "))
    if native.all():
        return rows
    common_rows = split_by_pattern(lines.filter(~native), _COMMON_LOG_PATTERN)
    return pl.concat([rows, common_rows], how="diagonal").sort(LINE)


def _parse_targets(columns: RawColumns) -> pl.DataFrame:
    """Return each row's `kind`, `server`, `port` and `name`, parsing distinct targets once."""
    url_prefix = columns.get_raw("url").str.extract("^(?:[a-z]+://)?[^/?#]*", 0)
    rows = pl.select(url_prefix, columns.get_raw("route"), columns.get_raw("method"))
    key = rows.hash_rows()
    is_first = key.is_first_distinct()
    url_prefix, route, method = rows.filter(is_first)
    scheme = url_prefix.str.extract("^([a-z]+)://")
    default_port = scheme.replace_strict(_DEFAULT_PORTS, default=None)
    direct = route.str.extract("^[A-Z_]*(?:DIRECT|DST|PINNED)/(.*)")
    server = normalize_addresses(direct)
    tunnel = (method == "CONNECT") | (scheme == "https")
    targets = {
        # Without a server address, the request is attributed to the proxy.
        "kind": select_where(server.is_null(), "connect", select_where(tunnel, "tls", "http")),
        "server": server,
        "port": url_prefix.str.extract(":([0-9]+)$").fill_null(default_port),
        "name": url_prefix.str.replace("^[a-z]+://(?:.*@)?", "").str.replace(":[0-9]+$", ""),
    }
    indexes = key.replace_strict(key.filter(is_first), pl.int_range(len(url_prefix), eager=True))
    return pl.DataFrame(targets)[indexes]


def _convert_rows(columns: RawColumns) -> Columns:
    url = columns.get_raw("url")
    columns.reject(url.is_null(), "wrong number of fields")
    columns.reject(url.str.starts_with("error:"), "no request was made", damaged=False)
    kind, server, port, name = _parse_targets(columns)
    elapsed = columns.get_raw("elapsed").cast(pl.UInt32, strict=False) / 1000
    return emit_name_events(
        columns,
        subtract_seconds(read_log_times(columns), elapsed),  # logged at completion
        kind=kind,
        proto=pl.lit("tcp"),
        client=columns.get_raw("client"),
        server=server,
        server_port=port,
        name=name,
        # The log has no client port, so flows are matched to the name by server address.
        answers=pl.concat_list(pl.lit(server)).list.drop_nulls(),
    )


SQUID_LINES = LineFormat(
    TextFormat("Squid", convert=_convert_rows),
    f"{_NATIVE_PATTERN}|{_COMMON_LOG_PATTERN}",
    _split_lines,
)
