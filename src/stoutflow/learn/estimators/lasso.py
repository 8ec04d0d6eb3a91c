"""Logistic regression without a penalty, and with the Lasso's on glmnet's scale."""

from collections.abc import Sequence
from math import exp
from typing import Any, Self

import numpy as np
from scipy.special import log_expit, softmax
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

from stoutflow.learn.estimators.base import Classifier, checked_rows
from stoutflow.learn.trees import Floats

PUBLISHED_ALPHA = exp(-3)  # kept 12 of NSL-KDD's columns


def plain_logistic() -> Any:
    """Without a penalty, the fit does not depend on the scale of boosting's weights either."""
    return LogisticRegression(alpha=0, max_iter=1000)


class LassoLogistic(Classifier):
    """Minimises the mean log loss plus `alpha` times the sum of the absolute coefficients.

    `alpha` is glmnet's lambda, so unlike scikit-learn's it means the same for any number of
    rows. Standardise the input first. More than two classes are fitted one against the rest.
    """

    def __init__(self, alpha: float = PUBLISHED_ALPHA, *, random_state: Any = None) -> None:
        self.alpha = alpha
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        X, target = self._learn_classes(X, y)
        if not self.alpha > 0:
            raise ValueError("Needs alpha > 0.")
        solver = LogisticRegression(
            alpha=self.alpha * len(X), l1_ratio=1, random_state=self.random_state
        )
        places = range(len(self.classes_)) if len(self.classes_) > 2 else [1]
        fits = [clone(solver).fit(X, target == place) for place in places]
        self.coef_ = np.vstack([fit.coef_ for fit in fits])
        self.intercept_ = np.concatenate([fit.intercept_ for fit in fits])
        return self

    def path(self, X: Any, y: Any, alphas: Sequence[float]) -> list[Self]:
        """A fitted copy for each alpha, to set its nonzero `coef_` against its accuracy."""
        return [clone(self).set_params(alpha=alpha).fit(X, y) for alpha in alphas]

    def predict_proba(self, X: Any) -> Floats:
        logits = checked_rows(self, X) @ self.coef_.T + self.intercept_
        if len(self.classes_) == 2:
            logits = np.hstack([-logits, logits])
        return np.asarray(softmax(log_expit(logits), axis=1))
