"""One call that fits any named recipe on a training part and scores a test part."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

import polars as pl

from stoutflow.errors import InputError
from stoutflow.features.flow.context import compute_flow_features
from stoutflow.features.flow.prevalence import (
    BUCKET_SECONDS,
    NetworkPrevalence,
    collect_observations,
)
from stoutflow.flows.networks import LocalNetworks
from stoutflow.learn import named
from stoutflow.learn.calibrate import check_rate
from stoutflow.learn.catalogue import Entry
from stoutflow.learn.classifiers import flow_columns, truth_of, verdicts
from stoutflow.learn.recipes import CLASSIFIERS, classifier_named, recipe_named
from stoutflow.learn.training import Job

Decide = Callable[[pl.DataFrame], pl.DataFrame]


class Part(NamedTuple):
    """A table's features, or a flow table in time order, with the truth row for row.

    Rows where `malicious` is null are neither learnt from nor scored. Flows need them as context,
    so a split by host is two parts with the same flows, and nulls in different places.
    """

    rows: pl.DataFrame
    malicious: pl.Series
    families: pl.Series | None = None
    others: Sequence[pl.DataFrame] = ()  # sightings of the flows that a sample leaves out

    def crowd(self, local: LocalNetworks) -> NetworkPrevalence:
        return NetworkPrevalence.combine(
            [*self.others, collect_observations(self.rows, BUCKET_SECONDS)], local, BUCKET_SECONDS
        )

    @property
    def truth(self) -> pl.DataFrame:
        return truth_of(self.malicious, self.families)


class Prediction(NamedTuple):
    """The verdicts on the test part's labelled rows, in their order."""

    verdicts: pl.DataFrame  # from `decide`; `score` runs from 0 to 1, for ranking
    fit_seconds: float
    score_seconds: float  # for flows, with the features
    features: pl.DataFrame  # those rows as `decide` takes them; for flows they hold RAW
    decide: Decide  # `score`, `malicious` and `proven`, so that padded rows can be tried


def fit_and_score(
    recipe: str | Entry,
    train: Part,
    test: Part,
    *,
    fpr: float,
    seed: int = 0,
    local: LocalNetworks | None = None,
) -> Prediction:
    """The parts are flows if `local` is given, and else a table's features.

    The threshold is set as `train` sets it, on folds of the training part. Classifiers that cannot
    be saved work too.
    """
    began = perf_counter()
    check_rate(int((~train.malicious).sum()), fpr)
    job = None
    if local is not None:
        job = Job(train.rows.with_columns(train.truth), local, fpr, seed, others=train.others)
    decide: Decide
    if job and isinstance(recipe, str) and (recipe not in CLASSIFIERS or recipe == "pcc"):
        if (chosen := recipe_named(recipe)).reads_packets:
            raise InputError(f"{recipe} reads packets, and cannot be fitted on a part of the flows")
        detector = chosen.fit(job).detector
        decide, features_of = detector.decide, detector.describe
    else:
        entry = classifier_named(recipe) if isinstance(recipe, str) else recipe
        decide, features_of = _classifier(entry, train, job, fpr, seed), compute_flow_features
    fitted = perf_counter()
    rows = test.rows if local is None else features_of(test.rows, test.crowd(local))
    rows = rows.filter(test.malicious.is_not_null())
    return Prediction(decide(rows), fitted - began, perf_counter() - fitted, rows, decide)


def _classifier(entry: Entry, train: Part, job: Job | None, fpr: float, seed: int) -> Decide:
    conversations = None
    if job:
        (examples, folds, conversations), most = named.flow_examples(job), named.MOST_FLOWS
    else:
        examples = named.Examples(train.rows, train.truth).where(train.malicious.is_not_null())
        folds, most = named.row_folds(examples, seed), named.MOST_ROWS
    fit = partial(named.fit_entry, entry, seed=seed)
    trained, threshold, _ = named.calibrated(
        fit, entry, examples, folds, fpr, seed, most, conversations
    )
    return lambda rows: verdicts(
        trained.probability(flow_columns(rows) if job else rows), threshold
    )
