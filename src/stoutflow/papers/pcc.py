"""Wang, Wang, Shyam and Wong (2016): classifiers against attacks that training never saw."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from math import exp
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import AdaBoostClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from stoutflow.learn.catalogue import CATALOGUE
from stoutflow.learn.estimators.lasso import plain_logistic
from stoutflow.learn.estimators.pcc import PrincipalComponentClassifier
from stoutflow.learn.estimators.pcc_stack import PCCStack
from stoutflow.papers.comparison import Comparison, Figure, Row, Table
from stoutflow.papers.pcc_data import TEST_ROWS, TRAINING_ROWS, Split, official_split
from stoutflow.progress import Progress
from stoutflow.threads import map_in_threads

CITATION = "Wang, Wang, Shyam and Wong, Network Intrusion Detection, NYC Data Science Academy, 2016"
MAJOR, MINOR = 4, 27
FOREST_COLUMNS = 15  # tried at each split
LOG_LAMBDAS, PUBLISHED_LOG_LAMBDA = (-1, -2, -3, -4, -5, -6), -3
SLOW_ROWS = 25_000  # about the size of the official 20% set
TOLERANCE = 0.02  # an accuracy this near to the published one reproduces it
SEED = 0

_UNDER_80 = Figure(0.8, bound="under")
_Published = tuple[Figure | None, Figure | None, Figure | None]  # accuracy, recall, false positives


def _figures(accuracy: float, recall: float | None, false_positives: float) -> _Published:
    return Figure(accuracy), Figure(recall) if recall else None, Figure(false_positives)


@dataclass(frozen=True)
class _Method:
    name: str
    make: Callable[[Split], Any]
    published: _Published = (_UNDER_80, None, None)
    slow: bool = False
    cause: str = "The publication does not give all of its settings."  # likely, if ours differs


def _pcc(split: Split) -> Any:
    return PrincipalComponentClassifier(MAJOR, MINOR, columns=split.continuous)


def _lasso(log_lambda: int) -> Any:
    return CATALOGUE["lasso"].make(SEED).set_params(model__alpha=exp(log_lambda))


_CUT_OFFS = (
    "The publication tunes each cut-off apart, by a rule that it does not give; ours are the pair "
    "with the best training accuracy."
)
_PREPARED_APART = (
    "The publication may have prepared its test rows in another way than its training rows: even "
    "after reshuffling, its Lasso does 6 points worse on them, which chance does not explain."
)
_METHODS = (
    _Method("PCC", _pcc, _figures(0.80, 0.92, 0.29), cause=_CUT_OFFS),
    _Method(
        "PCC stack",
        lambda split: PCCStack(_pcc(split), random_state=SEED),
        _figures(0.83, None, 0.13),
        slow=True,
        cause=f"It does not say how the two are joined. {_CUT_OFFS}",
    ),
    _Method(
        "Logistic regression",
        lambda _: make_pipeline(StandardScaler(), plain_logistic()),
        slow=True,
    ),
    _Method(
        "Lasso",
        lambda _: _lasso(PUBLISHED_LOG_LAMBDA),
        _figures(0.70, 0.48, 0.019),
        slow=True,
        cause=_PREPARED_APART,
    ),
    _Method(
        "Random forest",
        lambda _: CATALOGUE["forest"].make(SEED).set_params(max_features=FOREST_COLUMNS),
        _figures(0.7721, 0.6197, 0.0266),
    ),
    _Method(
        "XGBoost",
        lambda _: CATALOGUE["xgboost"].make(SEED),
        _figures(0.7694, 0.6157, 0.0275),
        cause="The publication does not give its number of rounds.",
    ),
    _Method("AdaBoost", lambda _: AdaBoostClassifier(random_state=SEED), slow=True),
    _Method("Naive Bayes", lambda _: CATALOGUE["bayes"].make(SEED)),
)
_RESHUFFLED: dict[str, _Published] = {
    "Lasso": _figures(0.8563, 0.7283, 0.0243),
    "Random forest": (None, None, None),
    "PCC": (None, None, None),
}
_NOTES = (
    "Every classifier flags above a probability of 0.5. Nothing is chosen on the test file.",
    "The publication finds that naive Bayes has high recall and many false positives, but its text "
    "gives no figures. Ours is Gaussian in every column, on a logarithmic scale.",
    "Data and labels: NSL-KDD (Tavallaee et al., 2009), University of New Brunswick.",
)


def reproduce(data: Path, progress: Progress, *, full: bool = False) -> Comparison:
    notes: list[str] = []
    split = official_split(data, notes)
    most = None if full else SLOW_ROWS
    methods = [m for m in _METHODS if m.name != "XGBoost" or find_spec("xgboost")]
    if len(methods) < len(_METHODS):
        notes.append("XGBoost was left out: pip install 'stoutflow[xgboost]'")
    mixed = split.reshuffled(SEED)
    again = [method for method in methods if method.name in _RESHUFFLED]
    jobs = [(m.make(split), split, most if m.slow else None) for m in methods]
    jobs += [(m.make(mixed), mixed, most) for m in again]
    jobs += [(_lasso(log_lambda), split, most) for log_lambda in LOG_LAMBDAS]
    done = []
    with threadpool_limits(1):
        for trial in map_in_threads(lambda job: _Trial(*job), jobs):
            done.append(trial)
            progress("fitting classifiers", len(done), len(jobs))
    trials = iter(done)
    tables = [_method_table(method, next(trials)) for method in methods]
    tables.append(_reshuffled_table({method.name: next(trials) for method in again}))
    tables.append(_path_table(list(trials)))
    return Comparison(CITATION, (_data_table(split), *tables), (*notes, *_NOTES))


class _Trial:
    """A model fitted on at most `most` training rows, and its verdicts on the test rows."""

    def __init__(self, model: Any, split: Split, most: int | None) -> None:
        train = split.train.sample(most, SEED)
        self.model, self.split, self.rows = model, split, len(train.malicious)
        model.fit(train.rows, train.malicious)
        self.flagged = np.asarray(model.predict(split.test.rows), bool)
        self.accuracy = float((self.flagged == split.test.malicious).mean())

    def share(self, rows: NDArray[np.bool_]) -> Figure | None:
        return Figure(float(self.flagged[rows].mean())) if rows.any() else None

    def measures(self, published: _Published, prefix: str = "") -> list[Row]:
        malicious = self.split.test.malicious
        ours = Figure(self.accuracy), self.share(malicious), self.share(~malicious)
        names = ("accuracy", "recall", "false positives")
        return [
            Row(f"{prefix}: {name}" if prefix else name.capitalize(), "share", figure, theirs)
            for name, figure, theirs in zip(names, ours, published, strict=True)
        ]

    def sampling(self) -> tuple[str, ...]:
        whole = len(self.split.train.malicious)
        note = f"Trained on {self.rows:,} of {whole:,} rows, drawn at random; --full uses all."
        return (note,) if self.rows < whole else ()


def _data_table(split: Split) -> Table:
    unseen = split.unseen
    rows = (
        ("Training rows", len(split.train.malicious), TRAINING_ROWS),
        ("Test rows", len(split.test.malicious), TEST_ROWS),
        ("Continuous columns", len(split.continuous), 32),
        ("Attack types only in the test file", len(set(split.test.classes[unseen])), 17),
    )
    counts = [Row(name, "count", Figure(ours), Figure(theirs)) for name, ours, theirs in rows]
    return Table(split.name, (*counts, Row("Their rows", "count", Figure(int(unseen.sum())))))


def _method_table(method: _Method, trial: _Trial) -> Table:
    unseen, malicious = trial.split.unseen, trial.split.test.malicious
    rows = trial.measures(method.published)
    missed = [row.measure.lower() for row in rows if _differs(row)]
    rows += [
        Row("Recall on attack types seen in training", "share", trial.share(malicious & ~unseen)),
        Row("Recall on attack types never seen", "share", trial.share(unseen)),
    ]
    notes = trial.sampling()
    if missed:
        notes += (f"Not reproduced: {', '.join(missed)}. {method.cause}",)
    return Table(method.name, tuple(rows), notes)


def _differs(row: Row) -> bool:
    if not (row.ours and row.published):
        return False
    gap = row.ours.value - row.published.value
    return gap >= 0 if row.published.bound == "under" else abs(gap) > TOLERANCE


def _reshuffled_table(trials: dict[str, _Trial]) -> Table:
    rows = [r for name, trial in trials.items() for r in trial.measures(_RESHUFFLED[name], name)]
    lasso = trials["Lasso"]
    unseen = int(lasso.split.unseen.sum())
    rows.append(Row("Test rows of attack types never seen", "count", Figure(unseen)))
    notes = [
        "Both files are pooled and split again at random, in the same sizes. The attacks that "
        "were new are now trained on, so these figures say nothing of new attacks.",
        *lasso.sampling(),
    ]
    if missed := [row.measure for row in rows if _differs(row)]:
        notes.append(f"Not reproduced: {', '.join(missed)}. {_PREPARED_APART}")
    return Table("Training and test rows reshuffled", tuple(rows), tuple(notes))


def _path_table(trials: list[_Trial]) -> Table:
    rows = []
    for log_lambda, trial in zip(LOG_LAMBDAS, trials, strict=True):
        train, prefix = trial.split.train, f"Lambda exp({log_lambda})"
        kept = Figure(int(np.count_nonzero(trial.model[-1].coef_)))
        fitted = Figure(float(trial.model.score(train.rows, train.malicious)))
        chosen = log_lambda == PUBLISHED_LOG_LAMBDA
        rows += [
            Row(f"{prefix}: columns kept", "count", kept, Figure(12) if chosen else None),
            Row(f"{prefix}: training accuracy", "share", fitted, Figure(0.95) if chosen else None),
            Row(f"{prefix}: test accuracy", "share", Figure(trial.accuracy)),
        ]
    return Table("The Lasso's path", tuple(rows), trials[0].sampling())
