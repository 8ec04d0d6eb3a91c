"""The fields of DETAIL_SCHEMA in ECS events, including those of Filebeat's Zeek module."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from stoutflow.flows.hostnames import UNNAMED_SERVER
from stoutflow.flows.ledger import ReadContext
from stoutflow.read.columns import RawColumns, is_set
from stoutflow.read.delimited import normalize_column_name
from stoutflow.read.details import (
    Fields,
    extract_referrer_host,
    extract_request_path,
    fill_absent,
    is_sensor_signature,
    normalize_certificate_hash,
    normalize_mime_type,
    reverse_distinguished_name,
)
from stoutflow.read.events import build_detail_events
from stoutflow.read.formats.zeek_details import DETAIL_LOGS
from stoutflow.read.syslog import read_log_times

# For each of Zeek's logs, its fields by their keys under "zeek.LOG"
_ZEEK_KEYS = {
    "ssh": {"client": "client", "auth_success": "auth.success", "auth_attempts": "auth.attempts"},
    "kerberos": {name: name for name in ("request_type", "client", "service", "success", "cipher")}
    | {"error_msg": "error.msg"},
    "ntlm": {name: name for name in ("username", "hostname", "success")} | {"domainname": "domain"},
    "smb_mapping": {name: name for name in ("path", "share_type")},
    "smb_files": {name: name for name in ("action", "path", "name")},
    "dce_rpc": {name: name for name in ("endpoint", "operation")},
    "notice": {name: name for name in ("note", "msg")},
}
# Each group of paths is parsed only in a block that contains its key.
DETAIL_PATHS = {
    "http": (
        *("url.original", "url.path", "url.query", "user_agent.original", "http.request.referrer"),
        *("http.request.body.bytes", "http.response.status_code", "http.response.mime_type"),
        *("zeek.http.trans_depth", "zeek.http.resp_mime_types"),
    ),
    "tls": (
        *("tls.client.ja3", "tls.client.ja4", "tls.server.subject", "tls.server.issuer"),
        *("tls.server.hash.sha1", "tls.server.hash.sha256"),
    ),
    "rule": ("rule.name", "rule.category", "event.severity"),
    **{log: tuple(f"zeek.{log}.{key}" for key in _ZEEK_KEYS[log].values()) for log in _ZEEK_KEYS},
}


def _get_value(columns: RawColumns, path: str) -> pl.Expr:
    name = normalize_column_name(path)
    if not columns.has(name):
        return pl.lit(None, pl.String)
    return pl.when(is_set(pl.col(name))).then(name)


def build_request_details(columns: RawColumns) -> Fields:
    """ECS omits a header that was not mapped too, so only Zeek's events can show its absence."""
    get_value = partial(_get_value, columns)
    method = get_value("http.request.method").str.to_uppercase()
    is_zeek = get_value("zeek.http.trans_depth").is_not_null() & method.is_not_null()
    path = get_value("url.path") + ("?" + get_value("url.query")).fill_null("")
    mime_type = pl.coalesce(
        map(get_value, ("zeek.http.resp_mime_types", "http.response.mime_type"))
    )
    digest = pl.coalesce(map(get_value, ("tls.server.hash.sha256", "tls.server.hash.sha1")))
    is_suricata = get_value("suricata.eve.flow_id").is_not_null()
    names = {name: get_value(f"tls.server.{name}") for name in ("subject", "issuer")}
    return {
        "operation": method,
        "resource": extract_request_path(get_value("url.original")).fill_null(path),
        "status": get_value("http.response.status_code"),
        "agent": fill_absent(get_value("user_agent.original"), is_zeek),
        "referrer": extract_referrer_host(fill_absent(get_value("http.request.referrer"), is_zeek)),
        "file_type": normalize_mime_type(mime_type),
        "request_bytes": get_value("http.request.body.bytes").cast(pl.Int64, strict=False),
        "ja3": get_value("tls.client.ja3").str.to_lowercase(),
        "ja4": get_value("tls.client.ja4"),
        "certificate_hash": normalize_certificate_hash(digest),
        **{
            name: pl.when(is_suricata).then(reverse_distinguished_name(text)).otherwise(text)
            for name, text in names.items()
        },
    }


def parse_detail_events(rows: pl.DataFrame, context: ReadContext) -> Iterator[pl.DataFrame]:
    """Convert alerts, logins, file operations and calls. `rows` have the ECS reader's aliases."""
    columns = RawColumns(rows, context)
    get_value = partial(_get_value, columns)
    common = {"client": "src", "client_port": "sport", "server": "dst", "server_port": "dport"}
    endpoints = {name: get_value(alias) for name, alias in common.items()}
    endpoints |= {"origin_id": get_value("id"), "proto": get_value("proto").fill_null("tcp")}
    parts = [
        endpoints | _build_zeek_fields(columns, log)
        for log in _ZEEK_KEYS
        if columns.get_raw(*map(normalize_column_name, DETAIL_PATHS[log])).count()
    ]
    if columns.get_raw("rule_name").count():
        is_alert = (get_value("event.kind") == "alert") & get_value("zeek.notice.note").is_null()
        alert = {
            "where": is_alert & is_sensor_signature(get_value("rule.name")),
            "kind": pl.lit("alert"),
            "server": get_value("dst").fill_null(UNNAMED_SERVER),
            "operation": get_value("rule.name"),
            "resource": get_value("rule.category"),
            "status": get_value("event.severity"),
        }
        parts.append(endpoints | alert)
    if parts:
        seconds = read_log_times(columns, columns.get_text("@timestamp")).dt.epoch("us") / 1e6
        rows = rows.with_columns(seconds=seconds.cast(pl.String)).filter(columns.usable)
        yield build_detail_events(RawColumns(rows, context), "seconds", parts)


def _build_zeek_fields(columns: RawColumns, log: str) -> Fields:
    paths = {name: f"zeek.{log}.{key}" for name, key in _ZEEK_KEYS[log].items()}
    paths |= {"id_orig_h": "src", "id_resp_h": "dst", "id_resp_p": "dport"}
    return DETAIL_LOGS[log].build_fields(lambda name: _get_value(columns, paths.get(name, "")))
