"""Naive Bayes with a Gaussian kernel density for each class and column (John and Langley, 1995)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from scipy import fft
from scipy.special import softmax

from stoutflow.learn.estimators.base import Classifier, checked_rows, class_place
from stoutflow.learn.trees import Floats

_MARGIN = 6  # bandwidths of grid beyond the data, where a kernel is down to 1e-8 of its peak


@dataclass(eq=False, repr=False)
class KernelBayes(Classifier):
    """Each class is modelled from its own rows alone, so `refit_class` equals a whole new fit.

    `bandwidth` is the kernel's standard deviation in the units of the input, so scale it first.
    Densities are tabulated at `points` places, which makes the cost linear in the rows; a column
    too wide for its grid gets a kernel one step wide. `floor` is added to every density, as
    Laplace's correction is to counts, so that one unseen value cannot veto a class.
    """

    bandwidth: float = 0.2
    _: KW_ONLY
    points: int = 256
    floor: float = 1e-6

    def fit(self, X: Any, y: Any) -> Self:
        X, target = self._learn_classes(X, y, allow_one=True)
        if not (self.bandwidth > 0 and self.floor > 0 and self.points >= 4 * _MARGIN):
            raise ValueError(f"Needs bandwidth > 0, floor > 0 and points >= {4 * _MARGIN}.")
        self.class_count_ = np.bincount(target)
        self.densities_ = [self._tabulate(X[target == at]) for at in range(len(self.classes_))]
        return self

    @property
    def class_prior_(self) -> Floats:
        return np.asarray(self.class_count_ / self.class_count_.sum())

    def refit_class(self, X: Any, label: Any) -> Self:
        """Replace what is known of one class by the rows `X`."""
        rows, place = checked_rows(self, X), class_place(self, label)
        self.densities_[place], self.class_count_[place] = self._tabulate(rows), len(rows)
        return self

    def log_densities(self, X: Any) -> Floats:
        """The log-likelihood of each cell, indexed by class, row and column."""
        rows = checked_rows(self, X)
        return np.log([grid.read(table, rows) for grid, table in self.densities_])

    def predict_proba(self, X: Any) -> Floats:
        joint = self.log_densities(X).sum(axis=2).T + np.log(self.class_prior_)
        return np.asarray(softmax(joint, axis=1))

    def _tabulate(self, rows: Floats) -> tuple[_Grid, Floats]:
        low, spread = rows.min(axis=0), np.ptp(rows, axis=0)
        width = np.maximum(self.bandwidth, spread / (self.points - 1 - 2 * _MARGIN))
        step = (spread + 2 * _MARGIN * width) / (self.points - 1)
        grid = _Grid(low - _MARGIN * width, step, self.points)
        # One transform smooths all the columns, each by a kernel of its own width in steps.
        offsets = fft.fftfreq(self.points, 1 / self.points)
        kernels = np.exp(-0.5 * np.outer(step / width, offsets) ** 2)
        kernels /= (kernels.sum(axis=1) * step * len(rows))[:, None]
        smooth = fft.irfft(fft.rfft(grid.count(rows)) * fft.rfft(kernels), self.points)
        smooth[:, [0, -1]] = 0  # what lies beyond the grid reads as its ends
        return grid, smooth.clip(0) + self.floor


@dataclass(frozen=True)
class _Grid:
    """Evenly spaced points for each column. A value is shared between its two neighbours."""

    start: Floats
    step: Floats
    points: int

    def count(self, rows: Floats) -> Floats:
        left, share = self._locate(rows)
        left, share = left.ravel(), share.ravel()
        size = len(self.start) * self.points
        moved = np.bincount(left, share, size)
        counts = np.bincount(left, minlength=size) - moved + np.roll(moved, 1)
        return np.asarray(counts.reshape(-1, self.points))

    def read(self, table: Floats, rows: Floats) -> Floats:
        left, share = self._locate(rows)
        below = table.take(left)
        return np.asarray(below + share * (table.take(left + 1) - below))

    def _locate(self, rows: Floats) -> tuple[Any, Floats]:
        place = ((rows - self.start) / self.step).clip(0, self.points - 1)
        left = np.minimum(place.astype(np.intp), self.points - 2)
        return left + np.arange(len(self.start)) * self.points, place - left
