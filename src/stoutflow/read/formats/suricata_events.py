"""Protocol events in EVE: dns (formats 2 and 3), tls, quic, http and those of DETAIL_EVENTS."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from stoutflow.flows.events import COMMON_NAME_PATTERN, EVENT_KIND
from stoutflow.flows.ledger import ReadContext
from stoutflow.read.columns import RawColumns
from stoutflow.read.details import extract_aliases
from stoutflow.read.events import (
    build_detail_events,
    build_events,
    build_request_fields,
    is_dns_port,
    parse_leases,
    parse_without_warnings,
)
from stoutflow.read.formats.suricata_details import (
    CONNECTION_DETAIL_FIELDS,
    DETAIL_EVENTS,
    FILE_FIELDS,
    NESTED_DETAIL_TYPES,
    attach_files,
    build_http_details,
    build_tls_details,
)
from stoutflow.read.jsontext import split_objects
from stoutflow.read.text import Block, get_nonblank_lines

_ENDPOINT_FIELDS = ("timestamp", "flow_id", "proto", "src_ip", "src_port", "dest_ip", "dest_port")
_CONNECTION_FIELDS = (
    *("event_type", "tls/sni", "tls/subject", "tls/version", "tls/ja3", "tls/ja3s"),
    *("quic/sni", "quic/ja3", "quic/ja4"),
    *("http/hostname", "http/http_method", "http/url", "http/version"),
    *CONNECTION_DETAIL_FIELDS,
)
_LOOKUP_FIELDS = ("dns/type", "dns/rrname", "dns/rrtype", "dns/rcode", "http/version")
_LEASE_FIELDS = ("timestamp", "dhcp/dhcp_type", "dhcp/client_mac", "dhcp/assigned_ip")
_ADDRESS_TYPES, _DATA_TYPES = ("A", "AAAA"), ("CNAME", "TXT", "NULL", "MX", "PTR", "NS")
_RECORDS = pl.List(pl.Struct(dict.fromkeys(("rrname", "rrtype", "rdata"), pl.String)))
_NESTED_TYPES = {
    "dns/queries": _RECORDS,
    "dns/answers": _RECORDS,
    "dns/grouped": pl.Struct(dict.fromkeys((*_ADDRESS_TYPES, *_DATA_TYPES), pl.List(pl.String))),
}


def parse_eve_events(block: Block, context: ReadContext) -> Iterator[pl.DataFrame]:
    lines = get_nonblank_lines(block)
    kind = lines["text"].str.extract(r'"event_type"\s*:\s*"(\w+)"')
    if (leases := lines.filter(kind == "dhcp")).height:
        columns = RawColumns(split_objects(leases, _LEASE_FIELDS)[0], context)
        is_granted = columns.get_text("dhcp/dhcp_type") == "ack"
        addresses = columns.get_text("dhcp/assigned_ip")
        yield parse_leases(columns, "timestamp", addresses, "dhcp/client_mac", is_granted)
    if (connections := lines.filter(kind.is_in(["tls", "quic", "http"]))).height:
        rows, _ = split_objects(connections, (*_ENDPOINT_FIELDS, *_CONNECTION_FIELDS))
        rows = attach_files(rows, split_objects(lines.filter(kind == "fileinfo"), FILE_FIELDS)[0])
        yield build_events(RawColumns(rows, context), "timestamp", _build_connection_fields())
    if (lookups := lines.filter(kind == "dns")).height:
        rows, _ = split_objects(
            lookups, (*_ENDPOINT_FIELDS, *_LOOKUP_FIELDS, *_NESTED_TYPES), _NESTED_TYPES
        )
        rows = rows.with_columns(question_index=pl.int_ranges(pl.col("dns/queries").list.len()))
        rows = rows.explode("dns/queries", "question_index", empty_as_null=True, keep_nulls=True)
        yield build_events(RawColumns(rows, context), "timestamp", [_build_lookup_fields()])
    for event_type in DETAIL_EVENTS:
        if (selected := lines.filter(kind == event_type)).height:
            yield from parse_without_warnings(
                partial(_parse_details, selected, event_type), context
            )


def _parse_details(
    lines: pl.DataFrame, event_type: str, context: ReadContext
) -> Iterator[pl.DataFrame]:
    fields, build_parts = DETAIL_EVENTS[event_type]
    rows, _ = split_objects(lines, (*_ENDPOINT_FIELDS, *fields), NESTED_DETAIL_TYPES)
    parts = [
        _build_endpoint_fields(part.pop("is_swapped", pl.lit(False))) | part
        for part in build_parts()
    ]
    yield build_detail_events(RawColumns(rows, context), "timestamp", parts)


def _build_endpoint_fields(is_swapped: pl.Expr) -> dict[str, pl.Expr]:
    return {
        "proto": pl.col("proto"),
        "client": pl.when(is_swapped).then("dest_ip").otherwise("src_ip"),
        "client_port": pl.when(is_swapped).then("dest_port").otherwise("src_port"),
        "server": pl.when(is_swapped).then("src_ip").otherwise("dest_ip"),
        "server_port": pl.when(is_swapped).then("src_port").otherwise("dest_port"),
        "origin_id": pl.col("flow_id"),
    }


def _build_connection_fields() -> list[dict[str, pl.Expr]]:
    def has_value(column: str) -> pl.Expr:
        return pl.col(column).is_not_null()

    kind, endpoints = pl.col("event_type"), _build_endpoint_fields(pl.lit(False))
    name = pl.coalesce("tls/sni", "quic/sni")
    # A missing name is evidence only where one would be logged: the short form of a tls event has
    # neither name nor version, and JA3S without JA3 means that only the server was observed.
    tls_hello = has_value("tls/version") & (has_value("tls/ja3") | ~has_value("tls/ja3s"))
    hello = {
        "where": name.is_not_null() | tls_hello | has_value("quic/ja3") | has_value("quic/ja4"),
        "kind": kind.cast(EVENT_KIND, strict=False),
        "name": name,
        "certified": pl.col("tls/subject").str.extract(COMMON_NAME_PATTERN),
    }
    short_form = {
        "where": has_value("tls/subject") & ~hello["where"],
        "kind": kind.cast(EVENT_KIND, strict=False),
        "certified": hello["certified"],
        "is_client_unobserved": pl.lit(True),
    }
    # HTTP/2 has its host in a header of another name.
    is_request = has_value("http/hostname") | (
        has_value("http/http_method") & pl.col("http/version").ne_missing("2")
    )
    http = build_request_fields(*map(pl.col, ("http/http_method", "http/hostname", "http/url")))
    return [
        endpoints | hello | build_tls_details(),
        endpoints | short_form | build_tls_details(),
        endpoints | http | build_http_details() | {"where": (kind == "http") & is_request},
    ]


def _build_lookup_fields() -> dict[str, pl.Expr]:
    """Each row has one question. A reply's records are assigned to its first question."""
    kind, code, question = pl.col("dns/type"), pl.col("dns/rcode"), pl.col("dns/queries").struct
    # A reply's endpoints have either order, so the ports decide. In a tie, format 3 has the
    # resolver first, unless the lookup used HTTP/2.
    is_reply, src, dest = (
        kind.is_in(["answer", "response"]),
        _rank_resolver_port("src_port"),
        _rank_resolver_port("dest_port"),
    )
    is_resolver_first = (kind == "response") & pl.col("http/version").is_null()
    is_swapped = is_reply & ((src < dest) | ((src == dest) & is_resolver_first))

    # Either list of records may be disabled.
    def get_record_data(kinds: tuple[str, ...], detailed: pl.Expr) -> pl.Expr:
        from_answers = pl.col("dns/answers").list.eval(record["rdata"].filter(detailed))
        groups = (pl.col("dns/grouped").struct[kind].fill_null([]) for kind in kinds)
        is_first_question = is_reply & (pl.col("question_index").fill_null(0) == 0)
        return pl.when(is_first_question).then(pl.coalesce(from_answers, pl.concat_list(groups)))

    record = pl.element().struct
    is_address = record["rrtype"].is_in(_ADDRESS_TYPES)
    return _build_endpoint_fields(is_swapped) | {
        "where": is_dns_port(pl.col("src_port")) & is_dns_port(pl.col("dest_port")),
        "kind": pl.lit("dns"),
        "name": pl.coalesce("dns/rrname", question["rrname"]),
        "query_type": pl.coalesce("dns/rrtype", question["rrtype"]),
        "rcode": pl.when(is_reply).then(code.fill_null("NOERROR")),
        "answers": get_record_data(_ADDRESS_TYPES, is_address),
        "aliases": extract_aliases(
            get_record_data(("CNAME",), record["rrtype"] == "CNAME").list.join(",")
        ),
        "answer_bytes": get_record_data(_DATA_TYPES, ~is_address).list.join("").str.len_bytes(),
    }


def _rank_resolver_port(column: str) -> pl.Expr:
    """A lower rank means that the port is more likely a resolver's."""
    port = pl.col(column).cast(pl.Int32, strict=False).fill_null(1 << 16)
    return pl.sum_horizontal(port != 53, ~port.is_in([53, 443, 853]), port >= 1024)
