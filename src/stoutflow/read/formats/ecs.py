"""Elastic Common Schema network events, with nested or dotted keys, as JSON or a table."""

from dataclasses import replace
from functools import partial

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.flows.mac_observations import parse_mac_address
from stoutflow.read.columns import DistinctValues, RawColumns, select_where
from stoutflow.read.delimited import normalize_column_name
from stoutflow.read.details import extract_aliases
from stoutflow.read.events import LOCAL_NAME_PORTS, parse_without_warnings
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.formats.ecs_details import (
    DETAIL_PATHS,
    build_request_details,
    parse_detail_events,
)
from stoutflow.read.formats.line_format import create_json_line_format
from stoutflow.read.formats.name_events import (
    emit_dns_events,
    emit_name_events,
    emit_process_events,
    extract_addresses,
)
from stoutflow.read.formats.sysmon import add_client_addresses, fill_missing_clients
from stoutflow.read.formats.zeek import _read_flags
from stoutflow.read.jsontext import split_paths
from stoutflow.read.sessions import (
    DENY_PATTERN,
    read_counters,
    read_endpoints,
    record_missing_sizes,
)
from stoutflow.read.syslog import read_log_times, subtract_seconds

_FIELD_PATHS = {
    "src": ("source.ip", "client.ip"),
    "dst": ("destination.ip", "server.ip"),
    "sport": ("source.port", "client.port"),
    "dport": ("destination.port", "server.port"),
    "proto": ("network.transport", "network.iana_number"),
    "icmp_type": ("zeek.connection.icmp.type", "icmp.type"),
    "nat_dst": ("destination.nat.ip",),
    "nat_dport": ("destination.nat.port",),
    "src_bytes": ("source.bytes", "client.bytes"),
    "dst_bytes": ("destination.bytes", "server.bytes"),
    "src_packets": ("source.packets", "client.packets"),
    "dst_packets": ("destination.packets", "server.packets"),
    "id": ("zeek.session_id", "suricata.eve.flow_id", "flow.id"),
    "history": ("zeek.connection.history",),
    "conn_state": ("zeek.connection.state",),
    "name": ("dns.question.name",),
    "query_type": ("dns.question.type",),
    "rcode": ("dns.response_code",),
    "hello": ("tls.client.server_name", "zeek.ssl.server.name"),
    "process": ("process.executable",),
    "computer": ("host.name",),
}
_OTHER_PATHS = (
    *("@timestamp", "event.start", "event.end", "event.duration", "event.kind", "event.type"),
    *("event.action", "network.protocol", "network.direction", "flow.final", "source.mac"),
    *("zeek.ssl.ssl_history", "zeek.connection.local_orig", "zeek.connection.local_resp"),
    *("observer.name", "dns.id", "dns.resolved_ip", "tls.established", "tls.version"),
    *("url.domain", "http.request.method", "dns.answers"),
)
_COMMON_PATHS = (*(path for paths in _FIELD_PATHS.values() for path in paths), *_OTHER_PATHS)


def _convert_rows(columns: RawColumns) -> Columns:
    columns.rows = columns.rows.with_columns(
        columns.get_text(*map(normalize_column_name, paths)).alias(name)
        for name, paths in _FIELD_PATHS.items()
    )
    columns.context.events += parse_without_warnings(
        partial(parse_detail_events, columns.rows), columns.context
    )
    non_flow = columns.get_text("event_kind").is_in(["alert", "signal", "metric", "pipeline_error"])
    non_flow |= columns.get_raw("dst").is_null() & columns.get_raw("name").is_null()
    columns.reject(non_flow, "not a flow event", damaged=False)
    start, duration = _read_interval(columns)
    outbound = ~columns.get_text("network_direction").is_in(["ingress", "inbound"]).fill_null(False)
    _emit_hostname_events(columns, start, outbound)
    # Protocol logs, such as Zeek's ssh.log, describe a connection that has a separate flow event.
    protocol_log = columns.get_raw("id").is_not_null() | columns.get_text("dns_id").is_not_null()
    protocol_log &= columns.get_text("src_packets", "conn_state").is_null()
    columns.reject(protocol_log, "not a flow event", damaged=False)
    endpoints, counts = read_endpoints(columns), read_counters(columns)
    emit_process_events(columns, outbound, start, endpoints)
    one_way = counts["src_bytes"].is_not_null() & counts["dst_bytes"].is_null()
    event_type, action = (
        columns.get_raw(f"event_{key}").fill_null("") for key in ("type", "action")
    )
    denied = (event_type + " " + action).str.contains(DENY_PATTERN)
    denied &= ~(counts["dst_bytes"] > 0).fill_null(False)
    if (counts["src_bytes"].is_null() & ~denied & columns.usable).any():
        record_missing_sizes(columns, "Some of the ECS input")
    state = columns.get_raw("conn_state")
    zeek = state.is_not_null()
    flags = _read_flags(columns, endpoints["proto"], counts, DistinctValues(state))
    return {
        **endpoints,
        **counts,
        **flags,
        **{name: select_where(one_way, 0, counts[name]) for name in ("dst_bytes", "dst_packets")},
        "packets": select_where(one_way, counts["src_packets"], counts["packets"]),
        "start": start,
        "duration": duration,
        "byte_layer": select_where(
            columns.get_text("suricata_eve_flow_id").is_null(), "ip", "frame"
        ),
        "state": state,
        "service": columns.get_text("network_protocol"),
        "origin_id": columns.get_raw("id"),
        "one_way": one_way,
        # A bidirectional TCP record covers the whole connection, including its handshake.
        "opened": select_where(zeek, flags["opened"], ~one_way & (endpoints["proto"] == "tcp")),
        "totals": zeek | columns.get_text("flow_final").is_not_null(),
        "interim": columns.get_text("flow_final").str.to_lowercase() == "false",
        "denied": denied,
        "src_mac": parse_mac_address(
            pl.lit(columns.get_raw("source_mac").str.replace_all("-", ":"))
        ),
        "src_local": columns.get_text("zeek_connection_local_orig").str.to_lowercase() == "true",
        "dst_local": columns.get_text("zeek_connection_local_resp").str.to_lowercase() == "true",
    }


def _read_interval(columns: RawColumns) -> tuple[pl.Series, pl.Series]:
    nanoseconds, texts = columns.parse_decimals(columns.get_raw("event_duration"))
    duration = columns.validate_durations(nanoseconds / 1e9, texts)
    start = read_log_times(columns, columns.get_text("event_start", "event_end", "@timestamp"))
    if columns.get_text("event_end").count():
        end = read_log_times(columns, columns.get_text("event_end", "event_start", "@timestamp"))
        has_start, has_end = (
            columns.get_text(f"event_{k}").is_not_null() for k in ("start", "end")
        )
        start = select_where(has_end & ~has_start, subtract_seconds(end, duration), start)
        duration = duration.fill_null(
            select_where(has_start & has_end, columns.compute_duration(start, end))
        )
    return start, duration


def _emit_hostname_events(columns: RawColumns, times: pl.Series, outbound: pl.Series) -> None:
    """Emit DNS, TLS and HTTP events. A row with a packet count is always read as a flow."""
    no_counters = columns.get_raw("src_packets").is_null()
    connection: Columns = {
        "client": columns.get_raw("src"),
        "client_port": _read_port(columns, "sport"),
        "server": columns.get_raw("dst"),
        "server_port": _read_port(columns, "dport"),
        "proto": columns.get_raw("proto").fill_null("tcp"),
        "origin_id": columns.get_raw("id"),
    }
    if (is_query := no_counters & columns.get_raw("name").is_not_null()).any():
        local = _read_port(columns, "dport").cast(pl.String).is_in(LOCAL_NAME_PORTS)
        columns.reject(is_query & local, "not a flow event", damaged=False)
        nearest = add_client_addresses(columns.rows, pl.lit(outbound))["client"]
        clients = columns.get_raw("src").fill_null(nearest)
        query_fields: Columns = {
            "client": fill_missing_clients(columns, clients, is_query),
            "server_port": _read_port(columns, "dport").fill_null(53),
            "proto": columns.get_raw("proto").fill_null("udp"),
            "answers": extract_addresses(pl.lit(columns.get_raw("dns_resolved_ip"))),
            "process": columns.get_raw("process"),
            "aliases": _extract_aliases(pl.lit(columns.get_raw("dns_answers"))),
        }
        emit_dns_events(columns, times, is_query, **connection | query_fields)
    hello = columns.get_text("hello", "tls_established", "tls_version").is_not_null()
    method, host = columns.get_text("http_request_method"), columns.get_text("url_domain")
    http_kind = select_where(method.str.to_uppercase() == "CONNECT", "connect", "http")
    emit_name_events(
        columns,
        times,
        no_counters & (hello | method.is_not_null() | host.is_not_null()),
        kind=select_where(hello, "tls", http_kind),
        name=columns.get_raw("hello").fill_null(host),
        # A missing name is evidence only if the ClientHello was observed; only Zeek logs that.
        is_client_unobserved=columns.get_raw("hello").fill_null(host).is_null()
        & ~columns.get_raw("zeek_ssl_ssl_history").str.contains("C").fill_null(False),
        **connection | build_request_details(columns),
    )


def _extract_aliases(answers: pl.Expr) -> pl.Expr:
    """`answers` is the JSON text of a list of records."""
    values = answers.str.extract_all(r'"data":\s*"[^"]*').list.join(",")
    is_reverse = pl.col("query_type").eq_missing("PTR")
    return pl.when(~is_reverse).then(extract_aliases(values.str.replace_all(r'"data":\s*"', "")))


def _split_lines(lines: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    keys = lines["text"].str.extract_many(list(DETAIL_PATHS)).explode().drop_nulls().unique()
    paths = [*_COMMON_PATHS, *(path for key in keys for path in DETAIL_PATHS[key])]
    rows, malformed_lines = split_paths(lines, paths)
    context.skip("bad JSON", malformed_lines)
    return rows


def _read_port(columns: RawColumns, name: str) -> pl.Series:
    return columns.get_raw(name).cast(pl.Float64, strict=False).cast(pl.UInt16, strict=False)


ECS = TextFormat(
    name="ECS",
    matches=lambda names: "@timestamp" in names and {"source_ip", "destination_ip"} <= {*names},
    columns=(*_COMMON_PATHS, *(path for paths in DETAIL_PATHS.values() for path in paths)),
    convert=_convert_rows,
    observers=("observer.name", "computer"),
)
_LINE_PATTERN = (
    r'"(?:destination|server)(?:\.ip"|"\s*:\s*\{)|"dns(?:\.question|"\s*:\s*\{.*"question")'
)
ECS_LINES = replace(create_json_line_format(ECS, _LINE_PATTERN), split=_split_lines)
