"""Events in Zeek's dns, ssl, quic, http, dhcp and detail logs, and discovery of those files."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import polars as pl

from stoutflow.flows.addresses import IPV4_LIST_PATTERN
from stoutflow.flows.encoding import TEXT, DistinctText
from stoutflow.flows.events import COMMON_NAME_PATTERN, EVENT_KIND, NO_NAME, SENSOR_FIELD
from stoutflow.flows.ledger import ReadContext
from stoutflow.read.columns import RawColumns, is_set
from stoutflow.read.delimited import (
    FIELDS_PREFIX,
    Header,
    find_header,
    find_lines_containing,
    normalize_column_name,
    split_zeek_rows,
)
from stoutflow.read.details import extract_aliases
from stoutflow.read.events import (
    build_detail_events,
    build_events,
    build_request_fields,
    is_dns_port,
    parse_leases,
    parse_without_warnings,
)
from stoutflow.read.formats.zeek import is_zeek
from stoutflow.read.formats.zeek_details import (
    DETAIL_LOGS,
    HTTP_DETAIL_FIELDS,
    TLS_DETAIL_FIELDS,
    GetField,
    build_http_details,
    build_tls_details,
)
from stoutflow.read.hosts import ZEEK_LEASE_FIELDS, is_dhcp_log
from stoutflow.read.jsontext import sample_keys, split_objects
from stoutflow.read.rotation import FileTimeRange, parse_file_timestamp
from stoutflow.read.text import Block, get_nonblank_lines

_NAME_FIELDS = ("query", "server_name", "host")
_HELLO_FIELDS = ("ssl_history", "resumed", "client_initial_dcid")
_COMMON_FIELDS = (
    *("ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto", SENSOR_FIELD),
)
# For each log of names, the fields of which any identifies it, and the other fields to read
_NAME_LOG_FIELDS = {
    ("query",): ("qtype", "qtype_name", "rcode", "rcode_name", "answers"),
    ("server_name", *_HELLO_FIELDS): (
        *("version", "established", "subject", "history", *TLS_DETAIL_FIELDS),
    ),
    ("host", "trans_depth"): ("method", "uri", "call_id", *HTTP_DETAIL_FIELDS),
    ("assigned_addr", "assigned_ip"): ZEEK_LEASE_FIELDS,
}
_LOG_FIELDS = _NAME_LOG_FIELDS | {log.markers: log.fields for log in DETAIL_LOGS.values()}
_QUOTED_MARKERS = [f'"{marker}"' for markers in _LOG_FIELDS for marker in markers]
# Free text, in which TSV escapes backslashes
_TEXT_COLUMNS = (
    *("uri", "user_agent", "subject", "issuer", "certificate_subject", "certificate_issuer"),
    *("client", "username", "path", "name", "msg"),
)
_ADDRESS = r"\d+(\.\d+){3}|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*"
# Matches, in a list of answers: commas, addresses, signatures, Zeek's prefix of a TXT record, and
# its placeholder for a record that it does not decode.
_NO_DATA = rf"(^|,)(({_ADDRESS})\b|RRSIG [^,]*|TXT \d+ |<[^,]*>)?"
EVENT_LOG_KINDS = ("dns", "ssl", "quic", "http", "dhcp", *DETAIL_LOGS)
_SUFFIX_PATTERN = re.compile(r"(\.labeled)?(\.(gz|bz2|xz|zst))?$")


type EventJob = Callable[[ReadContext], Iterable[pl.DataFrame]]


def find_sibling_logs(conn_logs: Iterable[Path]) -> list[Path]:
    """Return one file for each name that differs from a conn log's in kind and compression.

    Zeek opens each log at its first row, so the time ranges in their names need only overlap.
    """
    expected_names: dict[Path, set[str]] = defaultdict(set)
    for path in conn_logs:
        before, conn, after = _SUFFIX_PATTERN.sub("", path.name).rpartition("conn")
        if conn:
            expected_names[path.parent].update(before + kind + after for kind in EVENT_LOG_KINDS)
    siblings: dict[Path, Path] = {}
    for directory, names in expected_names.items():
        time_ranges: dict[str, list[FileTimeRange]] = defaultdict(list)
        for time_range in filter(None, map(parse_file_timestamp, names)):
            time_ranges[time_range.rest].append(time_range)
        with suppress(OSError):  # a directory may be searchable but not listable
            for path in sorted(directory.iterdir()):
                file_range = parse_file_timestamp(name := _SUFFIX_PATTERN.sub("", path.name))
                overlaps = file_range is not None and any(
                    map(file_range.overlaps, time_ranges[file_range.rest])
                )
                if (overlaps or name in names) and path.is_file():
                    siblings.setdefault(directory / name, path)
    return list(siblings.values())


class ZeekEventParser:
    """Tracks the headers of a file, in which logs of several kinds may be concatenated."""

    def __init__(self, head: str, name: str) -> None:
        keys = list(sample_keys(head))
        match = None if keys else find_header(head, name, _is_zeek_header)
        self._header: Header | None
        self._header_line, self._header = match or (0, None)
        layouts = [self._header.names] if self._header else keys
        self.has_name_header = any(map(_has_names, layouts))
        self.has_event_header = self.has_name_header or any(map(_has_details, layouts))

    def split(self, block: Block) -> Iterator[EventJob]:
        if not self._header:
            yield partial(_parse_json, block, self.has_name_header)
            return
        start = min(max(self._header_line + 1 - block.first_line, 0), block.height)
        for index in [*find_lines_containing(block, FIELDS_PREFIX.encode()), block.height]:
            line = block.slice_lines(index, index + 1).data if index < block.height else b""
            text = line.decode(errors="replace").rstrip("\r\n")
            if index >= start and (text.startswith(FIELDS_PREFIX) or not line):
                parse = partial(_parse_delimited, block.slice_lines(start, index), self._header)
                if index > start and _has_names(self._header.names):
                    yield parse
                elif index > start and _has_details(self._header.names):
                    yield partial(parse_without_warnings, parse)
                if line:
                    separator = text[len(FIELDS_PREFIX) :][:1] or "\t"
                    self._header, start = Header.parse(text, separator), index


def _select_fields(present: Collection[str]) -> list[str]:
    """Return the fields to read, for the logs that have a marker among `present`."""
    logs = (markers for markers in _LOG_FIELDS if any(name in present for name in markers))
    fields = (name for markers in logs for name in (*markers, *_LOG_FIELDS[markers]))
    return list(dict.fromkeys((*_COMMON_FIELDS, *fields)))


def _parse_json(
    block: Block, has_name_header: bool, context: ReadContext
) -> Iterable[pl.DataFrame]:
    # Every field costs time in every row, so one search first finds the logs in the block.
    text = pl.Series([block.data.decode(errors="replace")])
    markers = {key.strip('"') for key in text.str.extract_many(_QUOTED_MARKERS)[0].unique()}
    if not (markers or has_name_header):
        return []
    rows, malformed = split_objects(get_nonblank_lines(block), _select_fields(markers))
    if has_name_header or not markers.isdisjoint(_NAME_FIELDS):
        context.skip("bad JSON", malformed)
    rows = rows[[column.name for column in rows if column.count()]]
    return _convert_rows(rows, context, is_json=True)


def _parse_delimited(block: Block, header: Header, context: ReadContext) -> Iterator[pl.DataFrame]:
    # Zeek quotes nothing, so a quote is part of a value, unless even the timestamp has them.
    has_quotes = header.separator == "\t" and block.has_quotes and block.data[:1] != b'"'
    if has_quotes:
        block = Block(block.data.replace(b'"', rb"\x22"), block.first_line)
    rows, malformed = split_zeek_rows(
        block, header, [*map(normalize_column_name, _select_fields(header.names))]
    )
    context.skip("wrong number of fields", malformed["line"])
    texts = [name for name in _TEXT_COLUMNS if name in rows]
    if has_quotes:
        names = pl.col(name for name in (*_NAME_FIELDS, *texts) if name in rows)
        rows = rows.with_columns(names.str.replace_all(r"\x22", '"', literal=True))
    if texts and b"\\" in block.data:
        rows = rows.with_columns(pl.col(texts).str.replace_all("\\\\", "\\", literal=True))
    return _convert_rows(rows, context, is_json=False)


def _convert_rows(
    rows: pl.DataFrame, context: ReadContext, *, is_json: bool
) -> Iterator[pl.DataFrame]:
    if _has_details(rows.columns):
        yield from parse_without_warnings(partial(_convert_details, rows), context)
    if is_json and (keys := {"id_orig_h", "mac"}.intersection(rows.columns)):
        rows = rows.filter(pl.coalesce(keys).is_not_null())
    if is_dhcp_log(rows.columns):
        columns = RawColumns(rows, context)
        # An address that was only offered, or was refused, is not the host's.
        is_granted = columns.get_text("msg_types").str.contains(r"\bACK\b").fill_null(True)
        addresses = columns.get_text("assigned_addr", "assigned_ip")
        yield parse_leases(columns, "ts", addresses, "mac", is_granted)
    if rows.height and is_zeek(rows.columns):
        yield from _convert_events(rows, context, is_json=is_json)


def _is_zeek_header(header: Header) -> bool:
    return is_zeek_log(header.names)


def is_zeek_log(fields: Collection[str]) -> bool:
    """Whether `fields` are those of a Zeek log, including the logs without a connection's id."""
    names = set(fields)
    is_notice = {"ts", "note"} <= names and not names.isdisjoint(("actions", "msg"))
    is_x509 = {"ts", "certificate_issuer"} <= names
    return is_zeek(names) or is_dhcp_log(names) or is_notice or is_x509


def _has_details(fields: Collection[str]) -> bool:
    markers = (name for log in DETAIL_LOGS.values() for name in log.markers)
    return any(name in fields for name in markers) and is_zeek_log(fields)


def _has_names(fields: Iterable[str]) -> bool:
    """JSON omits unset fields, so other keys identify a hello or request without a name."""
    names = set(fields)
    if is_dhcp_log(names):
        return True
    is_http = {"trans_depth", "method"} <= names and "call_id" not in names  # SIP has the same two
    return is_zeek(names) and (is_http or not names.isdisjoint((*_NAME_FIELDS, *_HELLO_FIELDS)))


def _get_field(present: Collection[str], name: str) -> pl.Expr:
    if name not in present:
        return pl.lit(None, pl.String)
    return pl.when(is_set(pl.col(name))).then(name)


def _build_endpoint_fields(present: Collection[str]) -> dict[str, pl.Expr]:
    fields = {
        "client": _get_field(present, "id_orig_h"),
        "client_port": _get_field(present, "id_orig_p"),
        "server": _get_field(present, "id_resp_h"),
        "server_port": _get_field(present, "id_resp_p"),
        "origin_id": _get_field(present, "uid"),
    }
    return fields | ({SENSOR_FIELD: pl.col(SENSOR_FIELD)} if SENSOR_FIELD in present else {})


def _convert_details(rows: pl.DataFrame, context: ReadContext) -> Iterator[pl.DataFrame]:
    present = set(rows.columns)
    get_field = partial(_get_field, present)
    common = _build_endpoint_fields(present) | {"proto": get_field("proto").fill_null("tcp")}
    logs = (log for log in DETAIL_LOGS.values() if not present.isdisjoint(log.markers))
    parts = [common | log.build_fields(get_field) for log in logs]
    yield build_detail_events(RawColumns(rows, context), "ts", parts)


def _convert_events(
    rows: pl.DataFrame, context: ReadContext, *, is_json: bool
) -> Iterator[pl.DataFrame]:
    present = set(rows.columns)
    get_field = partial(_get_field, present)

    def is_logged(name: str) -> pl.Expr:
        """JSON omits unset fields, so a field that is always set shows the default layout."""
        return get_field("request_body_len").is_not_null() if is_json else pl.lit(name in present)

    parts = []
    if "query" in present:
        rows = _add_answer_columns(rows.with_columns(answers=get_field("answers")))
        parts.append(_build_lookup_fields(get_field))
    if not present.isdisjoint(("server_name", *_HELLO_FIELDS)):
        parts.append(_build_hello_fields(get_field))
    if not present.isdisjoint(("host", "method")):
        parts.append(_build_http_fields(get_field) | build_http_details(get_field, is_logged))
    endpoints = _build_endpoint_fields(present)
    if parts:
        yield build_events(RawColumns(rows, context), "ts", [endpoints | part for part in parts])


def _add_answer_columns(rows: pl.DataFrame) -> pl.DataFrame:
    """Add the `addresses` and `answer_bytes` in each list of `answers`, and whether it has any."""
    distinct = DistinctText(rows["answers"])

    def select_addresses(texts: pl.Series) -> pl.Series:
        is_address = pl.element().str.contains(f"^({_ADDRESS})$")
        return _unquote_list(texts).str.split(",").list.filter(is_address).list.join(",")

    # Most lists have only IPv4 addresses, and need none of the slower patterns.
    is_plain = distinct.values.str.contains(IPV4_LIST_PATTERN)
    others = _unquote_list(distinct.values.set(is_plain, None))
    aliases = pl.select(extract_aliases(pl.lit(others)).cast(TEXT)).to_series()
    return rows.with_columns(
        aliases=distinct.broadcast(aliases),
        answered=distinct.broadcast(others.ne_missing("")),
        addresses=distinct.broadcast(
            distinct.normalize_values(IPV4_LIST_PATTERN, select_addresses)
        ),
        answer_bytes=distinct.broadcast(others.str.replace_all(_NO_DATA, "").str.len_bytes()),
    )


def _unquote_list(texts: pl.Series) -> pl.Series:
    """Convert JSON arrays of strings to comma-separated text, as in TSV. No item has a comma."""
    return texts.str.strip_chars('[]"').str.replace_all(r'",\s*"', ",")


def _build_lookup_fields(get_field: GetField) -> dict[str, pl.Expr]:
    is_reverse = get_field("query").str.ends_with(".arpa")
    return {
        "where": get_field("query").is_not_null() & is_dns_port(get_field("id_resp_p")),
        "kind": pl.lit("dns", EVENT_KIND),
        "proto": get_field("proto").fill_null("udp").cast(TEXT),
        "name": get_field("query"),
        "query_type": pl.coalesce(get_field("qtype_name"), get_field("qtype")),
        "rcode": pl.coalesce(
            get_field("rcode"), get_field("rcode_name"), pl.when("answered").then(pl.lit("0"))
        ),
        "answers": pl.col("addresses"),
        "aliases": pl.when(~is_reverse).then("aliases"),
        "answer_bytes": pl.col("answer_bytes"),
    }


def _build_hello_fields(get_field: GetField) -> dict[str, pl.Expr]:
    name, version = get_field("server_name"), get_field("version")
    # ssl.log has no protocol column. Its QUIC rows are those that end after the two hellos.
    is_inner_hello = (get_field("ssl_history") == "Cs") & (version == "TLSv13")
    is_inner_hello &= get_field("established").is_in(["F", "false"])
    is_quic = (
        is_inner_hello
        | get_field("client_initial_dcid").is_not_null()
        | get_field("history").is_not_null()
    )
    # A missing name is evidence only if the client hello was observed. Logs without `ssl_history`
    # show a handshake only by its version.
    has_legacy_handshake = get_field("resumed").is_not_null() & version.is_not_null()
    tls_hello = get_field("ssl_history").str.contains("C").fill_null(has_legacy_handshake)
    quic_hello = get_field("client_initial_dcid").is_not_null() & get_field("history").str.contains(
        "S"
    )
    is_udp = is_quic | version.str.starts_with("DTLS")
    has_hello = (name.is_not_null() | tls_hello | quic_hello).fill_null(False)
    has_certificate = pl.coalesce(get_field("cert_chain_fps"), get_field("issuer")).is_not_null()
    return build_tls_details(get_field) | {
        "where": has_hello | (has_certificate & version.is_not_null()),
        "is_client_unobserved": ~has_hello,
        "kind": pl.when(is_quic)
        .then(pl.lit("quic", EVENT_KIND))
        .otherwise(pl.lit("tls", EVENT_KIND)),
        "proto": pl.when(is_udp).then(pl.lit("udp", TEXT)).otherwise(pl.lit("tcp", TEXT)),
        "name": name,
        "certified": pl.when(has_hello & (name.is_null() | name.str.contains(NO_NAME)))
        .then(get_field("subject"))
        .str.extract(COMMON_NAME_PATTERN),
    }


def _build_http_fields(get_field: GetField) -> dict[str, pl.Expr]:
    method, host = get_field("method"), get_field("host")
    is_request = (
        method.is_not_null()
        & get_field("trans_depth").is_not_null()
        & get_field("call_id").is_null()
    )
    return build_request_fields(method, host, get_field("uri")) | {
        "where": host.is_not_null() | is_request,
        "proto": pl.lit("tcp", TEXT),
    }
