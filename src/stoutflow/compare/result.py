"""What a comparison of recipes found. docs/researcher.md explains the figures."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean, stdev

from stoutflow.flows.ledger import Ledger

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Spread:
    """One figure across the folds in which it is defined."""

    mean: float
    sd: float | None  # the sample's standard deviation; None for one value
    folds: list[float]

    @classmethod
    def of(cls, values: Iterable[float]) -> Spread:
        folds = list(values)
        return cls(fmean(folds), stdev(folds) if len(folds) > 1 else None, folds)


@dataclass(frozen=True)
class RecipeResult:
    name: str
    savable: bool  # by `train --recipe`, from this kind of input
    figures: dict[str, Spread]  # without those that do not apply
    recall_by_class: dict[str, float]  # over all test rows of each attack class
    mistaken_for: dict[str, float]  # multi-class: the share of other rows that got each class
    subsample: int | None  # the training rows of a fold, if it was not given all
    subsample_reason: str | None
    roc: Points  # false positives and recall, averaged over the folds
    precision_recall: Points  # recall and precision, likewise

    def mean(self, figure: str) -> float | None:
        return self.figures[figure].mean if figure in self.figures else None


@dataclass(frozen=True)
class Exploration:
    """The training input as it is, whichever recipe learns from it."""

    sampled: int = 0  # the rows behind the importance and the factor map
    importance: dict[str, float] = field(default_factory=dict)  # largest first; sums to 1
    explained: tuple[float, float] = (0.0, 0.0)  # share of variance of the first two components
    loadings: dict[str, tuple[float, float]] = field(default_factory=dict)  # correlations with them
    rows: dict[str, Points] = field(default_factory=dict)  # some of each class, on them
    counts: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)  # column/value/class


@dataclass(frozen=True)
class Comparison:
    unit: str  # "flow" or "row"
    task: str  # "binary" or "multi-class"
    fpr: float | None  # asked for; multi-class has no threshold
    split: str  # "host", "time", "random" or "test"
    folds: int
    seed: int
    benign: int  # in the training input
    classes: dict[str, int]  # its attack classes
    tested: dict[str, int]  # the attack classes of all test rows
    unseen: list[str]  # those that some test part holds and its training part does not
    training_rows: int  # of the largest training part
    ranked_by: str  # a key of `figures`
    results: list[RecipeResult]  # best first
    left_out: dict[str, str]  # recipe and reason
    train_command: str | None  # for `best`
    budget: float
    seconds: float
    portrait: Exploration
    notes: list[str]
    input: Ledger

    @property
    def best(self) -> RecipeResult | None:
        return best_of(self.results)


def best_of(ranked: Iterable[RecipeResult]) -> RecipeResult | None:
    """The first that can be saved and finds any attack."""
    return next((result for result in ranked if result.savable and result.mean("recall")), None)
