"""From fitted scikit-learn estimators to stored scorers, with one function for each type."""

import json
from functools import singledispatch
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    ExtraTreesClassifier,
    RandomForestClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, RobustScaler, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from stoutflow.files.stored import require
from stoutflow.learn.estimators.decorate import DecorateClassifier
from stoutflow.learn.estimators.lasso import LassoLogistic
from stoutflow.learn.estimators.numbered import NumberedClasses
from stoutflow.learn.estimators.pcc import PrincipalComponentClassifier
from stoutflow.learn.estimators.pcc_stack import PCCStack
from stoutflow.learn.estimators.resampled_boost import ResampledBoostClassifier
from stoutflow.learn.estimators.wide_deep import WideDeepClassifier
from stoutflow.learn.portable.scorers import (
    Bayes,
    Committee,
    Components,
    Compress,
    Network,
    Piped,
    Scale,
    Scorer,
    Select,
    Stack,
    Step,
    TreeSum,
    WideDeep,
)
from stoutflow.learn.trees import LEAF, Trees


def export(estimator: Any) -> Scorer:
    """A scorer that gives the estimator's `predict_proba(rows)[:, 1]`, or a ValueError."""
    require(len(estimator.classes_) == 2, "only a classifier of two classes can be stored")
    return as_scorer(estimator)


@singledispatch
def as_scorer(estimator: Any) -> Scorer:
    # Known by name: XGBoost may be absent, and both are slow to import.
    match type(estimator).__name__:
        case "LGBMClassifier":
            objective = estimator.booster_.dump_model(num_iteration=1).get("objective")
            require(objective == "binary sigmoid:1", "LightGBM is stored only with its usual loss")
            return TreeSum(trees=Trees.from_lightgbm(estimator.booster_), logistic=True)
        case "XGBClassifier":
            require(np.isnan(estimator.missing), "a number that means missing cannot be stored")
            return TreeSum(trees=xgboost_trees(estimator.get_booster()), logistic=True)
    raise ValueError(f"a {type(estimator).__name__} cannot be stored")


@as_scorer.register(DecisionTreeClassifier)
@as_scorer.register(RandomForestClassifier)
@as_scorer.register(ExtraTreesClassifier)
def _forest(estimator: Any) -> Scorer:
    trees = getattr(estimator, "estimators_", [estimator])
    shares = [tree.tree_.value[:, 0, 1] / len(trees) for tree in trees]
    return TreeSum(trees=Trees.from_sklearn(trees, shares))


@as_scorer.register(AdaBoostClassifier)
@as_scorer.register(ResampledBoostClassifier)
def _adaboost(estimator: Any) -> Scorer:
    trees, weights = estimator.estimators_, estimator.estimator_weights_
    if not isinstance(trees[0], DecisionTreeClassifier):
        members = list(map(export, trees))
        return Committee(members=members, weights=weights[: len(trees)].tolist(), boosted=True)
    # SAMME: each tree votes for one class and against the other, hence the factor of two.
    votes = [
        np.where(tree.tree_.value[:, 0].argmax(axis=1), 2.0, -2.0) * weight / weights.sum()
        for tree, weight in zip(trees, weights[: len(trees)], strict=True)
    ]
    return TreeSum(trees=Trees.from_sklearn(trees, votes), logistic=True)


@as_scorer.register(BaggingClassifier)
def _bagging(estimator: Any) -> Scorer:
    inputs = estimator.n_features_in_
    members: list[Scorer] = [
        Piped(inputs=inputs, steps=[Select(columns=columns.tolist())], scorer=export(member))
        for member, columns in zip(
            estimator.estimators_, estimator.estimators_features_, strict=True
        )
    ]
    return Committee(members=members, weights=[1.0] * len(members))


@as_scorer.register(DecorateClassifier)
def _decorate(estimator: Any) -> Scorer:
    members = list(map(export, estimator.estimators_))
    return Committee(members=members, weights=[1.0] * len(members))


@as_scorer.register(VotingClassifier)
def _voting(estimator: Any) -> Scorer:
    require(estimator.voting == "soft", "hard voting gives no probability to store")
    given = [1.0] * len(estimator.estimators) if estimator.weights is None else estimator.weights
    pairs = zip(estimator.estimators, given, strict=True)
    weights = [float(weight) for (_, member), weight in pairs if member != "drop"]
    return Committee(members=list(map(export, estimator.estimators_)), weights=weights)


@as_scorer.register(StackingClassifier)
def _stacking(estimator: Any) -> Scorer:
    members = list(map(export, estimator.estimators_))
    methods = set(estimator.stack_method_) - {"drop"}
    require(methods == {"predict_proba"}, "only a stack of probabilities can be stored")
    final = export(estimator.final_estimator_)
    return Stack(members=members, final=final, passthrough=estimator.passthrough)


@as_scorer.register(NumberedClasses)
def _numbered(estimator: Any) -> Scorer:
    return as_scorer(estimator.estimator_)


@as_scorer.register(LogisticRegression)
@as_scorer.register(LassoLogistic)
def _linear(estimator: Any) -> Scorer:
    return Network.of([estimator.coef_.T], [estimator.intercept_])


@as_scorer.register(GaussianNB)
def _bayes(estimator: Any) -> Scorer:
    means, variances = estimator.theta_.tolist(), estimator.var_.tolist()
    return Bayes(priors=estimator.class_prior_.tolist(), means=means, variances=variances)


@as_scorer.register(PrincipalComponentClassifier)
def _pcc(estimator: Any) -> Scorer:
    major, minor = estimator.whitened_axes()
    return Components(
        inputs=estimator.n_features_in_,
        columns=estimator.columns_.tolist(),
        mean=estimator.mean_.tolist(),
        scale=estimator.scale_.tolist(),
        axes=(major.tolist(), minor.tolist()),
        cutoffs=estimator.cutoffs_.tolist(),
        benign_first=not estimator.benign_place_,
    )


@as_scorer.register(PCCStack)
def _pcc_stack(estimator: Any) -> Scorer:
    members = [as_scorer(estimator.logistic_)]
    return Stack(members=members, final=as_scorer(estimator.pcc_), passthrough=True)


@as_scorer.register(MLPClassifier)
def _mlp(estimator: Any) -> Scorer:
    return Network.of(estimator.coefs_, estimator.intercepts_, estimator.activation)


@as_scorer.register(WideDeepClassifier)
def _wide_deep(estimator: Any) -> Scorer:
    return WideDeep(
        deep=Network.of(estimator.coefs_, estimator.intercepts_),
        linear=estimator.linear_.tolist(),
        cuts=estimator.cuts_.tolist(),
        crosses=estimator.crosses_.tolist(),
    )


@as_scorer.register(Pipeline)
def _pipeline(estimator: Any) -> Scorer:
    *steps, last = (step for _, step in estimator.steps if step not in (None, "passthrough"))
    inputs = [*steps, last][0].n_features_in_
    return Piped(inputs=inputs, steps=list(map(_step, steps)), scorer=as_scorer(last))


def _step(step: Any) -> Step:
    match step:
        case StandardScaler():
            return _scale(step, centre=step.mean_ if step.with_mean else None, spread=step.scale_)
        case RobustScaler():
            return _scale(step, centre=step.center_, spread=step.scale_)
        case MinMaxScaler():
            require(not step.clip, "a MinMaxScaler that clips cannot be stored")
            return _scale(step, factor=step.scale_, shift=step.min_)
        case FunctionTransformer():
            require(step.func is np.arcsinh, "of functions, only numpy.arcsinh can be stored")
            return Compress()
    raise ValueError(f"a {type(step).__name__} cannot be stored")


def _scale(scaler: Any, **given: Any) -> Scale:
    neutral = {"centre": 0.0, "spread": 1.0, "factor": 1.0, "shift": 0.0}
    parts = {name: [value] * scaler.n_features_in_ for name, value in neutral.items()}
    parts |= {name: values.tolist() for name, values in given.items() if values is not None}
    return Scale.model_validate(parts)


def xgboost_trees(booster: Any) -> Trees:
    """The logit of a `Booster` of two classes with numeric splits, from the JSON that it saves."""
    learner = json.loads(booster.save_raw("json"))["learner"]
    plain = learner["gradient_booster"]["name"] == "gbtree"
    require(plain and learner["objective"]["name"] == "binary:logistic", "not logistic trees")
    require("best_iteration" not in learner["attributes"], "a booster that stopped early")
    lists: dict[str, list[Any]] = {
        name: [] for name in ("roots", "feature", "threshold", "left", "right", "value")
    }
    for tree in learner["gradient_booster"]["model"]["trees"]:
        require(not any(tree["split_type"]), "categorical splits cannot be stored")
        root, splits = len(lists["value"]), np.array(tree["left_children"]) >= 0
        cuts = np.array(tree["split_conditions"], np.float32)  # at a leaf, its value
        lists["roots"].append(root)
        lists["feature"] += np.where(splits, tree["split_indices"], LEAF).tolist()
        # XGBoost goes left below a cut, and `Trees` at or below.
        lists["threshold"] += np.nextafter(cuts, np.float32(-np.inf)).tolist()
        for side in ("left", "right"):
            lists[side] += np.where(splits, np.add(tree[f"{side}_children"], root), LEAF).tolist()
        value, weight = cuts.tolist(), tree["sum_hessian"]
        for at in np.flatnonzero(splits)[::-1]:
            below = tree["left_children"][at], tree["right_children"][at]
            value[at] = sum(value[child] * weight[child] for child in below) / weight[at]
        lists["value"] += value
    settings = learner["learner_model_param"]
    base = logit(float(settings["base_score"].strip("[]")))
    whole = {"width": int(settings["num_feature"]), "single": True, "base": float(base)}
    return Trees.model_validate(whole | lists)
