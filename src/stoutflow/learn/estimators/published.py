"""The settings behind each name in `learn.catalogue`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    RandomForestClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier
lazy from lightgbm import LGBMClassifier

from stoutflow.errors import InputError
from stoutflow.learn.estimators.decorate import DecorateClassifier
from stoutflow.learn.estimators.lasso import LassoLogistic, plain_logistic
from stoutflow.learn.estimators.margins import MarginClassifier
from stoutflow.learn.estimators.numbered import NumberedClasses
from stoutflow.learn.estimators.pcc import PrincipalComponentClassifier
from stoutflow.learn.estimators.pcc_stack import PCCStack
from stoutflow.learn.estimators.resampled_boost import ResampledBoostClassifier

MEMBERS = 10  # Weka's default for Bagging and AdaBoost
INNER_FOLDS = 3  # for a stack's inputs; each fold costs a whole fit
STACKED = 3  # members of a stack over one learner: with the folds, as many fits as bagging

# The nearest that scikit-learn has to Weka's J48, NaiveBayes, Logistic, LibSVM, IBk and RandomTree.
_LEARNERS: dict[str, Callable[[int], Any]] = {
    "tree": lambda seed: DecisionTreeClassifier(
        criterion="entropy", min_samples_leaf=2, random_state=seed
    ),
    # With less smoothing, one category that a class never showed rules that class out.
    "bayes": lambda _: GaussianNB(var_smoothing=1e-3),
    "logistic": lambda _: plain_logistic(),
    "svm": lambda _: MarginClassifier(),
    "knn": lambda _: KNeighborsClassifier(1),
    "random-tree": lambda seed: DecisionTreeClassifier(
        criterion="entropy", max_features="log2", random_state=seed
    ),
}
_UNSCALED = ("tree", "random-tree")
# k-NN takes no weights, and an SVM reads AdaBoost's, which sum to one, as a tiny C.
_RESAMPLED = ("svm", "knn")


def build(name: str, seed: int, continuous: Sequence[int] | None = None) -> Any:
    columns = None if continuous is None else tuple(map(int, continuous))
    match name:
        case "forest":
            return RandomForestClassifier(random_state=seed)
        case "stacking":
            return scaled(_stack(_all_learners(seed), seed))
        case "voting":
            return scaled(VotingClassifier(_all_learners(seed), voting="soft"))
        case "mlp":
            network = MLPClassifier((64, 32), learning_rate_init=0.005, tol=1e-3, random_state=seed)
            return scaled(network)
        case "lasso":
            lasso = LassoLogistic(random_state=seed)
            return Pipeline([("scale", StandardScaler()), ("model", lasso)])
        case "xgboost":
            return _xgboost(seed)
        case "lightgbm":
            return LGBMClassifier(
                n_estimators=400,
                learning_rate=0.05,
                num_leaves=63,
                random_state=seed,
                n_jobs=1,
                verbose=-1,
            )
        case "pcc":
            return PrincipalComponentClassifier(columns=columns)
        case "pcc-stack":
            return PCCStack(PrincipalComponentClassifier(columns=columns), random_state=seed)
    if name in _LEARNERS:
        learner, model = name, _LEARNERS[name](seed)
    else:
        technique, _, learner = name.partition("-")
        model = _ensemble(technique, learner, seed)
    return model if learner in _UNSCALED else scaled(model)


def scaled(model: Any) -> Any:
    """Sizes span nine orders of magnitude, which only trees ignore."""
    compress = FunctionTransformer(np.arcsinh)
    return Pipeline([("compress", compress), ("scale", StandardScaler()), ("model", model)])


def _all_learners(seed: int) -> list[tuple[str, Any]]:
    return [(learner, make(seed)) for learner, make in _LEARNERS.items()]


def _ensemble(technique: str, learner: str, seed: int) -> Any:
    model = _LEARNERS[learner](seed)
    if technique == "stacking":
        # Copies of one learner would all agree, so each gets a bootstrap sample of its own.
        seeds = np.random.SeedSequence(seed).generate_state(STACKED).tolist()
        copies = [BaggingClassifier(model, 1, random_state=own) for own in seeds]
        return _stack([(f"copy{place}", copy) for place, copy in enumerate(copies)], seed)
    kinds = {
        "bagging": BaggingClassifier,
        "adaboost": ResampledBoostClassifier if learner in _RESAMPLED else AdaBoostClassifier,
        "decorate": DecorateClassifier,
    }
    return kinds[technique](model, n_estimators=MEMBERS, random_state=seed)


def _stack(members: list[tuple[str, Any]], seed: int) -> Any:
    folds = StratifiedKFold(INNER_FOLDS, shuffle=True, random_state=seed)
    return StackingClassifier(members, LogisticRegression(max_iter=1000), cv=folds)


def _xgboost(seed: int) -> Any:
    try:
        from xgboost import XGBClassifier
    except ImportError:
        raise InputError("xgboost needs an extra: pip install 'stoutflow[xgboost]'") from None
    # The publication gives the rate but not the rounds. After 200, 2% of the first error is left.
    booster = XGBClassifier(learning_rate=0.02, n_estimators=200, n_jobs=1, random_state=seed)
    return NumberedClasses(booster)
