"""Sysmon network connections (event 3) and DNS queries (event 22), as XML or JSON."""

import zlib

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.flows.schema import SYN
from stoutflow.read.columns import RawColumns, map_distinct_values, select_where
from stoutflow.read.delimited import LINE
from stoutflow.read.format import Columns, TextFormat, compute_observer_id
from stoutflow.read.formats.line_format import TEXT, LineFormat, filter_lines
from stoutflow.read.formats.name_events import (
    emit_dns_events,
    emit_process_events,
    extract_addresses,
)
from stoutflow.read.sessions import read_endpoints, record_missing_sizes
from stoutflow.read.syslog import read_log_times

_CONNECTION_FIELDS = {
    **{"src": "SourceIp", "sport": "SourcePort", "dst": "DestinationIp"},
    **{"dport": "DestinationPort", "proto": "Protocol", "initiated": "Initiated"},
}
_QUERY_FIELDS = {"name": "QueryName", "status": "QueryStatus", "results": "QueryResults"}
_COMPUTER_KEY = r'(?:<Computer>|"(?:[cC]omputer(?:_name|Name)?|Hostname)"\s*:\s*")'
_COMPUTER_NAME = TEXT.str.extract(f'{_COMPUTER_KEY}[^<"]*', 0).str.replace(_COMPUTER_KEY, "")
_RCODES = {"0": "NOERROR", "9501": "NOERROR", "9003": "NXDOMAIN"}  # 9501: no record of that type
_ESCAPES = {"\\\\": "\\", "\\/": "/", "&amp;": "&", "&apos;": "'", "&lt;": "<", "&gt;": ">"}
_IS_CONNECTION = TEXT.str.contains("""[dD]estinationIp['"]""")
_NON_HOST_ADDRESS = r"^(127\.|0\.|169\.254\.|22[4-9]\.|23[0-9]\.|255\.|0?:|fe80|ff)"
_MAX_TRACKED_COMPUTERS, _MAX_WARNING_COUNT = 10_000, 20


def _extract_field(name: str, texts: pl.Series) -> pl.Series:
    """Extract `name` at any depth. Log shippers keep field names, or lowercase the initial."""
    if texts.str.starts_with("<").all():
        return texts.str.extract(f"""{name}['"]>[^<]*""", 0).str.slice(len(name) + 2)
    values = texts.str.extract(rf'"{name}"\s*:\s*(?:"(?:[^"\\]|\\.)*|[a-z0-9]+)', 0)
    values = values.str.slice(len(name) + 2).str.strip_chars_start(" :").str.strip_prefix('"')
    if values.has_nulls() and name[0].isupper():
        return values.fill_null(_extract_field(name[0].lower() + name[1:], texts))
    return values


def _parse_events(lines: pl.DataFrame, fields: dict[str, str]) -> pl.DataFrame:
    texts = lines["text"]
    return lines.select(
        pl.col("line").alias(LINE),
        timestamp=_extract_field("UtcTime", texts).str.strip_suffix("Z") + "Z",
        process=_extract_field("Image", texts).str.replace_many(_ESCAPES),
        computer=_COMPUTER_NAME.fill_null("?"),
        **{name: _extract_field(field, texts) for name, field in fields.items()},
    )


def _split_lines(lines: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    lines = filter_lines(
        lines, TEXT.str.contains(r"(\}|</Event>)$"), context, "cut short", damaged=True
    )
    lines = filter_lines(lines, _IS_CONNECTION | TEXT.str.contains("""[qQ]ueryName['"]"""), context)
    classified = lines.with_columns(kind=_IS_CONNECTION, xml=TEXT.str.starts_with("<"))
    groups = classified.partition_by("kind", "xml", as_dict=True)
    if not groups:
        return lines
    chunks = [_parse_events(lines.clear(), _CONNECTION_FIELDS)]
    for (is_connection, _), group in groups.items():
        chunks.append(_parse_events(group, _CONNECTION_FIELDS if is_connection else _QUERY_FIELDS))
    rows = pl.concat(chunks, how="diagonal").sort(LINE, maintain_order=True)
    return add_client_addresses(rows, pl.col("initiated") == "true")


def add_client_addresses(rows: pl.DataFrame, initiated: pl.Expr) -> pl.DataFrame:
    """Add `client`: the source address of the nearest connection of the same `computer`."""
    is_host = initiated & ~pl.col("src").str.contains(_NON_HOST_ADDRESS)
    rows = rows.with_columns(client=pl.when(is_host).then("src"))
    client = pl.col("client")
    families = (pl.when(~client.str.contains(":", literal=True)).then(client), client)
    nearest = (address.forward_fill().backward_fill().over("computer") for address in families)
    return rows.with_columns(client=pl.coalesce(nearest))


def fill_missing_clients(columns: RawColumns, clients: pl.Series, is_query: pl.Series) -> pl.Series:
    """Give a computer with no known address a loopback one, so that its queries are analyzed."""
    computers = select_where(
        is_query & clients.is_null(), columns.get_raw("computer").fill_null("?")
    )
    for name in computers.drop_nulls().unique().sort().head(_MAX_WARNING_COUNT):
        columns.context.ledger.warn(
            f"no connection shows the address of the computer {name[:80]!r}, so its DNS queries"
            f" stand under {_derive_loopback_address(name)} and name no flows"
        )
    return clients.fill_null(map_distinct_values(computers, _derive_loopback_address, pl.String))


def _derive_loopback_address(computer: str) -> str:
    checksum = zlib.crc32(computer.lower().encode(errors="replace"))
    return f"127.{1 + checksum % 254}.{checksum >> 8 & 255}.{1 + (checksum >> 16) % 254}"


def _select_address_lines(lines: pl.DataFrame) -> pl.DataFrame:
    """Return the latest connection event that contains each computer's address."""
    separator = r"""['"](?:>|\s*:\s*")"""
    has_address = TEXT.str.contains(r"""nitiated['"][>: "]+true""")
    has_address &= ~TEXT.str.contains(f"ourceIp{separator}{_NON_HOST_ADDRESS[1:]}")
    latest = _COMPUTER_NAME.is_last_distinct()
    return lines.filter(has_address).filter(latest).tail(_MAX_TRACKED_COMPUTERS)


def _convert_rows(columns: RawColumns) -> Columns:
    times, is_query = read_log_times(columns), columns.get_raw("name").is_not_null()
    clients = fill_missing_clients(columns, columns.get_raw("client"), is_query)
    records = pl.col("results").str.extract_all("type: +[0-9]+ [^;]*").list.join("")
    emit_dns_events(
        columns,
        times,
        is_query,
        client=clients,
        rcode=pl.col("status").replace_strict(_RCODES, default="SERVFAIL"),
        answers=extract_addresses(pl.col("results")),
        answer_bytes=records.str.replace_all("type: +[0-9]+ ", "").str.len_bytes(),
        process=pl.col("process"),
    )
    endpoints, initiated = read_endpoints(columns), columns.get_raw("initiated").eq_missing("true")
    emit_process_events(columns, initiated, times, endpoints)
    record_missing_sizes(columns, "Sysmon")
    return {
        **endpoints,
        "start": times,
        "byte_layer": pl.lit("ip"),
        # Versions disagree on the source of an accepted connection, so the ports decide.
        "src_flags": select_where(initiated & (endpoints["proto"] == "tcp"), SYN),
        "observer": compute_observer_id(columns, "Sysmon", ["computer"]),
    }


SYSMON_LINES = LineFormat(
    TextFormat("Sysmon", convert=_convert_rows),
    r"""^\{.*"[uU]tcTime"\s*:|^<.*Name=['"]UtcTime['"]""",
    _split_lines,
    context=_select_address_lines,
    seed_from_head=True,
)
