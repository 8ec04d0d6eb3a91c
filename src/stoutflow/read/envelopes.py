"""Unwraps records from the JSON or CSV envelopes that a SIEM adds."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.read.delimited import LINE, Header, find_header, split_rows
from stoutflow.read.documents import build_object_pattern
from stoutflow.read.jsontext import split_objects
from stoutflow.read.text import Block

# Transforms the columns `line` and `text`, and may add the envelope's timestamp as `header`.
Unwrapper = Callable[[pl.DataFrame, ReadContext], pl.DataFrame]

_OBJECT_KEYS = ("_source", "result", "jsonPayload", "event", "data")
_TEXT_KEYS = ("_raw", "message", "@message", "Message", "textPayload", "full_log", "log", "event")
_TIME_KEYS = ("@timestamp", "_time", "timestamp")
_ZEEK_ID = r'"id"\s*:\s*\{([^{}]*"orig_h"[^{}]*)\}'
_ZEEK_ENDPOINT_KEYS = {
    f'"{key}"': f'"id.{key}"' for key in ("orig_h", "orig_p", "resp_h", "resp_p")
}
_SAMPLE_LINES = 50


def find_object_unwrappers(lines: pl.DataFrame) -> Iterator[Unwrapper]:
    """Yield an unwrapper for each envelope in `lines` that may contain a JSON object."""
    objects = _sample_objects(lines)
    for key in _OBJECT_KEYS:
        if any(isinstance(fields.get(key), dict) for fields in objects):
            yield partial(_unwrap_object, key)
    if any(isinstance(id := fields.get("id"), dict) and "orig_h" in id for fields in objects):
        yield _flatten_zeek_id


def find_text_unwrappers(lines: pl.DataFrame) -> Iterator[Unwrapper]:
    """Yield an unwrapper for each JSON or CSV envelope in `lines` that may contain a text line."""
    objects = _sample_objects(lines)
    for key in _TEXT_KEYS:
        if any(isinstance(fields.get(key), str) for fields in objects):
            yield partial(_unwrap_text, key)
    head = "" if objects else "\n".join(lines["text"].head(_SAMPLE_LINES))
    for name in ("_raw", "message", "@message") if head else ():
        if match := find_header(head, "", partial(_has_column, name)):
            yield partial(_unwrap_csv_field, name, match[1], lines["line"][match[0] - 1])


def _has_column(name: str, header: Header) -> bool:
    return name in header.names


def _sample_objects(lines: pl.DataFrame) -> list[dict[str, Any]]:
    objects = []
    for text in lines["text"].filter(lines["text"].str.starts_with("{")).head(_SAMPLE_LINES):
        with suppress(ValueError, RecursionError):
            objects.append(json.loads(text))
    return objects


def _unwrap_object(key: str, lines: pl.DataFrame, _: ReadContext) -> pl.DataFrame:
    """Extract the object under `key` by regex, since parsing twice would dominate the run time."""
    member = rf'"{re.escape(key)}"\s*:\s*'
    match = pl.col("text").str.extract_all(member + build_object_pattern()).list.first()
    inner = match.str.replace(f"^{member}", "")
    return lines.with_columns(text=inner.fill_null(pl.col("text")))


def _flatten_zeek_id(lines: pl.DataFrame, _: ReadContext) -> pl.DataFrame:
    flat = pl.col("text").str.replace(_ZEEK_ID, "$1").str.replace_many(_ZEEK_ENDPOINT_KEYS)
    return lines.with_columns(text=flat)


def _unwrap_text(key: str, lines: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    # Records of a document may share a line number, so they are identified by row index.
    lines = lines.with_row_index()
    rows, malformed_indexes = split_objects(lines.select("text", line="index"), (key, *_TIME_KEYS))
    malformed = lines[malformed_indexes].filter(pl.col("text").str.starts_with("{"))
    context.skip("bad JSON", malformed["line"])
    rows = _select_payload(rows, rows.columns[0]).rename({"line": "index"})
    lines = lines.with_columns(header=lines.get_column("header", default=None))
    lines = lines.cast({"header": pl.String}).update(rows.drop_nulls("text"), on="index")
    return lines.join(malformed, on="index", how="anti", maintain_order="left").drop("index")


def _unwrap_csv_field(
    name: str, header: Header, header_line: int, lines: pl.DataFrame, context: ReadContext
) -> pl.DataFrame:
    lines = lines.filter(pl.col("line") > header_line)
    if lines.is_empty():
        return lines
    rows, malformed = split_rows(Block.of(lines), header, (name, *_TIME_KEYS))
    context.skip("wrong number of fields", malformed["line"])
    context.skip("an empty envelope", rows[LINE].filter(rows[name].is_null()))
    return _select_payload(rows, name).drop_nulls("text")


def _select_payload(rows: pl.DataFrame, name: str) -> pl.DataFrame:
    payload = pl.col(name).str.strip_chars().str.replace_all("\n", " ", literal=True)
    header = pl.coalesce(*(time for time in _TIME_KEYS if time in rows), pl.lit(None, pl.String))
    return rows.select(line=LINE, text=payload, header=header)
