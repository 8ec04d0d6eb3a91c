"""The conversion of tagged fields to DETAIL_SCHEMA, and their join to the events of requests."""

import hashlib
from collections.abc import Callable

import polars as pl

from stoutflow.flows.events import normalize_events
from stoutflow.meter import detail_parsers as tags
from stoutflow.meter.certificates import parse_certificate_names

# The first bytes of a file, in hexadecimal, and the MIME type that Zeek gives it.
_MAGIC_NUMBERS = {
    b"MZ".hex(): "application/x-dosexec",
    b"\x7fELF".hex(): "application/x-executable",
    "c[ef]faedfe|feedfac[ef]|cafebabe000000[01]": "application/x-mach-o-executable",
    "cafebabe": "application/x-java-applet",
    "2321(20)?2f": "text/x-shellscript",  # "#!/"
    b"PK\3\4".hex(): "application/zip",
    b"MSCF".hex(): "application/vnd.ms-cab-compressed",
    b"Rar!".hex(): "application/x-rar",
    "377abcaf271c": "application/x-7z-compressed",
    "d0cf11e0a1b11ae1": "application/msword",  # any compound file, such as an installer
    b"%PDF-".hex(): "application/pdf",
    b"\x89PNG".hex(): "image/png",
    b"GIF8".hex(): "image/gif",
    "ffd8ff": "image/jpeg",
}
_CERTIFICATE_COLUMNS = ("subject", "issuer", "certificate_names", "certificate_hash")
_SERVER_COLUMNS = ("status", "file_type", *_CERTIFICATE_COLUMNS)
_CLIENT_COLUMNS = ("operation", "resource", "agent", "referrer", "request_bytes", "ja3")
_IS_HTTP = pl.col("kind").is_in(["http", "connect"])
# A reply starts at the sequence number that its request acknowledged.
_EXCHANGE = pl.struct(
    "client", "client_port", "server", "server_port", "reply_seq", _IS_HTTP
).hash()


def join_details(names: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the events of `names` with the fields of `rows`. Both are from `drain_rows`.

    A message whose request is not in `names` is a separate event, which is no request.
    """
    names, rows = (frame.with_columns(exchange=_EXCHANGE) for frame in (names, rows))
    requests = _parse_distinct(rows.filter(~pl.col("from_server")), _parse_requests)
    # A response is repeated when more of its body arrives, so the last one is the most complete.
    replies = rows.filter("from_server").unique("exchange", keep="last", maintain_order=True)
    replies = _parse_distinct(replies, _parse_replies).with_columns(rank=pl.lit(0, pl.Int64))
    # Pipelined and retransmitted requests share an exchange.
    rank = pl.int_range(pl.len()).over("exchange")
    is_request, names = (pl.col("kind") != "dns") & ~pl.col("from_server"), names.with_row_index()
    others, names = names.filter(~is_request), names.filter(is_request).with_columns(rank=rank)
    requests, key = requests.with_columns(rank=rank), ["exchange", "rank"]
    unmatched = pl.concat(
        (
            frame.join(names, on=key, how="anti", maintain_order="left")
            for frame in (requests, replies)
        ),
        how="diagonal",
    )
    names = names.join(requests.select(*key, *_CLIENT_COLUMNS), on=key, how="left")
    names = names.join(replies.select(*key, *_SERVER_COLUMNS), on=key, how="left")
    events = convert_names(pl.concat([names, others], how="diagonal").sort("index"))
    if unmatched.is_empty():
        return events
    orphans = normalize_events(unmatched.with_columns(name=pl.lit(None, pl.String)))
    source = pl.when(pl.col("kind") == "ssh").then("name_source").otherwise(pl.lit("certificate"))
    return pl.concat([events, orphans.with_columns(source.cast(events["name_source"].dtype))])


def convert_names(rows: pl.DataFrame) -> pl.DataFrame:
    """Convert rows of `drain_rows` whose `text` is a name to EVENT_SCHEMA."""
    return normalize_events(
        rows.with_columns(
            name=pl.when(~pl.col("from_server")).then("text"),
            certified=pl.when("from_server").then("text"),
            is_client_unobserved="from_server",
        )
    )


def _parse_distinct(
    rows: pl.DataFrame, parse: Callable[[pl.DataFrame], pl.DataFrame]
) -> pl.DataFrame:
    """Replace `text` by the columns of `parse`, which sees each distinct text once."""
    rows = rows.with_columns(text_hash=pl.col("text").hash())
    distinct = rows.select("text_hash", "text", "kind").filter(
        pl.col("text_hash").is_first_distinct()
    )
    return rows.drop("text").join(
        parse(distinct).drop("kind"), on="text_hash", maintain_order="left"
    )


def _get_field(tag: int) -> pl.Expr:
    return pl.col("text").str.extract(f"\t{tag:c}([^\t]*)")


def _get_header(tag: int) -> pl.Expr:
    """An absent header is "" if the headers are complete, and otherwise null."""
    return _get_field(tag).fill_null(_get_field(tags.COMPLETE))


def _parse_requests(rows: pl.DataFrame) -> pl.DataFrame:
    line, length = pl.col("line"), _get_header(tags.LENGTH).replace("", "0")
    rows = rows.with_columns(line=_get_field(tags.START_LINE), ja3=_get_field(tags.JA3))
    # Other protocols have upper-case commands too. A truncated line has lost its version.
    is_request = line.str.contains(r" HTTP/\d\.\d$") | (
        line.str.len_bytes() >= tags.MAX_VALUE_BYTES
    )
    rows = rows.filter(~_IS_HTTP | is_request)
    digests = {
        text: hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()
        for text in rows["ja3"].drop_nulls().unique()
    }
    target = line.str.extract(r"^\S+ +(.*?)(?: HTTP/\d\.\d)?$")
    host = r"^(?:[a-zA-Z][\w+.-]*://)?(?:[^/?#]*@)?(\[[^\]]*\]|[^/?#:]*)"
    return rows.with_columns(
        operation=line.str.extract(r"^(\S+)"),
        resource=target.str.replace(r"^(?i:https?)://[^/?]*/?", "/"),
        agent=_get_header(tags.AGENT),
        referrer=_get_header(tags.REFERRER).str.extract(host).str.to_lowercase(),
        request_bytes=pl.when(_get_field(tags.ENCODING).is_null()).then(
            length.cast(pl.UInt64, strict=False).cast(pl.Int64, strict=False)
        ),
        ja3=pl.col("ja3").replace_strict(digests, default=None, return_dtype=pl.String),
    ).drop("line", "text")


def _parse_replies(rows: pl.DataFrame) -> pl.DataFrame:
    # A certificate is its row's only field, and too long to search for others.
    text, body = pl.col("text"), _get_field(tags.BODY)
    rows = rows.with_columns(
        text=pl.when(_IS_HTTP).then(text),
        der=pl.when(~_IS_HTTP).then(text.str.strip_prefix(f"\t{tags.CERTIFICATE:c}")),
    )
    is_chunked = _get_field(tags.ENCODING).str.contains("(?i)chunked")
    rows = rows.with_columns(
        status=_get_field(tags.START_LINE).str.extract(r"^HTTP/\d\.\d (\d{3})\b"),
        body=pl.when(is_chunked).then(body.str.extract("^(?:..)*?0a(.*)")).otherwise(body),
    ).filter(~_IS_HTTP | pl.col("status").is_not_null())
    detected_types = (
        pl.when(pl.col("body").str.contains(f"^(?:{magic})")).then(pl.lit(file_type))
        for magic, file_type in _MAGIC_NUMBERS.items()
    )
    declared_type = _get_header(tags.TYPE).str.extract(r"^([^;\s]*)").str.to_lowercase()
    certificates = pl.DataFrame(
        [(text, *_describe_certificate(text)) for text in rows["der"].drop_nulls().unique()],
        dict.fromkeys(("der", *_CERTIFICATE_COLUMNS), pl.String),
        orient="row",
    )
    rows = rows.with_columns(file_type=pl.coalesce(*detected_types, declared_type))
    return rows.join(certificates, on="der", how="left", maintain_order="left").drop("der", "text")


def _describe_certificate(text: str) -> tuple[str | None, ...]:
    der = bytes.fromhex(text)
    return *parse_certificate_names(der), hashlib.sha1(der, usedforsecurity=False).hexdigest()
