"""The published classifiers by name. scikit-learn is imported only when one is made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

lazy from stoutflow.learn.estimators.published import build


@dataclass(frozen=True)
class Entry:
    name: str
    description: str
    savable: bool = True  # when fitted to two classes, `portable.exporters.export` takes it
    benign_only: bool = False  # benign rows alone are enough to fit it; it also takes labels
    most_rows: int | None = None  # past this, one fit and its scoring take minutes on one core
    multi_class: bool = True

    def make(self, seed: int, continuous: Sequence[int] | None = None) -> Any:
        """An unfitted estimator for the matrix of an `Encoding`, with its own scaling.

        `continuous` are the places of the continuous columns; by default, all are.
        """
        return build(self.name, seed, continuous)


# A kernel SVM's fit and k-NN's scoring cost the square of the rows, and both keep training rows.
_LEARNERS = [
    Entry("tree", "decision tree"),
    Entry("bayes", "Gaussian naive Bayes"),
    Entry("logistic", "logistic regression"),
    Entry("svm", "kernel SVM", savable=False, most_rows=30_000),
    Entry("knn", "nearest neighbour", savable=False, most_rows=90_000),
    Entry("random-tree", "random tree"),
]
_TECHNIQUES = {
    "bagging": "Bagging",
    "adaboost": "AdaBoost",
    "stacking": "Stacking",
    "decorate": "DECORATE",
}


def _ensemble(technique: str, learner: Entry) -> Entry:
    # Ten members at a quadratic cost afford a third of the rows.
    most = learner.most_rows and learner.most_rows // 3
    if technique == "decorate":  # up to 50 fits, each on twice the rows
        most = most // 3 if most else 100_000
    title = f"{_TECHNIQUES[technique]} over {learner.description}"
    return Entry(f"{technique}-{learner.name}", title, learner.savable, most_rows=most)


_HOMOGENEOUS = [_ensemble(technique, learner) for technique in _TECHNIQUES for learner in _LEARNERS]
_MIXED = [
    Entry("stacking", "Stacking over all six learners", savable=False, most_rows=15_000),
    Entry("voting", "mean probability of all six learners", savable=False, most_rows=30_000),
]
_OTHERS = [
    Entry("forest", "random forest"),
    Entry("mlp", "multilayer perceptron"),
    Entry("lasso", "Lasso logistic regression"),
    Entry("xgboost", "XGBoost"),
    Entry("lightgbm", "LightGBM"),
    Entry("pcc", "Principal Component Classifier", benign_only=True, multi_class=False),
    Entry("pcc-stack", "PCC stacked on logistic regression", multi_class=False),
]

# Ours, and outside the catalogue: it is fitted on a frame, and so has no `make`.
WARY = Entry("wary-forest", "forests of known attacks, and one of what is normal")

LEARNERS = tuple(entry.name for entry in _LEARNERS)
HOMOGENEOUS = tuple(entry.name for entry in _HOMOGENEOUS)
MIXED = tuple(entry.name for entry in _MIXED)
CATALOGUE: Mapping[str, Entry] = MappingProxyType(
    {entry.name: entry for entry in (*_LEARNERS, *_HOMOGENEOUS, *_MIXED, *_OTHERS)}
)
