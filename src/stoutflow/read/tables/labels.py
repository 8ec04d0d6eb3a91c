"""Selects a table's label column and classifies its values as benign or malicious."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.labels import (
    BENIGN_LABELS,
    BOOLEAN_LABELS,
    MISSING_LABELS,
    NUMBER_PATTERN,
    LabelMeaning,
    are_labels_unambiguous,
    classify_label,
    format_label_values,
    normalize_label,
)
from stoutflow.read.delimited import normalize_column_name
from stoutflow.read.labels import NO_LABELS
from stoutflow.read.tables.table import Layout


class LabelSpec(NamedTuple):
    column: str
    benign: str = ""  # comma-separated benign values, if specified


def find_label_column(
    layout: Layout, names: Sequence[str], requested: str | None, input_name: str, *, required: bool
) -> LabelSpec | None:
    labels = [name for name in layout.labels if name in names]
    default = LabelSpec(labels[0]) if labels else None
    if requested is None:
        if required and not labels:
            raise InputError(
                f"{input_name}: no label column is known; name one with --label, or give"
                f" --label {NO_LABELS} if every row is benign"
            )
        return default
    if requested == NO_LABELS and requested not in names:
        return None if required else default
    column, _, benign = (requested, "", "") if requested in names else requested.partition("=")
    # ASNM's class codes are valid only in its own label columns.
    choices = names if layout.classify is classify_labels else labels or names
    key = normalize_column_name(column)
    matches = [name for name in choices if normalize_column_name(name) == key]
    if matches:
        return LabelSpec(column if column in matches else matches[0], benign)
    if required:
        listing = ", ".join(choices[-20:]) + ", ..." * (len(choices) > 20)
        raise InputError(f"{input_name}: no label column {column!r}; choose from: {listing}")
    return default


def classify_rows(
    texts: pl.DataFrame,
    layout: Layout,
    label_spec: LabelSpec | None,
    input_name: str,
    *,
    required: bool,
) -> pl.DataFrame:
    """Return each row's `class` and `malicious`; both are null where the label is unknown."""
    unknown = pl.DataFrame(schema={"class": pl.String, "malicious": pl.Boolean}).clear(texts.height)
    if label_spec is None:  # with `required`, this means NO_LABELS
        benign = {"class": pl.lit(BENIGN_LABELS[0]), "malicious": pl.lit(False)}
        return unknown.with_columns(**benign) if required else unknown
    labels, is_layout_label = texts[label_spec.column], label_spec.column in layout.labels
    try:
        if label_spec.benign:
            return _classify_by_values(labels, label_spec.benign, input_name, required=required)
        if not is_layout_label or layout.classify is classify_labels:
            _check_unambiguous(labels, input_name, known=is_layout_label)
    except InputError:
        if required:
            raise
        return unknown
    classification = layout.classify(labels) if is_layout_label else classify_labels(labels)
    if layout.category and layout.category in texts:
        categories = layout.classify(texts[layout.category])
        when_equal = pl.when(categories["malicious"] == pl.col("malicious"))
        return _replace_classes(classification, when_equal.then(categories["class"]))
    return classification


def _clean_labels(labels: pl.Series) -> pl.Series:
    """Remove KDD's trailing period and a float's ".0", and repair CIC-IDS2017's garbled dash."""
    labels = labels.str.replace(r"^(-?\d+)[.,]0+$", "$1").str.strip_suffix(".")
    return labels.str.replace(r"^(Web Attack) [^A-Za-z]*(ï¿½)? ?", "$1 - ")


def classify_labels(labels: pl.Series) -> pl.DataFrame:
    """Classify a known table's labels: any value but a benign word or flag names an attack."""
    names = _clean_labels(labels)
    key = pl.first().str.to_lowercase()
    flag = key.replace_strict(BOOLEAN_LABELS, default=None, return_dtype=pl.Boolean)
    when_named = pl.when(~key.is_in(MISSING_LABELS) & ~key.str.contains(NUMBER_PATTERN))
    flag_class = flag.replace_strict({False: "benign", True: "attack"}, default=None)
    malicious = flag.fill_null(when_named.then(~key.is_in(BENIGN_LABELS)))
    name = pl.when(malicious.is_not_null()).then(flag_class.fill_null(pl.first()))
    return names.to_frame().select(name.alias("class"), malicious=malicious)


def _classify_by_values(
    labels: pl.Series, benign: str, input_name: str, *, required: bool
) -> pl.DataFrame:
    """Classify `labels` by the comma-separated values in `benign`."""
    names = _clean_labels(labels)
    key = names.str.to_lowercase()
    is_benign = key.is_in(list(map(normalize_label, benign.split(","))))
    if required and not is_benign.any():
        values = _format_values(names)
        raise InputError(f"{input_name}: {labels.name} is never {benign!r}; it has {values}")
    when_known = pl.when(is_benign | ~key.is_in(MISSING_LABELS))
    return pl.select(when_known.then(names).alias("class"), malicious=when_known.then(~is_benign))


def _check_unambiguous(labels: pl.Series, input_name: str, *, known: bool) -> None:
    """Raise if the benign values are ambiguous. A `known` layout may contain only attacks."""
    values = labels.unique().drop_nulls()
    meanings = {value: m for value in values if (m := classify_label(value, labels.name))}
    if not are_labels_unambiguous(meanings, any_names=known):
        raise InputError(
            f"{input_name}: cannot tell which of {labels.name}'s values ({_format_values(labels)})"
            f" are benign; name them, as in --label {labels.name}=VALUE"
        )


def apply_families(classification: pl.DataFrame, families: pl.Series) -> pl.DataFrame:
    """Set the `class` of malicious rows from `families`, where that has a value."""
    when_named = pl.when("malicious", ~families.str.to_lowercase().is_in(MISSING_LABELS))
    return _replace_classes(classification, when_named.then(_clean_labels(families)))


def _replace_classes(classification: pl.DataFrame, classes: pl.Expr) -> pl.DataFrame:
    return classification.with_columns(classes.fill_null(pl.col("class")).alias("class"))


def map_label_meanings(labels: pl.Series, malicious: pl.Series) -> dict[str, LabelMeaning]:
    pairs = pl.select(value=_clean_labels(labels), malicious=malicious).drop_nulls().unique()
    return {value: "malicious" if attack else "benign" for value, attack in pairs.rows()}


def _format_values(labels: pl.Series) -> str:
    return format_label_values(labels.drop_nulls().unique())
