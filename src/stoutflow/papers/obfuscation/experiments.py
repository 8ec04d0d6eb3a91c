"""The paper's experiments. Every verdict is of a model that saw no copy of that connection."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from stoutflow.evade.techniques import TECHNIQUES
from stoutflow.learn.estimators.forward_selection import ForwardSelector
from stoutflow.learn.estimators.gaussian_bayes import GaussianBayes
from stoutflow.learn.estimators.kernel_bayes import KernelBayes
from stoutflow.papers.obfuscation.corpus import SEED, Corpus, Mask, Rows

KERNELS, GAUSSIAN = "Kernel naive Bayes", "Gaussian naive Bayes"
_INNER_FOLDS = 3

# The paper names the parameters that it searched, but not their values. Ours bracket the defaults,
# for columns of unit variance.
CLASSIFIERS: Mapping[str, tuple[Any, dict[str, list[Any]]]] = {
    KERNELS: (KernelBayes(), {"bandwidth": [0.05, 0.2, 0.5]}),
    # The smoothing stands in for the paper's Laplace correction.
    GAUSSIAN: (GaussianBayes(var_smoothing=1e-3), {"var_smoothing": [1e-3]}),
    "Decision tree": (
        DecisionTreeClassifier(criterion="entropy", max_depth=10, random_state=SEED),
        {"min_impurity_decrease": [0.0, 0.001, 0.01]},
    ),
    "SVM": (SVC(), {"C": [1, 30], "gamma": [0.1, 1]}),
    "Logistic regression": (LogisticRegression(solver="newton-cholesky"), {"alpha": [10, 1, 0.01]}),
}
Selection = Mapping[str, Rows]  # each classifier's columns


@dataclass(frozen=True)
class Tuned:
    """A classifier with its columns and parameters settled."""

    estimator: Any
    columns: Rows

    def flags(self, corpus: Corpus, train: Rows, test: Rows) -> Mask:
        values = corpus.values[:, self.columns]
        model = make_pipeline(StandardScaler(), self.estimator)
        return np.asarray(model.fit(values[train], corpus.malicious[train]).predict(values[test]))


def select(corpus: Corpus, rows: Rows) -> Selection:
    """Each naive Bayes selects for itself. The other three would need thousands of fits, and take
    the kernel one's features, which are also the ones that the paper lists."""
    values, folds = _scaled(corpus.values[rows]), list(corpus.folds(rows, _INNER_FOLDS))
    own = {
        name: ForwardSelector(CLASSIFIERS[name][0], cv=folds).fit(values, corpus.malicious[rows])
        for name in (KERNELS, GAUSSIAN)
    }
    return {name: own.get(name, own[KERNELS]).order_ for name in CLASSIFIERS}


def tune(corpus: Corpus, rows: Rows, selection: Selection) -> dict[str, Tuned]:
    folds = list(corpus.folds(rows, _INNER_FOLDS))
    tuned = {}
    for name, (estimator, grid) in CLASSIFIERS.items():
        search = GridSearchCV(
            estimator, grid, scoring=_average_recall, cv=folds, error_score="raise"
        )
        search.fit(_scaled(corpus.values[np.ix_(rows, selection[name])]), corpus.malicious[rows])
        tuned[name] = Tuned(search.best_estimator_, selection[name])
    return tuned


def _scaled(values: Any) -> Any:
    return StandardScaler().fit_transform(values)


def _average_recall(model: Any, values: Any, malicious: Mask) -> float:
    flags = model.predict(values)
    return float(flags[malicious].mean() + 1 - flags[~malicious].mean()) / 2


FOLDS = 5
_UNKNOWN_FOLDS = 3  # each selects features again for each of the seven techniques

Flags = dict[str, Mask]  # each classifier's verdict on every row
Step = Callable[[], None]


@dataclass(frozen=True)
class Validated:
    """DL is direct attacks and legitimate traffic; DOL adds the obfuscated connections."""

    unaware: Flags  # DL features, trained on DL
    retrained: Flags  # DL features, trained on DOL
    aware: Flags  # DOL features, trained on DOL
    selections: Mapping[str, list[Selection]]  # "DL" and "DOL", for each fold


def cross_validate(corpus: Corpus, step: Step) -> Validated:
    unaware, retrained, aware = (_no_flags(corpus) for _ in range(3))
    selections: dict[str, list[Selection]] = {"DL": [], "DOL": []}
    for train, test in corpus.folds(np.arange(len(corpus.facts)), FOLDS):
        direct = train[~corpus.obfuscated[train]]
        dl, dol = select(corpus, direct), select(corpus, train)
        selections["DL"].append(dl)
        selections["DOL"].append(dol)
        for flags, rows, chosen in (
            (unaware, direct, dl),
            (retrained, train, dl),
            (aware, train, dol),
        ):
            _judge(flags, corpus, tune(corpus, rows, chosen), rows, test)
        step()
    return Validated(unaware, retrained, aware, selections)


def leave_one_out(corpus: Corpus, step: Step) -> tuple[dict[str, Flags], dict[str, Flags]]:
    """Verdicts with one instance ("k") unseen, and with one technique ("klmn") unseen.

    Features and parameters are chosen without the whole technique, for its instances too.
    """
    present = set(corpus.facts["instance"].filter(corpus.malicious))
    techniques: dict[str, str] = defaultdict(str)
    for letter, conditions in TECHNIQUES.items():
        techniques[conditions.group] += letter * (letter in present)
    unseen = [letters for letters in techniques.values() if letters]
    results: dict[str, Flags] = defaultdict(partial(_no_flags, corpus))
    for train, test in corpus.folds(np.arange(len(corpus.facts)), _UNKNOWN_FOLDS):
        for letters in unseen:
            rows = _without(corpus, train, letters)
            tuned = tune(corpus, rows, select(corpus, rows))
            for left_out in {letters, *letters}:
                _judge(results[left_out], corpus, tuned, _without(corpus, train, left_out), test)
            step()
    instances = {letter: results[letter] for letter in sorted("".join(unseen))}
    return instances, {letters: results[letters] for letters in unseen}


def divergence(corpus: Corpus, selections: Iterable[Selection]) -> dict[str, tuple[int, float]]:
    """For each feature of the kernel classifier: the folds that chose it, and the share of
    obfuscated attacks with a value that no direct attack on the same service has."""
    columns, folds = np.unique(np.concatenate([s[KERNELS] for s in selections]), return_counts=True)
    direct, disguised = corpus.malicious & ~corpus.obfuscated, corpus.malicious & corpus.obfuscated
    services = [
        corpus.where("service", [s]) for s in corpus.facts["service"].filter(direct).unique()
    ]
    found = {}
    for column, count in zip(columns, folds, strict=True):
        values = corpus.values[:, column].round(9)  # rounding error is no divergence
        same = sum(np.isin(values[s & disguised], values[s & direct]).sum() for s in services)
        found[corpus.features.columns[column]] = int(count), float(1 - same / disguised.sum())
    return found


def _without(corpus: Corpus, rows: Rows, instances: str) -> Rows:
    return rows[~corpus.where("instance", instances)[rows]]


def _no_flags(corpus: Corpus) -> Flags:
    return {name: np.zeros(len(corpus.facts), bool) for name in CLASSIFIERS}


def _judge(
    flags: Flags, corpus: Corpus, tuned: Mapping[str, Tuned], train: Rows, test: Rows
) -> None:
    for name, classifier in tuned.items():
        flags[name][test] = classifier.flags(corpus, train, test)
