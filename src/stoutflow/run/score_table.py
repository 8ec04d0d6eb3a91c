"""Scoring a benchmark table, and measuring the verdicts against its labels."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from stoutflow.errors import InputError
from stoutflow.formatting import format_count
from stoutflow.learn.classifiers import TableClassifier
from stoutflow.learn.modelfile import Model
from stoutflow.read.options import Inputs
from stoutflow.read.tables import Table, TableOptions, is_table, load_table
from stoutflow.read.tables.detect import rename_conflicting_columns
from stoutflow.run.empty_columns import warn_of_empty_columns

# Labels that name no attack type, so that recall cannot be split by seen and unseen types.
_GENERIC_ATTACK_LABELS = {"attack", "anomaly", "malicious", "abnormal"}


def load_table_for_model(
    model: Model, inputs: Inputs, options: TableOptions | None = None
) -> Table:
    """Load the model's columns. Labels are optional, unless `options` names their column."""
    detector, options, is_known_layout = model.detector, options or TableOptions(), is_table(inputs)
    assert isinstance(detector, TableClassifier)
    label, family = options.label or detector.label, options.family or detector.family
    try:
        model_options = replace(options, label=label, family=family, only=detector.reads)
        table = load_table(inputs, model_options, labelled=options.label is not None)
        # Categories that all look like numbers in this file must keep their original text.
        categorical_names = {name for name, _ in detector.encoding.categories} & set(
            table.rows.columns
        )
        original_columns = (
            table.rows[c.name]
            for c in table.features
            if c.name in categorical_names and c.dtype.is_float()
        )
        table = replace(table, features=table.features.with_columns(original_columns))
        detector.check(table.features, table.ledger.sources[0].name)
    except InputError as error:
        if is_known_layout:
            raise
        raise InputError(f"{error} (the model was trained on a table, not on flows)") from None
    table = replace(table, features=detector.encoding.respelt(table.features, table.ledger))
    empty = [column.name for column in table.features if not column.count()]
    warn_of_empty_columns(
        [name for name in empty if name not in (model.card.empty or ())], table.ledger
    )
    return table


def score_table(detector: TableClassifier, table: Table) -> pl.DataFrame:
    """Append the verdicts to the table's text rows. A conflicting input column gains ".1"."""
    verdicts = detector.decide(table.features)
    names = rename_conflicting_columns(table.rows.columns, verdicts.columns)
    return table.rows.rename(dict(zip(table.rows.columns, names, strict=True))).hstack(verdicts)


def format_label_metrics(
    detector: TableClassifier, table: Table, flagged: pl.Series
) -> Iterator[str]:
    """Yield one line for each metric, or none if the table has no labels."""
    rows = pl.DataFrame({"attack": table.malicious, "type": table.classes, "flagged": flagged})
    rows = rows.drop_nulls("attack")
    attacks = rows.filter("attack")
    metrics = {
        "Accuracy": (rows["attack"] == rows["flagged"], "labelled row", ""),
        "False positives": (rows.filter(~pl.col("attack"))["flagged"], "benign row", ""),
        "Recall": (attacks["flagged"], "malicious row", ""),
    }
    trained_types, types = (
        {name.lower() for name in detector.learnt},
        attacks["type"].str.to_lowercase(),
    )
    if trained_types - _GENERIC_ATTACK_LABELS and not set(types.unique()) & _GENERIC_ATTACK_LABELS:
        is_seen = types.is_in(list(trained_types))
        for title, mask in (("  seen types", is_seen), ("  unseen types", ~is_seen)):
            suffix = f" ({format_count(types.filter(mask).n_unique(), 'type')})"
            metrics[title] = attacks["flagged"].filter(mask), "row", suffix
    for title, (hits, noun, suffix) in metrics.items():
        if count := len(hits):
            yield f"{title:<16} {hits.sum() / count:.2%} of {format_count(count, noun)}{suffix}"
