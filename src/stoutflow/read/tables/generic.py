"""The fallback layout, whose column roles are inferred from names and values."""

import re
from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from stoutflow.read.columns import RawColumns, matches_majority
from stoutflow.read.delimited import normalize_column_name
from stoutflow.read.mapping import SECONDS_PER_UNIT, match_columns, parse_time_unit
from stoutflow.read.tables.labels import classify_labels
from stoutflow.read.tables.table import Layout, SizeColumns
from stoutflow.read.timestamps import read_times

_SOURCE, _DESTINATION = "src|source|orig|client", "dst|dest|destination|resp|server"
_ADDRESS = r"_?(ip|ip_?addr(ess)?|addr(ess)?|h|host|mac)"
_HOST = rf"(id_|ip_)?({_SOURCE})({_ADDRESS})?|sa|saddr|host|ip"
_START = r"ts|time|timestamp|date_?time|s_?time|start(_?time)?|first_?seen"
_ID = r"(\w+_)?(u|uu)?id|flowid|index|row|no_?|pkseqid|unnamed.*|__index_level_\d+__"
_LABEL = (
    r"(\w+_)?(label|class|target|category|attack|malicious)(s|_?(cat|type|name|id|\d+))?"
    r"|label_\w+|attack_\w+|subcategory|type|family|difficulty(_\w+)?|y"
)
_OTHER_METADATA = (
    rf"(id_|ip_)?({_DESTINATION}){_ADDRESS}|da|daddr|(id_)?({_SOURCE}|{_DESTINATION}|s|d)_?(port|p)"
    r"|date|l_?time|end(_?time)?|last_?seen"
)
_LEAKING_NAMES = {
    "named like an id": _ID,
    "named like a label": _LABEL,
    "named like an address, a port or a time": f"{_HOST}|{_START}|{_OTHER_METADATA}",
}
_LEAKING_CELLS = (
    r"^(\d{1,3}(\.\d{1,3}){3}(:\d+)?|[0-9a-fA-F]{0,4}(:[0-9a-fA-F]{0,4}){2,7})$"  # addresses
    r"|^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[/.]\d\d?[/.]\d{4})([T ].*)?$"  # dates
)

_SAMPLE_ROWS = 100_000  # non-null values examined per column


def detect_metadata_leak(column: pl.Series) -> str | None:
    """Return why `column` leaks, based on its name or on values that are addresses or dates."""
    for reason, pattern in _LEAKING_NAMES.items():
        if re.fullmatch(rf"(?:{pattern})(_\d)?", normalize_column_name(column.name)):
            return reason
    sample = column.drop_nulls().head(_SAMPLE_ROWS)
    return "holds addresses or dates" if matches_majority(sample, _LEAKING_CELLS) else None


GENERIC_LAYOUT = Layout(
    "table", bool, (), classify_labels, leaks=lambda name: False, detect_leak=detect_metadata_leak
)


def infer_layout(texts: pl.DataFrame, settings: Mapping[str, str]) -> Layout:
    """Infer a layout from the column names. `settings` may name the size columns."""

    def find_column(pattern: str) -> str | None:
        names = (n for n in texts.columns if re.fullmatch(pattern, normalize_column_name(n)))
        return next(names, None)

    def read_start_times(columns: RawColumns) -> pl.Series | None:
        name = find_column(_START)
        return read_times(columns, name, dated=True) if name else None

    sizes = _find_size_columns(texts.columns, settings)
    return replace(GENERIC_LAYOUT, host=find_column(_HOST), start=read_start_times, sizes=sizes)


def _find_size_columns(names: list[str], settings: Mapping[str, str]) -> SizeColumns | None:
    mapping = match_columns(names, settings)
    if not set(keys := SizeColumns._fields[:-1]) <= set(mapping):
        return None
    unit = settings.get("duration_unit") or parse_time_unit(mapping["duration"]) or "s"
    return SizeColumns._make([*map(mapping.get, keys), SECONDS_PER_UNIT[unit]])


def find_text_columns(texts: pl.DataFrame) -> list[str]:
    """Return the non-numeric columns. One vectorized cast first excludes the plainly numeric."""
    sample = pl.all().drop_nulls().head(_SAMPLE_ROWS)
    unparsable = texts.select(sample.cast(pl.Float64, strict=False).has_nulls()).row(0)
    return [c.name for c, failed in zip(texts, unparsable, strict=True) if failed and _is_text(c)]


def _is_text(values: pl.Series) -> bool:
    """Return whether most values are non-numeric. A minority is reported later as malformed."""
    missing = r"(?i)^(|-|\?|n/?a|nan|null|none|#n/a)$"
    values = values.drop_nulls().head(_SAMPLE_ROWS)
    values = values.filter(~values.str.contains(missing))
    numeric = r"(?i)^([-+(]?[\d.,' \u00a0\u202f]+(e[-+]?\d+)?[%)]?|[-+]?inf(inity)?|true|false)$"
    return not values.is_empty() and not matches_majority(values, numeric)
