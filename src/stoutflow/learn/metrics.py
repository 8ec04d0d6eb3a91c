"""A classifier's measures, as Thanh and Lang (2020) define them. A ratio of 0 to 0 counts as 0."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from sklearn.metrics import (
    accuracy_score,
    average_precision_score,
    multilabel_confusion_matrix,
)


@dataclass(frozen=True)
class Measures:
    """Of one class against the rest, or a mean of those."""

    accuracy: float
    sensitivity: float  # recall
    specificity: float
    efficiency: float  # the mean of those two
    precision: float
    fnr: float
    fpr: float
    f_measure: float
    g_mean: float  # the geometric mean of sensitivity and specificity

    @classmethod
    def of_counts(cls, tp: int, fp: int, tn: int, fn: int) -> Measures:
        sensitivity, specificity = _ratio(tp, tp + fn), _ratio(tn, tn + fp)
        return cls(
            accuracy=_ratio(tp + tn, tp + fp + tn + fn),
            sensitivity=sensitivity,
            specificity=specificity,
            efficiency=(sensitivity + specificity) / 2,
            precision=_ratio(tp, tp + fp),
            fnr=_ratio(fn, tp + fn),
            fpr=_ratio(fp, tn + fp),
            f_measure=_ratio(2 * tp, 2 * tp + fp + fn),
            g_mean=(sensitivity * specificity) ** 0.5,
        )

    @classmethod
    def mean(cls, many: Sequence[Measures], weights: Sequence[int] | None = None) -> Measures:
        table = np.array([astuple(measures) for measures in many])
        return cls(*np.average(table, axis=0, weights=weights).tolist())


@dataclass(frozen=True)
class Evaluation:
    accuracy: float  # the share of rows given their own class
    per_class: dict[Any, Measures]
    support: dict[Any, int]  # each class's true rows
    weighted: Measures  # by support


def evaluate(truth: ArrayLike, predicted: ArrayLike) -> Evaluation:
    """For any number of classes. With labels of True and False, read `per_class[True]`."""
    truth, predicted = _paired(truth, predicted)
    per_class, support = {}, {}
    labels = np.union1d(truth, predicted)
    matrices = multilabel_confusion_matrix(truth, predicted, labels=labels).tolist()
    for label, ((tn, fp), (fn, tp)) in zip(labels.tolist(), matrices, strict=True):
        per_class[label], support[label] = Measures.of_counts(tp, fp, tn, fn), tp + fn
    weighted = Measures.mean(list(per_class.values()), list(support.values()))
    return Evaluation(float(accuracy_score(truth, predicted)), per_class, support, weighted)


def against_normal(truth: ArrayLike, flagged: ArrayLike, attack: Any, normal: Any) -> Evaluation:
    """A detector's verdicts on the rows of one attack class, as True, and of the normal class."""
    truth, flagged = _paired(truth, flagged)
    kept = (truth == attack) | (truth == normal)
    return evaluate(truth[kept] == attack, _flags(flagged[kept], "flagged"))


def pr_auc(positive: ArrayLike, scores: ArrayLike) -> float:
    """Average precision: the area under the precision-recall steps, with no interpolation."""
    positive, scores = _paired(positive, scores)
    if not (positive := _flags(positive, "positive")).any():
        return 0.0
    # Only the order counts, and scikit-learn refuses infinite scores.
    _, ranks = np.unique(-scores.astype(np.float64), return_inverse=True)
    return float(average_precision_score(positive, -ranks))


def class_pr_auc(
    truth: ArrayLike, probabilities: ArrayLike, classes: ArrayLike
) -> tuple[dict[Any, float], float]:
    """Each class's PR-AUC against the rest, from a column a class; and their mean by support."""
    truth, columns = np.asarray(truth), np.asarray(probabilities).T
    pairs = zip(np.asarray(classes).tolist(), columns, strict=True)
    areas = {label: pr_auc(truth == label, column) for label, column in pairs}
    return areas, float(sum(area * (truth == label).mean() for label, area in areas.items()))


def _paired(first: ArrayLike, second: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
    one, other = np.asarray(first), np.asarray(second)
    if one.ndim != 1 or one.shape != other.shape or not len(one):
        raise ValueError(f"needs two equally long lists of rows, not {one.shape} and {other.shape}")
    return one, other


def _flags(values: NDArray[Any], name: str) -> NDArray[Any]:
    """A cast would take every name of a class, every score and -1 for true."""
    if odd := set(values.tolist()) - {0, 1}:
        raise ValueError(f"{name} must be true or false for each row, not {min(odd, key=str)!r}")
    return values.astype(bool)


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
