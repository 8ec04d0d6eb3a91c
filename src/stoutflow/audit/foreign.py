"""Other people's models as targets: scikit-learn, LightGBM, or a scoring function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit, logit
from sklearn import ensemble, tree
from sklearn.base import BaseEstimator, is_outlier_detector
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from stoutflow.audit.target import Target
from stoutflow.errors import InputError
from stoutflow.evade.padding import grid, padded
from stoutflow.features.flow.registry import FEATURES
from stoutflow.flows.labels import (
    LabelMeaning,
    are_labels_unambiguous,
    classify_label,
    format_label_values,
    normalize_label,
)
from stoutflow.learn.detector import TreePart
from stoutflow.learn.handover import FlowColumns, Handover, first_taken, fitted_names
from stoutflow.learn.trees import Floats, Trees

_TRIED_ROWS = 50  # on which a model shows whether it takes a kind of frame
_CHECKED_ROWS = 20_000  # of the input, on which converted trees must match the model
_CHECKED_PADDED = 100  # under each padding of the grid
# The model rounds its mean or its sigmoid, and may add its trees in any order. A proof must clear
# the threshold by more than all that can amount to, so a tie never counts as flagged.
_ROUNDING = 1e-9


class Foreign(NamedTuple):
    """Someone else's model, which flags scores above `threshold`."""

    model: Any
    features: Sequence[str] | None = None
    threshold: float = 0.5
    ways: Sequence[Handover] = (Handover(),)

    @property
    def name(self) -> str:
        return str(getattr(self.model, "__name__", type(self.model).__name__))

    @property
    def is_estimator(self) -> bool:
        return any(hasattr(self.model, way) for way in ("predict", "predict_proba"))

    def columns(self, default: Sequence[str]) -> tuple[str, ...]:
        """Those that it takes. A function gets `default`, unless the user listed some."""
        if not np.isfinite(self.threshold):
            raise InputError("threshold must be a finite number")
        if self.is_estimator:
            return _columns(self.model, self.features)
        if not callable(self.model):
            raise InputError(f"cannot audit a {self.name}: give a model or a function")
        return tuple(self.features or default)

    def scorer(
        self,
        sample: pl.DataFrame,
        lacking: str | None,
        labels: Mapping[str, LabelMeaning] | None = None,
    ) -> Callable[[pl.DataFrame], Floats]:
        """For rows like the `sample`. `lacking` is what to say if some columns are not among them.

        A ColumnTransformer may have been fitted beside columns that it never reads, and needs none.
        """
        if lacking and not isinstance(self.model, Pipeline):
            raise InputError(lacking)
        score = _scorer(self.model, labels or {}) if self.is_estimator else self.model
        named = isinstance(self.model, BaseEstimator) and bool(fitted_names(self.model))
        framed = named or not self.is_estimator

        def scores(way: Handover, rows: pl.DataFrame) -> Floats:
            if rows.is_empty():
                return np.zeros(0)
            found = np.asarray(score(way(rows) if framed else _matrix(rows)), np.float64)
            if found.shape != (rows.height,) or np.isnan(found).any():
                raise InputError("the model must give one score for each row, and no NaN")
            return found

        def tried(way: Handover) -> Handover:
            scores(way, sample.head(_TRIED_ROWS))
            return way

        try:
            return partial(scores, first_taken(self.ways, tried))
        except InputError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise InputError(lacking or f"{self.name} fails on these rows: {cause}") from error

    def verdicts(self, scores: Floats) -> pl.DataFrame:
        return pl.DataFrame({"malicious": scores > self.threshold}).with_columns(proven=False)


def foreign_target(foreign: Foreign, columns: FlowColumns, known: pl.DataFrame) -> Target:
    """`known` are the input's flows, as `columns` describes them."""
    unknown = [name for name in foreign.columns(tuple(FEATURES)) if name not in columns.names]
    lacking = (
        f"no feature is called {unknown[0]}: stoutflow.flow_features has the names; for a model"
        " of a table's own columns, give label="
        if unknown
        else None
    )
    scores = foreign.scorer(columns(known.head(_TRIED_ROWS)), lacking)

    def decide(rows: pl.DataFrame) -> pl.DataFrame:
        return foreign.verdicts(scores(columns(rows)))

    target = Target(foreign.name, decide, describe=columns.describe)
    if not foreign.is_estimator:
        return target
    if not set(columns.names) <= set(FEATURES):
        return replace(target, notes=["This model gets no proofs: it reads more than features."])
    probe = columns(_probe(known))
    try:
        part = tree_part(foreign.model, columns.names, foreign.threshold, probe, scores(probe))
    except ValueError as why:
        return replace(target, notes=[f"This model gets no proofs: {why}."])
    return replace(target, parts=[part])


def _columns(model: Any, features: Sequence[str] | None) -> tuple[str, ...]:
    if isinstance(model, BaseEstimator):
        try:
            check_is_fitted(model)
        except NotFittedError:
            raise InputError("the model is not fitted") from None
    own = fitted_names(model)
    names = tuple(features or own)
    if not names:
        raise InputError("the model does not name its columns: list them, in order, in features=")
    if own and names != own:
        raise InputError(f"features= differs from the model's own columns: {', '.join(own)}")
    width = model.num_feature() if hasattr(model, "num_feature") else None
    if (width := getattr(model, "n_features_in_", width)) not in (None, len(names)):
        raise InputError(f"the model takes {width} columns, but features= lists {len(names)}")
    return names


def class_meanings(model: Any, labels: Mapping[str, LabelMeaning]) -> dict[str, LabelMeaning]:
    """Of a classifier's classes, in order: as the input's `labels`, if they are among those."""
    classes = [str(name) for name in getattr(model, "classes_", ())]
    given = {normalize_label(value): meaning for value, meaning in labels.items()}
    if all(normalize_label(name) in given for name in classes):
        meanings = {name: given[normalize_label(name)] for name in classes}
    else:
        meanings = {name: classify_label(name, "label") or "unclear" for name in classes}
        meanings = (
            meanings if are_labels_unambiguous(meanings) else dict.fromkeys(classes, "unclear")
        )
    if classes and not 0 < list(meanings.values()).count("benign") < len(classes):
        raise InputError(
            f"cannot tell which of the model's classes ({format_label_values(classes)}) are benign:"
            " fit it on"
            " two classes, 0 and 1, or give a function that scores rows"
        )
    return meanings


def _scorer(model: Any, labels: Mapping[str, LabelMeaning]) -> Callable[[Any], Any]:
    """Higher is more malicious, and 0.5 is where the `predict` of two classes turns."""
    attacks = np.array([side != "benign" for side in class_meanings(model, labels).values()], bool)
    if not attacks.any():
        if isinstance(model, BaseEstimator) and is_outlier_detector(model):
            return lambda rows: model.predict(rows) == -1
        if hasattr(model, "predict_proba"):
            return lambda rows: model.predict_proba(rows)[:, 1]
        return lambda rows: model.predict(rows)
    if hasattr(model, "predict_proba"):
        return lambda rows: model.predict_proba(rows)[:, attacks].sum(axis=1)
    if len(attacks) == 2 and hasattr(model, "decision_function"):
        return lambda rows: expit(model.decision_function(rows) * (1 if attacks[1] else -1))
    return lambda rows: np.isin(model.predict(rows), np.asarray(model.classes_)[attacks])


def _matrix(rows: pl.DataFrame) -> Any:
    return rows.cast({pl.selectors.numeric(): pl.Float64}).to_numpy()


def _probe(known: pl.DataFrame) -> pl.DataFrame:
    plain, few = (
        known.gather_every(known.height // n + 1) for n in (_CHECKED_ROWS, _CHECKED_PADDED)
    )
    return pl.concat([plain, *(padded(few, amounts) for _, _, amounts in grid())])


class _Sum(NamedTuple):
    """The model's score is the trees' sum times `scale`, through a sigmoid if `logistic`."""

    trees: Trees
    scale: float = 1.0
    logistic: bool = False


def tree_part(
    model: Any, names: tuple[str, ...], threshold: float, probe: pl.DataFrame, scores: Floats
) -> TreePart:
    """The model's trees, if they give its `scores` on `probe`. If not, ValueError says why."""
    if type(model) is Pipeline:
        if any(step not in (None, "passthrough") for _, step in model.steps[:-1]):
            raise ValueError("its pipeline changes the features")
        model = model.steps[-1][1]
    # By exact type: a subclass may score in a way of its own.
    kind = type(model)
    if not (
        convert := _CONVERTERS.get(kind) or _LIGHTGBM.get(f"{kind.__module__}.{kind.__name__}")
    ):
        raise ValueError("it is not one of the tree models that can be read")
    trees, scale, logistic = convert(model)
    if logistic and not 0 < threshold < 1:
        raise ValueError("the threshold is not between 0 and 1")
    sums = trees.score(probe.select(pl.col(names).cast(pl.Float64)).to_numpy())
    own = expit(sums * scale) if logistic else sums * scale
    above = threshold + _ROUNDING * (min(threshold, 1 - threshold) if logistic else 1)
    cut = float(logit(above) if logistic else above) / scale
    same_scores = np.allclose(own, scores, rtol=0, atol=_ROUNDING / 10)
    if not same_scores or ((sums > cut) & (scores <= threshold)).any():
        raise ValueError("its trees, once read, do not give its own scores")
    return TreePart(trees, names, cut)


def _forest(model: Any) -> _Sum:
    members = getattr(model, "estimators_", [model])
    votes = [member.tree_.value[:, 0] for member in members]
    shares = [vote[:, 1] / vote.sum(axis=1) for vote in votes]
    return _Sum(Trees.from_sklearn(members, shares), 1 / len(members))


def _boosted(model: Any) -> _Sum:
    if model.init not in (None, "zero"):
        raise ValueError("it starts from another model's scores")
    members = list(model.estimators_[:, 0])
    values = [model.learning_rate * member.tree_.value[:, 0, 0] for member in members]
    scale = 2.0 if model.loss == "exponential" else 1.0
    base = 0.0 if model.init == "zero" else float(logit(model.init_.class_prior_[1])) / scale
    return _Sum(Trees.from_sklearn(members, values, base), scale, logistic=True)


def _booster(booster: Any) -> _Sum:
    objective = booster.dump_model(num_iteration=1).get("objective", "")
    _, _, steepness = objective.partition("sigmoid:")
    logistic = objective.split(" ")[0] in ("binary", "cross_entropy")
    return _Sum(Trees.from_lightgbm(booster), float(steepness or 1), logistic)


_CONVERTERS: dict[type, Callable[[Any], _Sum]] = {
    tree.DecisionTreeClassifier: _forest,
    tree.ExtraTreeClassifier: _forest,
    ensemble.RandomForestClassifier: _forest,
    ensemble.ExtraTreesClassifier: _forest,
    ensemble.GradientBoostingClassifier: _boosted,
}
# By name, so that other models can be audited on a system where LightGBM does not load.
_LIGHTGBM: dict[str, Callable[[Any], _Sum]] = {
    "lightgbm.basic.Booster": _booster,
    "lightgbm.sklearn.LGBMClassifier": lambda model: _booster(model.booster_),
}
