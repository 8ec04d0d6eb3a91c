"""Fitting a candidate: one of our recipes, or a user's scikit-learn classifier."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from scipy.special import expit
from sklearn.base import clone, is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline

from stoutflow.compare.data import BENIGN, Dataset
from stoutflow.compare.folds import Rows, subsample
from stoutflow.errors import InputError
from stoutflow.features.flow.context import compute_flow_features
from stoutflow.features.flow.registry import FEATURES
from stoutflow.flows.schema import ROW_INDEX
from stoutflow.learn import named
from stoutflow.learn.calibrate import Folds, check_rate, held_out_folds
from stoutflow.learn.catalogue import Entry
from stoutflow.learn.classifiers import FLOW_FEATURES, flow_columns, listed, verdicts
from stoutflow.learn.fitting import Decide, Prediction, fit_and_score
from stoutflow.learn.handover import (
    FlowColumns,
    Handover,
    TableColumns,
    first_taken,
    fitted_names,
    leak_notes,
)
from stoutflow.learn.portable.encoding import Encoding
from stoutflow.learn.trees import Floats

Shares = Callable[[pl.DataFrame], Floats]  # for each row, one for each class


class _Binary(NamedTuple):
    shares: Shares

    def probability(self, features: pl.DataFrame) -> Floats:
        return self.shares(features)[:, 1]


@dataclass(frozen=True)
class Framed:
    """Which columns an estimator gets, and the kinds of frame to try."""

    columns: FlowColumns | TableColumns
    ways: Sequence[Handover]

    def rows(self, data: Dataset, chosen: Rows) -> pl.DataFrame:
        """As `columns` takes them."""
        if isinstance(self.columns, TableColumns):
            return data.features[chosen].with_columns(
                data.rows["at"].gather(chosen).alias(ROW_INDEX)
            )
        assert data.local
        part = data.part(chosen)
        described = self.columns.describe(part.rows, part.crowd(data.local))
        return described.filter(part.malicious.is_not_null())

    def fit(self, entry: Entry, rows: pl.DataFrame, classes: Rows, seed: int) -> Shares:
        def attempt(way: Handover) -> Shares:
            estimator = entry.make(seed)
            estimator.fit(way(self.columns(rows)), classes)
            return lambda rows: estimator.predict_proba(way(self.columns(rows)))

        return first_taken(self.ways, attempt)

    def test(
        self, entry: Entry, data: Dataset, train: Rows, test: Rows, fpr: float, seed: int
    ) -> Prediction:
        began, part = perf_counter(), data.part(train)
        check_rate(int((~part.malicious).sum()), fpr)
        labelled = part.malicious.is_not_null()
        examples = named.Examples(self.rows(data, train), part.truth.filter(labelled))
        if data.local:
            folds = held_out_folds(part.rows.with_columns(part.truth), data.local, seed)
            folds = Folds(folds.fold[labelled.to_numpy()], folds.method)
            most, pairs = named.MOST_FLOWS, part.rows.select("src_ip", "dst_ip").filter(labelled)
        else:
            folds = named.row_folds(named.Examples(part.rows, examples.truth), seed)
            most, pairs = named.MOST_ROWS, None

        def fit(some: named.Examples) -> _Binary:
            classes = some.malicious.cast(pl.Int64).to_numpy()
            return _Binary(self.fit(entry, some.features, classes, seed))

        model, cut, _ = named.calibrated(fit, entry, examples, folds, fpr, seed, most, pairs)

        def decide(rows: pl.DataFrame) -> pl.DataFrame:
            return verdicts(model.probability(rows), cut)

        fitted, rows = perf_counter(), self.rows(data, test)
        return Prediction(decide(rows), fitted - began, perf_counter() - fitted, rows, decide)


def selectors(estimator: Any) -> list[ColumnTransformer]:
    parts = estimator.get_params().values()
    return [part for part in parts if isinstance(part, ColumnTransformer)]


def framed(
    name: str, estimator: Any, data: Dataset, ways: Sequence[Handover]
) -> tuple[Framed, list[str]]:
    """With notes. It gets what it was fitted on, or else the features and what it selects."""
    wanted: Sequence[str] = fitted_names(estimator)
    selected = [
        column
        for selector in selectors(estimator)
        for *_, columns in selector.transformers
        for column in (
            [columns] if isinstance(columns, str) or callable(columns) else _all(columns)
        )
        if isinstance(column, str)
    ]
    notes = []
    columns: FlowColumns | TableColumns
    if data.flows:
        names = wanted or list(dict.fromkeys([*FEATURES, *selected]))
        columns = FlowColumns.among(names, data.given[0])
    else:
        first = data.tables[0]
        own = [first.original_names[feature] for feature in first.features.columns]
        names = wanted or list(dict.fromkeys([*own, *selected]))
        columns, *others = map(
            TableColumns.among, [names] * 2, data.tables, data.given, strict=False
        )
        if lacking := [n for other in others for n in columns.names if n not in other.names]:
            raise InputError(f"the test input lacks columns that {name} reads: {listed(lacking)}")
        rows = pl.concat([part.rows for part in (columns, *others)], how="vertical_relaxed")
        columns = replace(columns, rows=rows)
        notes = leak_notes(name, columns, first)
    # A ColumnTransformer may have been shown columns that it never reads, the label among them.
    needed = set(wanted) & set(selected) if selected else set(wanted)
    if lacking := sorted(needed - set(columns.names)):
        raise InputError(
            f"{name} was fitted on {listed(lacking)}, which this input lacks or has as its label"
        )
    return Framed(columns, ways), notes


def _all(columns: Any) -> Sequence[Any]:
    return () if isinstance(columns, slice | int) else list(columns)


@dataclass(frozen=True)
class UserEstimator(Entry):
    estimator: Any = None

    @classmethod
    def of(cls, name: str, estimator: Any) -> Self:
        instance = hasattr(estimator, "__sklearn_tags__") and not isinstance(estimator, type)
        if not (instance and is_classifier(estimator)):
            raise InputError(f"{name} is not an instance of a scikit-learn classifier")
        if not (hasattr(estimator, "predict_proba") or hasattr(estimator, "decision_function")):
            raise InputError(f"{name} has no predict_proba or decision_function to rank rows by")
        return cls(name, "", savable=False, estimator=clone(estimator))

    def make(self, seed: int, continuous: object = None) -> Any:
        estimator = clone(self.estimator)
        settings = estimator.get_params()
        unseeded = [k for k in settings if k.endswith("random_state") and settings[k] is None]
        estimator.set_params(**dict.fromkeys(unseeded, seed))
        return estimator if hasattr(estimator, "predict_proba") else _MarginProbabilities(estimator)


class _MarginProbabilities(NamedTuple):
    """Margins as shares that keep their order, which is all that a threshold needs."""

    estimator: Any

    def fit(self, matrix: Floats, classes: Rows) -> None:
        self.estimator.fit(matrix, classes)

    def predict_proba(self, matrix: Floats) -> Floats:
        margin = np.arcsinh(self.estimator.decision_function(matrix))  # so none rounds to 1
        shares = expit(np.column_stack([-margin, margin]) if margin.ndim == 1 else margin)
        return np.asarray(shares / shares.sum(axis=1, keepdims=True))


def fit_and_classify(
    entry: Entry, framed: Framed | None, data: Dataset, train: Rows, test: Rows, seed: int
) -> Prediction:
    """Its verdicts also have `class`."""
    began = perf_counter()
    rows_of = framed.rows if framed else _described
    fit = framed.fit if framed else partial(_fit_encoded, data)
    classes = data.rows["class"].gather(train)
    names = classes.unique().sort()
    codes = classes.cast(pl.Enum(names)).to_physical().to_numpy()
    decide = _naming(fit(entry, rows_of(data, train), codes, seed), names)
    fitted, features = perf_counter(), rows_of(data, test)
    return Prediction(decide(features), fitted - began, perf_counter() - fitted, features, decide)


def _described(data: Dataset, rows: Rows) -> pl.DataFrame:
    """Flows are described anew, so that every candidate's time includes that."""
    part = data.part(rows)
    table = (
        compute_flow_features(part.rows, part.crowd(data.local), FLOW_FEATURES)
        if data.local
        else part.rows
    )
    return table.filter(part.malicious.is_not_null())


def _inputs(data: Dataset, features: pl.DataFrame) -> pl.DataFrame:
    return flow_columns(features) if data.flows else features


def _fit_encoded(data: Dataset, entry: Entry, rows: pl.DataFrame, codes: Rows, seed: int) -> Shares:
    features = _inputs(data, rows)
    encoding = Encoding.learn(features, features.columns, named.MOST_CATEGORIES)
    estimator = entry.make(seed)
    estimator.fit(encoding.matrix(features), codes)
    return lambda rows: estimator.predict_proba(encoding.matrix(_inputs(data, rows)))


def _naming(shares_of: Shares, names: pl.Series) -> Decide:
    def decide(rows: pl.DataFrame) -> pl.DataFrame:
        shares = shares_of(rows)
        given, score = names.gather(shares.argmax(axis=1)), 1 - shares[:, names.index_of(BENIGN)]
        return pl.DataFrame({"score": score, "malicious": given != BENIGN, "class": given})

    return decide


class Task(NamedTuple):
    fpr: float | None  # None: multi-class
    seed: int


class Candidate(NamedTuple):
    name: str
    entry: Entry | None  # None: a detector of flows, which chooses its own examples
    framed: Framed | None = None  # for a user's estimator that can take a frame
    encoded: bool = True  # whether it is first tried on the matrix that our recipes get

    def taking_frames(
        self, estimator: Any, data: Dataset, ways: Sequence[Handover]
    ) -> tuple[Self, list[str]]:
        """With notes. `estimator` is the user's own, which may still know its columns."""
        by_name = bool(fitted_names(estimator) or selectors(estimator))
        if not by_name and not isinstance(estimator, Pipeline):
            return self, []
        frames, notes = framed(self.name, estimator, data, ways)
        return self._replace(framed=frames, encoded=not by_name), notes

    @property
    def savable(self) -> bool:
        return self.entry is None or self.entry.savable

    def most_rows(self, data: Dataset) -> int | None:
        """The limit that it has in `train` too."""
        most = named.MOST_FLOWS if data.flows else named.MOST_ROWS
        return min(most, self.entry.most_rows or most) if self.entry else None

    def test(self, data: Dataset, train: Rows, test: Rows, task: Task) -> Prediction:
        """For several classes, the verdicts also have `class`."""
        if self.framed and self.encoded:
            with suppress(Exception):  # its steps may need a frame in a way that does not show
                return self._replace(framed=None).test(data, train, test, task)
        if task.fpr is None:
            assert self.entry  # the detectors of flows are binary only
            chosen = subsample(data.rows, train, self.most_rows(data) or len(train), task.seed)
            return fit_and_classify(self.entry, self.framed, data, chosen, test, task.seed)
        if self.entry and self.framed:
            return self.framed.test(self.entry, data, train, test, task.fpr, task.seed)
        recipe = self.entry if isinstance(self.entry, UserEstimator) else self.name
        parts = data.part(train), data.part(test)
        return fit_and_score(recipe, *parts, fpr=task.fpr, seed=task.seed, local=data.local)
