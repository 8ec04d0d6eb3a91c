"""Choosing each member's examples, then tuning and fitting one of the paper's five learners.

Rows hold FEATURES, `label` and `family`. The paper does not give its grids.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from stoutflow.errors import InputError
from stoutflow.features.flow.basic import (
    APPCON_FEATURES,
    add_derived_sizes,
    compute_appcon_features,
)
from stoutflow.flows.networks import LocalNetworks
from stoutflow.learn.appcon.detector import AppCon, Member
from stoutflow.learn.appcon.profiles import Profiles, admits, load_profiles
from stoutflow.learn.calibrate import (
    FOLDS,
    conversation_threshold,
    held_out_figures,
    held_out_folds,
)
from stoutflow.learn.estimators.published import scaled
from stoutflow.learn.estimators.wide_deep import WideDeepClassifier
from stoutflow.learn.portable.encoding import Encoding
from stoutflow.learn.portable.exporters import export
from stoutflow.learn.training import Fitted, Job
from stoutflow.learn.trees import Floats

SEARCH_FOLDS = 3
SEARCH_ROWS = 3_000  # a search fits 12 models, so it gets a sample, and the winner gets all rows
MALICIOUS = pl.col("label") == "malicious"
BENIGN_FOR_EACH = 9  # benign to malicious at 90:10
TRAINING_SHARE = 0.8
MOST_MALICIOUS = 2_000  # for one member, which keeps its fit to seconds
FEWEST_ADMITTED = 30  # fewer flows of a class inside a profile teach a member nothing


class Learner(NamedTuple):
    title: str
    make: Callable[[int], Any]  # from a seed
    grid: dict[str, list[Any]]


_NETWORK_GRID: dict[str, list[Any]] = {
    "model__hidden_layer_sizes": [(32,), (32, 16)],
    "model__alpha": [1e-5, 1e-3],
}
LEARNERS = {
    "rf": Learner(
        "Random forest",
        lambda seed: RandomForestClassifier(50, random_state=seed),
        {"max_features": ["sqrt", 0.3], "min_samples_leaf": [1, 3]},
    ),
    "mlp": Learner(
        "MLP",
        lambda seed: scaled(MLPClassifier(learning_rate_init=0.01, max_iter=40, random_state=seed)),
        _NETWORK_GRID,
    ),
    "dt": Learner(
        "Decision tree",
        lambda seed: DecisionTreeClassifier(random_state=seed),
        {"criterion": ["gini", "entropy"], "min_samples_leaf": [1, 5]},
    ),
    "wide-deep": Learner(
        "Wide & Deep", lambda seed: scaled(WideDeepClassifier(random_state=seed)), _NETWORK_GRID
    ),
    "adaboost": Learner(
        "AdaBoost",
        lambda seed: AdaBoostClassifier(DecisionTreeClassifier(), random_state=seed),
        {"estimator__max_depth": [1, 3], "learning_rate": [0.5, 1.0]},
    ),
}


def tuned(learner: str, rows: Floats, malicious: NDArray[np.bool_], seed: int) -> Any:
    """An unfitted estimator with the grid's settings of best F1 in stratified validation."""
    _, make, grid = LEARNERS[learner]
    rng = np.random.default_rng(seed)
    sample = np.concatenate(
        [
            rng.permutation(places)[: max(SEARCH_FOLDS, len(places) * SEARCH_ROWS // len(rows))]
            for places in (np.flatnonzero(malicious), np.flatnonzero(~malicious))
        ]
    )
    folds = StratifiedKFold(SEARCH_FOLDS, shuffle=True, random_state=seed)
    search = GridSearchCV(
        make(seed), grid, scoring="f1", cv=folds, refit=False, error_score="raise"
    )
    return make(seed).set_params(**search.fit(rows[sample], malicious[sample]).best_params_)


def labelled_rows(flows: pl.DataFrame, local: LocalNetworks) -> pl.DataFrame:
    return add_derived_sizes(compute_appcon_features(flows, local)).hstack(
        flows.select("label", "family")
    )


def split(rows: pl.DataFrame, seed: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """80:20 at random, within each family and within the benign flows."""
    rank = pl.int_range(pl.len()).shuffle(seed)
    training = (rank < pl.len() * TRAINING_SHARE).over("label", "family")
    return rows.filter(training), rows.filter(~training)


def mixed(malicious: pl.DataFrame, benign: pl.DataFrame, seed: int) -> pl.DataFrame:
    """The malicious rows, and nine times as many benign ones, as far as there are enough."""
    return pl.concat([malicious, at_most(benign, BENIGN_FOR_EACH * malicious.height, seed)])


def at_most(rows: pl.DataFrame, count: int, seed: int) -> pl.DataFrame:
    return rows.sample(count, seed=seed) if rows.height > count else rows


@dataclass
class Trainer:
    """Fits members. Each one's grid is searched at its first fit, and later fits reuse that."""

    learner: str
    seed: int
    _tuned: dict[tuple[str, str | None], Any] = field(default_factory=dict)

    def baseline(self, rows: pl.DataFrame) -> list[Member]:
        """One member for each family."""
        return self._members(rows, None, pl.lit(True))

    def specialists(self, rows: pl.DataFrame, profiles: Profiles) -> list[Member]:
        """One member for each family and application."""
        return [
            member
            for application in profiles.applications
            for member in self._members(rows, application, admits(profiles, application))
        ]

    def _members(self, rows: pl.DataFrame, application: str | None, gate: pl.Expr) -> list[Member]:
        benign, members = _admitted(rows.filter(~MALICIOUS), gate), []
        for (family,), flows in sorted(rows.filter(MALICIOUS).group_by("family")):
            if min(flows.height, benign.height) >= SEARCH_FOLDS:
                malicious = at_most(_admitted(flows, gate), MOST_MALICIOUS, self.seed)
                members.append(self._fit(family, application, mixed(malicious, benign, self.seed)))
        return members

    def _fit(self, family: str, application: str | None, examples: pl.DataFrame) -> Member:
        encoding = Encoding.learn(examples, APPCON_FEATURES)
        rows, target = encoding.matrix(examples), examples.select(MALICIOUS).to_series().to_numpy()
        # One thread is faster on matrices this small, and sums in the same order on any machine.
        with threadpool_limits(1), warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # the epochs are a budget
            if (family, application) not in self._tuned:
                self._tuned[family, application] = tuned(self.learner, rows, target, self.seed)
            scorer = export(clone(self._tuned[family, application]).fit(rows, target))
        return Member(family=family, application=application, encoding=encoding, scorer=scorer)


def _admitted(rows: pl.DataFrame, gate: pl.Expr) -> pl.DataFrame:
    """The rows that pass the gate or, with too few, all: padding may yet bring a family inside."""
    inside = rows.filter(gate)
    return inside if inside.height >= FEWEST_ADMITTED else rows


MOST_MEMBERS = 100  # each takes seconds to fit, and scores every flow in its charge
_TOO_WIDE = 0.5  # of malicious flows, as the mean over families


def fit_appcon(job: Job, learner: str) -> Fitted:
    """Fit on the flows that have a `label`; the whole ensemble meets the rate on held-out folds."""
    profiles = load_profiles(job.apps) if job.apps else None
    flows, fpr = job.flows.drop_nulls("label"), job.fpr
    rows, trainer = labelled_rows(flows, job.local), Trainer(learner, job.seed)
    benign = rows.select(~MALICIOUS).to_series().to_numpy()
    _check_size(rows.filter(MALICIOUS)["family"].n_unique(), profiles)

    def fitted(part: pl.DataFrame) -> AppCon:
        members = trainer.baseline(part) + (trainer.specialists(part, profiles) if profiles else [])
        if not members:
            raise InputError(
                f"too few malicious flows: AppCon needs {SEARCH_FOLDS} of one family in every"
                " training fold"
            )
        return AppCon(profiles=profiles, members=members)

    detector = fitted(rows)
    fold, method = held_out_folds(flows, job.local, job.seed)
    scores = np.zeros(rows.height)
    for held in (fold == number for number in range(FOLDS)):
        scores[held] = fitted(rows.filter(~held)).decide(rows.filter(held))["score"]
    threshold = conversation_threshold(flows.filter(benign), scores[benign], fpr)
    if threshold >= scores.max():
        least = np.mean(scores[benign] >= threshold)
        raise InputError(
            f"at --fpr {fpr:g} this recipe would flag nothing, as {least:.3%} of benign flows get"
            " its top score: ask for a higher rate, or use another recipe"
        )
    held_out = held_out_figures(rows.select("label", "family"), scores > threshold, method)
    thresholds = {"ensemble": threshold}
    detector = detector.model_copy(update={"threshold": threshold})
    lines, cautions = _gates(profiles, rows) if profiles else ([], [])
    return Fitted(detector, thresholds, held_out, profiles=lines, cautions=cautions)


def _gates(profiles: Profiles, rows: pl.DataFrame) -> tuple[list[str], list[str]]:
    """What each application's gate passes, and all together; and which are too wide."""
    lines, wide = [], []
    for application in (*profiles.applications, None):
        passed = rows.group_by("family").agg(passed=admits(profiles, application).mean())
        of_benign = pl.col("family").is_null()
        benign, malicious = (
            passed.sort("family")
            .select(
                benign=pl.col("passed").filter(of_benign).mean(),
                malicious=pl.col("passed").filter(~of_benign).mean(),
            )
            .row(0)
        )
        name = application or "all together"
        lines.append(
            f"{name}: passes {benign:.0%} of benign flows and {malicious:.0%} of malicious"
        )
        wide += [name] * (malicious > _TOO_WIDE)
    caution = f"Too wide to stop an evader, as most malicious flows pass: {', '.join(wide)}."
    return lines, [caution] * bool(wide)


def _check_size(families: int, profiles: Profiles | None) -> None:
    members = families * (1 + len(profiles.applications if profiles else ()))
    if members > MOST_MEMBERS:
        raise InputError(
            f"{families} families would take {members} classifiers, and the limit is"
            f" {MOST_MEMBERS}: merge families with --labels RULES, or use fewer profiles"
        )
