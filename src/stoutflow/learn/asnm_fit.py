"""Fitting the ASNM detector, with or without obfuscated copies of the connections."""

from collections.abc import Iterator
from typing import NamedTuple

import lightgbm
import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.errors import InputError
from stoutflow.features.asnm import FEATURES, Recording
from stoutflow.learn.asnm import Asnm, as_matrix
from stoutflow.learn.calibrate import (
    FOLDS,
    conversation_threshold,
    held_out_figures,
    held_out_folds,
)
from stoutflow.learn.copies import obfuscated_copies
from stoutflow.learn.training import BOOSTING, Fitted, Job
from stoutflow.learn.trees import LEAF, Trees

# A connection's features take 3 kB, and fitting holds them about three times over.
MOST_CONNECTIONS = 100_000
_MOST_COPIES = 2_000  # of each class under each technique
_SETTINGS = {
    **BOOSTING,
    "min_data_in_leaf": 3,  # a few incidents give few connections
    "feature_fraction": 0.2,  # the families repeat one another
    "lambda_l2": 1.0,
    "max_bin": 63,
}
_TREES = 100


class Examples(NamedTuple):
    rows: NDArray[np.float32]
    origin: NDArray[np.int64]  # the connection that each is, or is a copy of


def fit_asnm(job: Job, obfuscated: bool) -> Fitted:
    """`job.flows` are TCP connections of `job.captures`."""
    flows = job.flows.drop_nulls("label")
    if flows.height > MOST_CONNECTIONS:
        raise InputError(
            f"{flows.height:,} connections are more than the {MOST_CONNECTIONS:,} that an ASNM"
            " recipe takes: choose a period with --since and --until"
        )
    recording = Recording(job.captures)
    recorded = as_matrix(recording.features(recording.find_row_indices(flows)))
    parts = [Examples(recorded, np.arange(flows.height))]
    if obfuscated:
        parts += _copies(recording, flows, job.seed)
    rows, origin = map(np.concatenate, zip(*parts, strict=True))
    malicious = (flows["label"] == "malicious").to_numpy()
    # A connection's copies share its weight with it, so both recipes weigh the classes alike.
    weight = (_weights(flows) / np.bincount(origin))[origin]

    def fit(chosen: NDArray[np.bool_]) -> Trees:
        data = lightgbm.Dataset(rows[chosen], malicious[origin][chosen], weight=weight[chosen])
        return Trees.from_lightgbm(lightgbm.train(_SETTINGS | {"seed": job.seed}, data, _TREES))

    folds, scores = held_out_folds(flows, job.local, job.seed), np.zeros(flows.height)
    for fold in range(FOLDS):
        held = folds.fold == fold
        scores[held] = fit(~held[origin]).score(recorded[held])  # copies go where their origin goes
    threshold = conversation_threshold(flows.filter(~malicious), scores[~malicious], job.fpr)
    detector = _detector(fit(np.ones(len(rows), bool)), threshold)
    figures = held_out_figures(flows, scores > threshold, folds.method)
    return Fitted(detector, {"asnm": threshold}, figures)


def _copies(recording: Recording, flows: pl.DataFrame, seed: int) -> Iterator[Examples]:
    chance = np.random.default_rng(seed)
    for copy in obfuscated_copies(recording, flows, seed, "training"):
        chosen = (
            pl.DataFrame({"origin": copy.origin, "label": flows["label"].gather(copy.origin)})
            .with_row_index("row")
            .with_columns(lot=chance.permutation(len(copy.origin)))
            .drop_nulls()
            .filter(pl.col("lot").rank().over("label") <= _MOST_COPIES)
        )
        rows = as_matrix(copy.recording.features(chosen["row"]))
        yield Examples(rows, chosen["origin"].cast(pl.Int64).to_numpy())


def _weights(flows: pl.DataFrame) -> NDArray[np.float64]:
    """Equal for the two classes, and within the malicious one for each family."""
    families = pl.col("family").n_unique().over("label")
    return flows.select(pl.len() / 2 / families / pl.len().over("family")).to_series().to_numpy()


def _detector(trees: Trees, threshold: float) -> Asnm:
    """With only the features that the trees ask about, so that scoring holds no others."""
    used = sorted(set(trees.feature) - {LEAF}) or [0]
    place = {LEAF: LEAF} | {feature: number for number, feature in enumerate(used)}
    narrow = {"width": len(used), "feature": [place[feature] for feature in trees.feature]}
    return Asnm(
        features=tuple(FEATURES[feature] for feature in used),
        trees=Trees.model_validate(trees.model_dump() | narrow),
        threshold=threshold,
    )
