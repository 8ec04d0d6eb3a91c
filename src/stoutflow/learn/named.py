"""Fitting a classifier of the catalogue, or the default for tables, and calibrating it on folds."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import polars as pl
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

from stoutflow.errors import InputError
from stoutflow.learn.calibrate import (
    FOLDS,
    Folds,
    conversation_threshold,
    held_out_figures,
    held_out_folds,
    threshold_for,
)
from stoutflow.learn.card import HeldOut
from stoutflow.learn.catalogue import WARY, Entry
from stoutflow.learn.classifiers import FLOW_FEATURES, FlowClassifier, flow_columns
from stoutflow.learn.examples import described
from stoutflow.learn.portable.base import Portable
from stoutflow.learn.portable.encoding import Encoding
from stoutflow.learn.portable.exporters import export
from stoutflow.learn.portable.scorers import Compress, Piped, TreeSum
from stoutflow.learn.training import Fitted, Job
from stoutflow.learn.trees import Floats, Trees

# A classifier is arbitrary wherever it saw no rows, which is where new attacks fall. So a third of
# the vote goes to trees that tell benign rows from decoys: rows made of benign values that do not
# belong together. The shares were chosen by holding whole attack types out of training files.


_TREES = 50  # in each of the three forests
_MOST_LEAVES = 2048  # keeps the model file under 30 MB, however noisy the labels
_DECOYS = 0.25  # of each of the two kinds, for each benign row
_EDITED = 0.3  # the share of a row's values that the second kind replaces


def fit_novelty_forest(
    encoding: Encoding, rows: pl.DataFrame, malicious: pl.Series, seed: int
) -> Piped:
    # Random cuts fall evenly between a column's ends, so long tails are compressed first.
    known = np.arcsinh(encoding.matrix(rows)).astype(np.float32)
    decoys = _decoys(rows.filter(~malicious), np.random.default_rng(seed))
    truth = malicious.to_numpy()
    mixed = np.vstack([known[~truth], np.arcsinh(encoding.matrix(decoys))], dtype=np.float32)
    is_decoy = np.arange(len(mixed)) >= len(mixed) - decoys.height
    tasks = (
        (RandomForestClassifier, known, truth),
        (ExtraTreesClassifier, known, truth),
        (ExtraTreesClassifier, mixed, is_decoy),
    )
    trees = []
    for forest, matrix, answers in tasks:
        learner = forest(_TREES, max_leaf_nodes=_MOST_LEAVES, n_jobs=-1, random_state=seed)
        trees += learner.fit(matrix, answers).estimators_
    votes = [tree.tree_.value[:, 0, 1] / len(trees) for tree in trees]
    scorer = TreeSum(trees=Trees.from_sklearn(trees, votes))
    return Piped(inputs=encoding.width, steps=[Compress()], scorer=scorer)


def _decoys(benign: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
    """Rows with every column shuffled, and real rows with some values swapped for any seen."""
    count = max(int(benign.height * _DECOYS), 1)

    def drawn(values: pl.Series) -> pl.Series:
        return values.gather(rng.integers(len(values), size=count))

    shuffled = pl.DataFrame([drawn(column) for column in benign])
    edited = [
        drawn(benign[real.name].unique().sort()).zip_with(
            pl.Series(rng.random(count) < _EDITED), real
        )
        for real in benign[rng.integers(benign.height, size=count)]
    ]
    return shuffled.vstack(pl.DataFrame(edited))


# Rows in one fit, of which calibration makes four. Flows repeat themselves more than tables do.
MOST_ROWS, MOST_FLOWS = 200_000, 50_000
_SMALL_FAMILY = 200  # sampling leaves each family at least this many rows
MOST_CATEGORIES = 64  # of one column: NSL-KDD's services are the longest list that matters


class Examples(NamedTuple):
    features: pl.DataFrame
    truth: pl.DataFrame  # `label` and `family`, row for row

    @property
    def malicious(self) -> pl.Series:
        return self.truth["label"] == "malicious"

    def where(self, wanted: Any) -> Examples:
        return Examples(self.features.filter(wanted), self.truth.filter(wanted))


class Trained(NamedTuple):
    encoding: Encoding
    model: Any  # a stored scorer, or a fitted estimator

    def probability(self, features: pl.DataFrame) -> Floats:
        if isinstance(self.model, Portable):
            return self.encoding.apply(self.model.probability, features)
        return self.encoding.apply(lambda rows: self.model.predict_proba(rows)[:, 1], features)

    def as_data(self) -> dict[str, Any]:
        scorer = self.model if isinstance(self.model, Portable) else export(self.model)
        return {"encoding": self.encoding, "scorer": scorer}


class _Scoring(Protocol):
    def probability(self, features: pl.DataFrame) -> Floats: ...


def fit_entry(entry: Entry, examples: Examples, seed: int) -> Trained:
    features, malicious = examples.features, examples.malicious
    if malicious.all() or not (malicious.any() or entry.benign_only):
        raise InputError(f"{entry.name} needs benign and malicious rows in every training part")
    encoding = Encoding.learn(features, features.columns, MOST_CATEGORIES)
    if entry is WARY:
        return Trained(encoding, fit_novelty_forest(encoding, features, malicious, seed))
    varied = [at for at, name in enumerate(encoding.numbers) if features[name].n_unique() > 2]
    estimator = entry.make(seed, varied or None)
    try:
        estimator.fit(encoding.matrix(features), malicious.cast(pl.Int64).to_numpy())
    except ValueError as error:  # such as too few rows of a class for a stack's inner folds
        cause = str(error).partition("\n")[0]
        raise InputError(f"{entry.name} cannot be fitted to these rows: {cause}") from error
    return Trained(encoding, estimator)


def calibrated[Scoring: _Scoring](
    fit: Callable[[Examples], Scoring],
    entry: Entry,
    examples: Examples,
    folds: Folds,
    fpr: float,
    seed: int,
    most: int,
    conversations: pl.DataFrame | None = None,
) -> tuple[Scoring, float, HeldOut]:
    """With its threshold. Fits on about `most` rows at most; every row is held out once.

    Flows come with their `conversations`: `src_ip` and `dst_ip`, row for row.
    """
    benign = ~examples.malicious.to_numpy()
    usable = benign if entry.benign_only else np.ones_like(benign)
    fitted_on = usable.copy()
    most = min(most, entry.most_rows or most)
    fitted_on[usable] = _sample(examples.truth.filter(usable), most, seed)
    scores = np.zeros(len(benign))
    for fold in range(FOLDS):
        held = folds.fold == fold
        trained = fit(examples.where(fitted_on & ~held))
        scores[held] = trained.probability(examples.features.filter(held))
    method = folds.method
    if conversations is None:
        threshold = threshold_for(scores[benign], fpr)
    else:
        threshold = conversation_threshold(conversations.filter(benign), scores[benign], fpr)
    if fitted_on.sum() < usable.sum():
        method += f"; fitted on a sample of {fitted_on.sum():,}"
    figures = held_out_figures(examples.truth, scores > threshold, method)
    return fit(examples.where(fitted_on)), threshold, figures


def check_can_flag(name: str, threshold: float, fpr: float) -> None:
    if threshold >= 1:
        raise InputError(
            f"{name} gives its top score to more than --fpr {fpr:g} of the benign examples, so it"
            " could flag nothing: ask for a higher rate, or choose another recipe"
        )


def row_folds(examples: Examples, seed: int) -> Folds:
    """Each family is dealt out evenly. Copies stay together, or they would flatter the model."""
    lot = np.random.default_rng(seed).permutation(examples.truth.height)
    rows = examples.truth.with_columns(copy=examples.features.hash_rows(), lot=lot)
    dealt = rows.group_by("copy").agg(pl.min("family", "lot")).sort("family", "lot")
    folds = dealt.select("copy", fold=pl.int_range(pl.len()) % FOLDS)
    fold = rows.join(folds, on="copy", maintain_order="left")["fold"].to_numpy()
    return Folds(fold, f"{FOLDS} folds at random, with identical rows kept together")


def flow_examples(job: Job) -> tuple[Examples, Folds, pl.DataFrame]:
    folds = held_out_folds(job.flows, job.local, job.seed)
    rows = described(job.flows.with_columns(fold=folds.fold), job.crowd(), FLOW_FEATURES)
    examples = Examples(flow_columns(rows), rows.select("label", "family"))
    return examples, Folds(rows["fold"].to_numpy(), folds.method), rows.select("src_ip", "dst_ip")


def fit_flows(entry: Entry, job: Job) -> Fitted:
    examples, folds, conversations = flow_examples(job)
    fit = partial(fit_entry, entry, seed=job.seed)
    trained, threshold, figures = calibrated(
        fit, entry, examples, folds, job.fpr, job.seed, MOST_FLOWS, conversations
    )
    check_can_flag(entry.name, threshold, job.fpr)
    usual = examples.features.filter(~examples.malicious).median().row(0, named=True)
    detector = FlowClassifier(**trained.as_data(), threshold=threshold, usual=usual)
    return Fitted(detector, {"score": threshold}, figures)


def _sample(truth: pl.DataFrame, most: int, seed: int) -> Any:
    lot = pl.Series(np.random.default_rng(seed).permutation(truth.height))
    quota = (pl.len() * (most / truth.height)).ceil().clip(_SMALL_FAMILY)
    kept = (pl.col("lot").rank() <= quota).over("family")
    return truth.with_columns(lot=lot).select(kept).to_series().to_numpy()
