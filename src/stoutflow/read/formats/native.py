"""The native flow table that `stoutflow flows` writes, as CSV, JSON Lines or Parquet."""

from collections.abc import Collection
from functools import partial

import polars as pl

from stoutflow.flows.schema import BYTE_LAYER, FLOW_SCHEMA, OUTCOME
from stoutflow.read.columns import RawColumns, strip_unset
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.labels import read_labels
from stoutflow.read.timestamps import read_times
from stoutflow.read.transport import read_protocol

_STRING_COLUMNS = ("state", "direction", "service", "family", "origin_id")
_REQUIRED_COLUMNS = (
    *("start", "duration", "src_ip", "src_port", "dst_ip", "dst_port", "proto"),
    *("packets", "src_bytes", "dst_bytes", "byte_layer", "outcome"),
)


def _matches_header(names: Collection[str]) -> bool:
    """Require three of four columns, so that a missing one is reported by name."""
    return len({"src_ip", "dst_ip", "byte_layer", "outcome"} & set(names)) >= 3


def _convert_rows(columns: RawColumns) -> Columns:
    start, duration = read_times(columns, "start", dated=True), columns.read_seconds("duration")
    return {"start": start, "duration": duration} | read_non_time_columns(columns)


def read_non_time_columns(columns: RawColumns) -> Columns:
    read_count = partial(columns.read_count, required=False)
    # CSV output prefixes an apostrophe to prevent formula injection in spreadsheets.
    texts = {name: columns.get_raw(name) for name in _STRING_COLUMNS}
    if columns.delimited:
        texts = {name: strip_unset(text).str.strip_prefix("'") for name, text in texts.items()}
    return {
        "proto": read_protocol(columns, columns.get_raw("proto")),
        **{name: columns.read_address(name) for name in ("src_ip", "dst_ip")},
        **{
            name: read_count(name, max_value=65535, description="port")
            for name in ("src_port", "dst_port")
        },
        **{name: read_count(name) for name in ("packets", "src_packets", "dst_packets")},
        **{name: read_count(name) for name in ("src_bytes", "dst_bytes")},
        **{
            n: read_count(n, max_value=255, description="type of service")
            for n in ("src_tos", "dst_tos")
        },
        "byte_layer": _read_enum(columns, "byte_layer", BYTE_LAYER),
        "outcome": _read_enum(columns, "outcome", OUTCOME),
        **texts,
        **read_labels(columns, columns.get_text("label"), texts["family"], "label"),
    }


def _read_enum(columns: RawColumns, name: str, choices: pl.Enum) -> pl.Series:
    texts = columns.get_text(name).str.to_lowercase()
    values = texts.cast(choices, strict=False)
    columns.reject(values.is_null(), f"bad {name}", texts)
    return values


NATIVE = TextFormat(
    name="stoutflow",
    matches=_matches_header,
    columns=tuple(FLOW_SCHEMA),
    convert=_convert_rows,
    required_columns={
        (name,): "give the table as `stoutflow flows` wrote it" for name in _REQUIRED_COLUMNS
    },
)
