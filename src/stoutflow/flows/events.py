"""Protocol events, such as lookups and handshakes, in one normalized form for every source."""

from collections.abc import Collection

import polars as pl

from stoutflow.flows.addresses import IPV4_LIST_PATTERN, normalize_addresses
from stoutflow.flows.encoding import TEXT, DistinctText, map_distinct
from stoutflow.flows.schema import TIME

NAME_KINDS = ("dns", "tls", "quic", "http", "connect")  # in which a client gives a name
# A "certificate" event has no endpoints. It describes the `certificate_hash` of other events.
DETAIL_KINDS = ("ssh", "kerberos", "ntlm", "smb", "rpc", "messages", "alert", "certificate")
EVENT_KINDS = (*NAME_KINDS, *DETAIL_KINDS)
EVENT_KIND = pl.Enum(EVENT_KINDS)
IS_DETAIL_KIND = (pl.col("kind").to_physical() >= len(NAME_KINDS)).fill_null(False)
# How the client addressed the server. With "nothing", `name` is null. After "address" or
# "nothing", the name in the server's certificate is a separate event.
NAME_SOURCE = pl.Enum(["name", "address", "certificate", "nothing"])
# "asked" has no reply. A source that logs query and reply separately gives an event for each.
DNS_RESULT = pl.Enum(["asked", "answered", "no_such_name", "failed"])

# The endpoints are those of the connection that carried the event, so `dst_ip` may be a resolver or
# a proxy. Stages carry further columns along, so a new protocol field needs only an entry here.
EVENT_SCHEMA = pl.Schema(
    {
        "start": TIME,
        "kind": EVENT_KIND,  # null if the event only reports a `process`
        "proto": TEXT,
        "src_ip": TEXT,
        "src_port": pl.UInt16(),
        "dst_ip": TEXT,
        "dst_port": pl.UInt16(),
        "name": TEXT,  # lower case, without a trailing dot; attacker-controlled
        "name_source": NAME_SOURCE,
        "answers": TEXT,  # the A and AAAA records, comma-separated
        "query_type": TEXT,
        "result": DNS_RESULT,
        "answer_bytes": pl.UInt32(),  # approximate size of the other records
        "origin_id": pl.String(),  # Zeek's uid, or Suricata's flow_id
        "process": TEXT,
        "details": TEXT,  # a JSON object with fields of DETAIL_SCHEMA; null if there are none
    }
)
# Protocol evidence. It is attacker-controlled, and few events differ in it, so one encoded column
# holds it all. Null means that the sensor did not log a field, and "" that the message had none.
DETAIL_SCHEMA = pl.Schema(
    {
        # HTTP method; "AS" or "TGS"; "session_setup", "tree_connect", "create" or "write" in SMB;
        # RPC operation, named as Zeek does; the signature or notice type of an alert
        "operation": pl.String(),
        # HTTP path with its query; Kerberos service; SMB share or file; RPC interface, named as
        # Zeek names its endpoint; the message of an alert
        "resource": pl.String(),
        "status": pl.String(),  # HTTP status; Kerberos or NT error; the severity of an alert
        "succeeded": pl.Boolean(),  # of a login
        "user": pl.String(),  # the account, without its domain
        "workstation": pl.String(),  # the client's own name, in NTLM
        "cipher": pl.String(),  # of a Kerberos ticket, such as "rc4-hmac"
        "agent": pl.String(),  # HTTP User-Agent; SSH client version
        "referrer": pl.String(),  # the host in the Referer header
        "file_type": pl.String(),  # MIME type of an HTTP response, by its first bytes if known
        "request_bytes": pl.Int64(),  # of an HTTP request's body
        "ja3": pl.String(),
        "ja4": pl.String(),
        "subject": pl.String(),  # of the server's certificate, as in RFC 4514
        "issuer": pl.String(),
        "certificate_hash": pl.String(),  # SHA-1 or SHA-256, in lower-case hexadecimal
        "certificate_names": pl.String(),  # subject alternative names, comma-separated
        "aliases": pl.String(),  # the CNAME targets in a DNS reply, comma-separated
        # A "messages" event describes the client's messages in one held connection.
        "message_count": pl.Int64(),
        "message_gap": pl.Float64(),  # median seconds
        "message_regularity": pl.Float64(),  # the share of gaps within a quarter of the median
    }
)
LINE_NUMBER = "#line"
SENSOR_FIELD = "_system_name"
_CARRIED_COLUMNS = (LINE_NUMBER, SENSOR_FIELD)  # from which the reader derives the provenance

# Matches a certificate's common name if it is a hostname.
COMMON_NAME_PATTERN = r"\bCN=(?:\*\.)?([^,\s]+\.[^,\s]+)(?:,|$)"
NO_NAME = r"^([\d.]*|\[.*\]|[\da-f]*:[\da-f]*:[\da-f:.]*)$"  # an address, or an empty string
_MAX_DETAIL_LENGTH, _MAX_NAME_LIST_LENGTH = 256, 4096
_NAME_LISTS = ("certificate_names", "aliases")
_DECODE_BATCH_SIZE = 10_000
_MAX_NAME_LENGTH = 1020  # the longest DNS name with every byte escaped
_CONTROL_ESCAPES = {chr(code): f"\\x{code:02x}" for code in (*range(32), 127)}
_NORMALIZED_NAME = r"^[a-z\d_.-]{0,254}[a-z]$"
_QUERY_TYPES = {
    **{"1": "A", "2": "NS", "5": "CNAME", "6": "SOA", "10": "NULL", "12": "PTR", "13": "HINFO"},
    **{"15": "MX", "16": "TXT", "25": "KEY", "28": "AAAA", "33": "SRV", "35": "NAPTR", "43": "DS"},
    **{"44": "SSHFP", "46": "RRSIG", "47": "NSEC", "48": "DNSKEY", "52": "TLSA", "64": "SVCB"},
    **{"65": "HTTPS", "99": "SPF", "249": "TKEY", "251": "IXFR", "252": "AXFR", "255": "ANY"},
    **{"257": "CAA", "*": "ANY"},
}
_RESULTS = dict.fromkeys(("0", "NOERROR"), "answered")
_RESULTS |= dict.fromkeys(("3", "NXDOMAIN"), "no_such_name")


def normalize_events(rows: pl.DataFrame) -> pl.DataFrame:
    """Convert a source's rows to EVENT_SCHEMA, dropping those with an invalid address.

    `rows` has `time` in seconds, `client`, `server`, `kind`, `proto` and `name`. It may have
    `client_port`, `server_port`, the schema's other columns, any of DETAIL_SCHEMA, and these:

    answers    a list of addresses, or the schema's text
    rcode      the reply code, as a number or a mnemonic
    certified  the name in the server's certificate
    is_client_unobserved    true if the sensor did not observe what the client sent
    """

    def get_column(name: str) -> pl.Series:
        return rows[name] if name in rows else pl.Series(name, dtype=TEXT).clear(rows.height)

    def get_text(name: str) -> pl.Series:
        column = get_column(name)
        return column if column.dtype == TEXT else column.cast(pl.String)

    names, is_address = _normalize_names(rows["name"])
    columns = {name: rows[name] for name in ("origin_id", "answer_bytes", "kind") if name in rows}
    columns |= {
        "start": (rows["time"] * 1e6).round().cast(pl.Int64, strict=False),
        "proto": map_distinct(rows["proto"], lambda values: values.str.to_lowercase().cast(TEXT)),
        "name": names,
        "answers": _join_answers(get_column("answers")),
        "query_type": map_distinct(get_text("query_type"), _normalize_types),
        "result": map_distinct(get_text("rcode"), _classify_reply_codes),
        "process": map_distinct(get_column("process"), lambda values: _escape(values).cast(TEXT)),
    }
    if fields := [name for name in DETAIL_SCHEMA if name in rows and rows[name].count()]:
        columns["details"] = _pack_details(rows.select(fields))
    for end, role in (("src", "client"), ("dst", "server")):
        columns[f"{end}_ip"] = normalize_addresses(rows[role].cast(TEXT))
        if f"{role}_port" in rows:
            columns[f"{end}_port"] = rows[f"{role}_port"]
    events = pl.DataFrame(
        columns[name].cast(dtype, strict=False).alias(name)
        if name in columns
        else pl.Series(name, dtype=dtype).clear(rows.height)
        for name, dtype in EVENT_SCHEMA.items()
    )
    is_lookup, name = pl.col("kind").eq_missing("dns"), pl.col("name")
    source = pl.when(~is_lookup & is_address).then(pl.lit("address", NAME_SOURCE))
    events = events.with_columns(
        *(rows[name] for name in _CARRIED_COLUMNS if name in rows),
        pl.col("answer_bytes").fill_null(0),
        name_source=pl.when(name.is_null())
        .then(pl.lit("nothing", NAME_SOURCE))
        .otherwise(source.otherwise(pl.lit("name", NAME_SOURCE))),
        result=pl.when(is_lookup).then(pl.col("result").fill_null("asked")),
    )
    is_valid = events["src_ip"].is_not_null() & events["dst_ip"].is_not_null()
    is_observed = (
        ~rows["is_client_unobserved"].fill_null(False) if "is_client_unobserved" in rows else True
    )
    requests = events.filter(is_valid & is_observed, ~is_lookup | name.is_not_null())
    if is_observed is True and not get_column("certified").count():
        return requests
    subjects, subject_is_address = _normalize_names(get_column("certified"))
    has_subject = (names.is_null() | is_address) & ~subject_is_address & subjects.is_not_null()
    certificates = events.with_columns(
        name=pl.when(has_subject).then(subjects),
        details=pl.when(~pl.lit(is_observed)).then("details"),  # otherwise the request has them
        name_source=pl.lit("certificate", NAME_SOURCE),
    ).filter(is_valid, name.is_not_null() | pl.col("details").is_not_null())
    return pl.concat([requests, certificates])


def explode_answers(rows: pl.DataFrame) -> pl.DataFrame:
    """Replace `answers` by one row for each of its addresses, as `dst_ip`."""
    distinct = DistinctText(rows["answers"])
    addresses = distinct.broadcast(distinct.values.str.split(",").cast(pl.List(TEXT)))
    rows = rows.drop("answers").with_columns(dst_ip=addresses)
    return rows.explode("dst_ip", empty_as_null=False, keep_nulls=False)


def unpack_details(rows: pl.DataFrame, omitted: Collection[str] = ()) -> pl.DataFrame:
    """Replace `details` by the columns of DETAIL_SCHEMA that are not `omitted`, as escaped text."""
    distinct = DistinctText(rows["details"])
    schema = pl.Struct({name: kind for name, kind in DETAIL_SCHEMA.items() if name not in omitted})
    # The decoder needs about ten times the memory of its input.
    batches = (
        distinct.values.slice(offset, _DECODE_BATCH_SIZE).str.json_decode(schema)
        for offset in range(0, max(len(distinct.values), 1), _DECODE_BATCH_SIZE)
    )
    fields = pl.concat(batches, rechunk=True).struct.unnest()
    columns = (_escape(field) if field.dtype == pl.String else field for field in fields)
    return rows.drop("details").hstack([distinct.broadcast(c).alias(c.name) for c in columns])


def join_certificates(rows: pl.DataFrame) -> pl.DataFrame:
    """Complete unpacked events from the "certificate" events among them, and drop those."""
    is_certificate = pl.col("kind") == "certificate"
    certificates = rows.filter(is_certificate).unique("certificate_hash")
    if certificates.is_empty():
        return rows
    names = [name for name in ("subject", "issuer", "certificate_names") if name in rows]
    rows = rows.filter(~is_certificate)
    matches = rows.select("certificate_hash").join(
        certificates.select("certificate_hash", *names),
        on="certificate_hash",
        how="left",
        maintain_order="left",
    )
    return rows.with_columns(pl.col(name).fill_null(matches[name]) for name in names)


def _pack_details(fields: pl.DataFrame) -> pl.Series:
    """Encode each distinct row once."""
    if fields.width == 1 and fields.to_series().dtype == TEXT:
        return map_distinct(fields.to_series(), lambda values: _encode_details(values.to_frame()))
    hashes = fields.hash_rows()
    is_first = hashes.is_first_distinct()
    documents = _encode_details(fields.filter(is_first))
    return hashes.replace_strict(hashes.filter(is_first), documents, return_dtype=TEXT)


def _encode_details(fields: pl.DataFrame) -> pl.Series:
    fields = fields.cast({name: DETAIL_SCHEMA[name] for name in fields.columns}, strict=False)
    # Without its null fields, an event's text does not depend on the other rows of its block.
    document = pl.struct(pl.all()).struct.json_encode()
    if any(field.has_nulls() for field in fields):
        document = document.str.replace_all(r',"\w+":null', "").str.replace(r'^\{"\w+":null,', "{")
    fields = fields.with_columns(
        pl.col(pl.String).exclude(_NAME_LISTS).str.head(_MAX_DETAIL_LENGTH),
        pl.col(name for name in _NAME_LISTS if name in fields).str.head(_MAX_NAME_LIST_LENGTH),
    )
    has_value = pl.any_horizontal(pl.all().is_not_null())
    return fields.select(pl.when(has_value).then(document).cast(TEXT)).to_series()


def _escape(texts: pl.Series) -> pl.Series:
    return texts.str.replace_many(_CONTROL_ESCAPES).str.tail(_MAX_NAME_LENGTH)


def _normalize_names(texts: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return each name, or null if it is empty, and whether it is an address."""
    distinct = DistinctText(texts)
    addresses = pl.Series(dtype=pl.String)

    def normalize(names: pl.Series) -> pl.Series:
        nonlocal addresses
        names = names.str.to_lowercase().str.replace(r"^([^:]*|\[.*\]):\d+$", "$1")
        names = _escape(names.str.strip_suffix("."))
        addresses = normalize_addresses(names.set(~names.str.contains(NO_NAME), None))
        return addresses.fill_null(names.set(names == "", None))

    names = distinct.broadcast(distinct.normalize_values(_NORMALIZED_NAME, normalize))
    return names, names.is_in(addresses.drop_nulls().cast(TEXT).implode()).fill_null(False)


def _join_answers(answers: pl.Series) -> pl.Series:
    """Normalize the addresses in each row, and drop the items that are no addresses."""
    if isinstance(answers.dtype, pl.List):
        answers = answers.cast(pl.List(pl.String)).list.join(",")

    def normalize_lists(texts: pl.Series) -> pl.Series:
        items = texts.str.split(",").to_frame("item").with_row_index().explode("item")
        items = items.with_columns(normalize_addresses(items["item"])).drop_nulls()
        lists = items.group_by("index").agg("item")
        joined = lists["item"].list.join(",")
        return texts.clear(len(texts)).scatter(lists["index"], joined)

    distinct = DistinctText(answers)
    return distinct.broadcast(distinct.normalize_values(IPV4_LIST_PATTERN, normalize_lists))


def _classify_reply_codes(codes: pl.Series) -> pl.Series:
    return pl.Series([_RESULTS.get(code, "failed") for code in codes], dtype=DNS_RESULT)


def _normalize_types(texts: pl.Series) -> pl.Series:
    def normalize(text: str) -> str:
        text = text.upper().removeprefix("QUERY-")  # Zeek's prefix for a type that it does not know
        return _QUERY_TYPES.get(text, text if text.isascii() and text.isprintable() else "?")[:16]

    return pl.Series([normalize(text) for text in texts], dtype=TEXT)
