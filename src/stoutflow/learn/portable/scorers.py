"""`Scorer`, any stored classifier, with all its kinds and preprocessing steps."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from scipy.special import expit, logit

from stoutflow.files.stored import StoredModel, require
from stoutflow.learn.portable.base import Portable, has_shape
from stoutflow.learn.trees import Floats, Trees


class Scale(StoredModel):
    """(x - centre) / spread * factor + shift: each scaler's own arithmetic, and so its rounding."""

    kind: Literal["scale"] = "scale"
    centre: list[float]
    spread: list[Annotated[float, Field(gt=0)]]
    factor: list[float]
    shift: list[float]

    def _check(self) -> None:
        lengths = set(map(len, (self.centre, self.spread, self.factor, self.shift)))
        require(len(lengths) == 1, "a scaler's lists differ in length")

    def width_after(self, width: int) -> int:
        require(width == len(self.centre), "a scaler has the wrong number of columns")
        return width

    def apply(self, rows: Floats) -> Floats:
        return (rows - self.centre) / self.spread * self.factor + self.shift


class Compress(StoredModel):
    """arcsinh: a logarithm for long tails that also takes zero and negative values."""

    kind: Literal["compress"] = "compress"

    def width_after(self, width: int) -> int:
        return width

    def apply(self, rows: Floats) -> Floats:
        return np.arcsinh(rows)


class Select(StoredModel):
    """Some of the columns, in this order."""

    kind: Literal["select"] = "select"
    columns: list[NonNegativeInt]

    def width_after(self, width: int) -> int:
        require(max(self.columns, default=width) < width, "a selected column does not exist")
        return len(self.columns)

    def apply(self, rows: Floats) -> Floats:
        return rows[:, self.columns]


Step = Annotated[Scale | Compress | Select, Field(discriminator="kind")]


class Bayes(Portable):
    """Independent Gaussians: a row of means and a row of variances for each class."""

    kind: Literal["gaussian-bayes"] = "gaussian-bayes"
    priors: tuple[NonNegativeFloat, NonNegativeFloat]  # zero where a bootstrap missed the class
    means: list[list[float]]
    variances: list[list[PositiveFloat]]

    def _check(self) -> None:
        fits = len(self.means) == 2 and self.width > 0
        fits = fits and all(has_shape(part, 2, self.width) for part in (self.means, self.variances))
        require(fits, "each class needs a mean and a variance for each column")
        require(0 < sum(self.priors) < np.inf, "the priors are not shares")

    @property
    def width(self) -> int:
        return len(self.means[0])

    def probability(self, rows: Floats) -> Floats:
        first, second = (
            -0.5 * (np.log(variance).sum() + ((rows - mean) ** 2 / variance).sum(1))
            for mean, variance in zip(self.means, self.variances, strict=True)
        )
        return np.asarray(expit(second - first + logit(self.priors[1] / sum(self.priors))))


class Components(Portable):
    """Squared lengths along two sets of axes. The larger, over its cut-off, is odds of attack."""

    kind: Literal["pcc"] = "pcc"
    inputs: PositiveInt
    columns: list[NonNegativeInt]
    mean: list[float]
    scale: list[PositiveFloat]
    axes: tuple[list[list[float]], list[list[float]]]  # major and minor, each over its deviation
    cutoffs: tuple[PositiveFloat, PositiveFloat]
    benign_first: bool = True

    def _check(self) -> None:
        axes, used = [*self.axes[0], *self.axes[1]], len(self.columns)
        fits = has_shape(axes, len(axes), used) and len(self.mean) == len(self.scale) == used > 0
        require(fits and max(self.columns) < self.inputs, "the components do not fit the columns")

    @property
    def width(self) -> int:
        return self.inputs

    def probability(self, rows: Floats) -> Floats:
        standard = (rows[:, self.columns] - self.mean) / self.scale
        ratios = [
            ((standard @ np.array(axes).T) ** 2).sum(axis=1) / cutoff
            for axes, cutoff in zip(self.axes, self.cutoffs, strict=True)
            if axes
        ]
        benign = 1 / (1 + np.max(ratios, axis=0))
        return np.asarray(1 - benign if self.benign_first else benign)


Activation = Literal["relu", "tanh", "logistic", "identity"]
_ACTIVATIONS: dict[Activation, Callable[[Floats], Floats]] = {
    "relu": lambda values: np.maximum(values, 0),
    "tanh": np.tanh,
    "logistic": expit,
    "identity": np.asarray,
}


class Layer(StoredModel):
    weights: list[list[float]]  # a row for each input
    bias: list[float]

    def _check(self) -> None:
        require(has_shape(self.weights, len(self.weights), len(self.bias)), "a layer is ragged")


class Network(Portable):
    """Dense layers that end in one logistic unit."""

    kind: Literal["network"] = "network"
    layers: list[Layer]
    activation: Activation = "relu"

    def _check(self) -> None:
        meet = all(len(a.bias) == len(b.weights) for a, b in pairwise(self.layers))
        require(meet and [len(last.bias) for last in self.layers[-1:]] == [1], "layers do not meet")

    @classmethod
    def of(
        cls, weights: Sequence[Floats], biases: Sequence[Floats], activation: Activation = "relu"
    ) -> Self:
        pairs = zip(weights, biases, strict=True)
        layers = [Layer(weights=matrix.tolist(), bias=bias.tolist()) for matrix, bias in pairs]
        return cls(layers=layers, activation=activation)

    @property
    def width(self) -> int:
        return len(self.layers[0].weights)

    def logit(self, rows: Floats) -> Floats:
        for depth, layer in enumerate(self.layers):
            rows = _ACTIVATIONS[self.activation](rows) if depth else rows
            rows = rows @ np.array(layer.weights) + layer.bias
        return rows[:, 0]

    def probability(self, rows: Floats) -> Floats:
        return np.asarray(expit(self.logit(rows)))


class WideDeep(Portable):
    """A network's logit, plus a weight for each column and each pair of columns above `cuts`."""

    kind: Literal["wide-deep"] = "wide-deep"
    deep: Network
    linear: list[float]
    cuts: list[float]
    crosses: list[list[float]]

    def _check(self) -> None:
        square = has_shape(self.crosses, self.width, self.width)
        fits = square and len(self.linear) == len(self.cuts) == self.width
        require(fits, "the wide and deep parts differ in width")

    @property
    def width(self) -> int:
        return self.deep.width

    def probability(self, rows: Floats) -> Floats:
        high = (rows > self.cuts).astype(np.float64)
        wide = rows @ np.array(self.linear) + (high @ np.array(self.crosses) * high).sum(axis=1)
        return np.asarray(expit(wide + self.deep.logit(rows)))


class TreeSum(Portable):
    """Trees whose sum is the probability, or with `logistic` its logit."""

    kind: Literal["tree-sum"] = "tree-sum"
    trees: Trees
    logistic: bool = False

    @property
    def width(self) -> int:
        return self.trees.width

    def probability(self, rows: Floats) -> Floats:
        total = self.trees.score(rows)
        return np.asarray(expit(total)) if self.logistic else total.clip(0, 1)


class Piped(Portable):
    """Steps, then a scorer."""

    kind: Literal["pipeline"] = "pipeline"
    inputs: PositiveInt
    steps: list[Step]
    scorer: Scorer

    def _check(self) -> None:
        width = self.inputs
        for step in self.steps:
            width = step.width_after(width)
        require(width == self.scorer.width, "the steps do not give the scorer's columns")

    @property
    def width(self) -> int:
        return self.inputs

    def probability(self, rows: Floats) -> Floats:
        for step in self.steps:
            rows = step.apply(rows)
        return self.scorer.probability(rows)


class Committee(Portable):
    """The weighted mean of the members' probabilities, or with `boosted` AdaBoost's vote."""

    kind: Literal["committee"] = "committee"
    members: list[Scorer]
    weights: list[NonNegativeFloat]
    boosted: bool = False

    def _check(self) -> None:
        _require_same_width(self.members)
        weighed = len(self.weights) == len(self.members) and 0 < sum(self.weights) < np.inf
        require(weighed, "the weights do not fit the members")

    @property
    def width(self) -> int:
        return self.members[0].width

    def probability(self, rows: Floats) -> Floats:
        predicted = np.array([member.probability(rows) for member in self.members])
        if self.boosted:
            predicted = np.where(predicted > 0.5, 2.0, -2.0)
        mean = np.array(self.weights) @ predicted / sum(self.weights)
        return np.asarray(expit(mean) if self.boosted else mean.clip(0, 1))


class Stack(Portable):
    """A scorer of the members' probabilities, followed with `passthrough` by the rows."""

    kind: Literal["stack"] = "stack"
    members: list[Scorer]
    final: Scorer
    passthrough: bool = False

    def _check(self) -> None:
        _require_same_width(self.members)
        given = len(self.members) + self.width * self.passthrough
        require(given == self.final.width, "the members do not give the final scorer's columns")

    @property
    def width(self) -> int:
        return self.members[0].width

    def probability(self, rows: Floats) -> Floats:
        predicted = [member.probability(rows) for member in self.members]
        return self.final.probability(np.column_stack(predicted + [rows] * self.passthrough))


def _require_same_width(members: list[Scorer]) -> None:
    require(len({member.width for member in members}) == 1, "members are missing, or differ")


Scorer = Annotated[
    TreeSum | Network | WideDeep | Bayes | Components | Piped | Committee | Stack,
    Field(discriminator="kind"),
]
for _nesting in (Piped, Committee, Stack):
    _nesting.model_rebuild()
