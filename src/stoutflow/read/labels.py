"""Reads the label column of a flow log. An invalid label never causes a record to be skipped."""

from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from stoutflow.flows.labels import LabelMeaning, classify_label
from stoutflow.flows.schema import LABEL
from stoutflow.read.columns import DistinctValues, RawColumns, select_where
from stoutflow.read.delimited import normalize_column_name
from stoutflow.read.format import Columns, TextFormat

NO_LABELS = "none"  # given instead of a column name
_MAX_RECORDED_VALUES = 200  # per meaning, in the ledger


def read_labels(columns: RawColumns, texts: pl.Series, families: pl.Series, column: str) -> Columns:
    """Return `label` and `family`, and record the meaning of each value in the ledger."""
    settings, ledger = columns.context.columns, columns.context.ledger
    if settings.get("label") == NO_LABELS:
        return {"label": pl.lit(None, LABEL), "family": pl.lit(None, pl.String)}
    if not texts.count():
        return {"label": pl.lit(None, LABEL), "family": families}
    values: dict[LabelMeaning, list[str]] = {}

    def classify_value(text: str) -> LabelMeaning | None:
        if meaning := classify_label(text, column, settings.get("benign", "")):
            values.setdefault(meaning, []).append(text)
        return meaning

    meanings = DistinctValues(texts).map(classify_value, pl.String)
    ledger.label_column = column
    for meaning, seen in values.items():
        ledger.labels |= dict.fromkeys(sorted(seen)[:_MAX_RECORDED_VALUES], meaning)
    is_family = (meanings == "named") | ((meanings == "malicious") & bool(settings.get("benign")))
    return {
        "label": meanings.replace("named", "malicious").cast(LABEL, strict=False),
        "family": families.fill_null(select_where(is_family | (meanings == "unclear"), texts)),
    }


def add_label_columns(format: TextFormat, mapping: Mapping[str, str]) -> TextFormat:
    """Return `format` extended to read the columns `mapping["label"]` and `mapping["family"]`."""
    if "label" not in mapping:
        return format
    label, family = mapping["label"], mapping.get("family", "")

    def convert(columns: RawColumns) -> Columns:
        texts, families = (
            columns.get_text(normalize_column_name(name)) for name in (label, family)
        )
        labels = read_labels(columns, texts, families, label)
        columns.rows = columns.rows.drop("label", strict=False)  # prevent a second read
        return format.convert(columns) | labels

    names = (*format.columns, *filter(None, (label, family)))
    return replace(format, convert=convert, columns=names)
