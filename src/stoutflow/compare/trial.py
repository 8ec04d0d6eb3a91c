"""One recipe on one fold: fit, score, attack, measure."""

import math
import time
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import polars as pl
from sklearn.metrics import precision_recall_curve, roc_curve

from stoutflow.compare.candidates import Candidate, Task
from stoutflow.compare.data import BENIGN, Dataset
from stoutflow.compare.folds import Split, subsample
from stoutflow.evade.padding import grid, impossible, padded
from stoutflow.learn.fitting import Decide, Prediction
from stoutflow.learn.metrics import Measures, evaluate, pr_auc
from stoutflow.learn.trees import Floats
from stoutflow.read.tables import SizeColumns

# Where the folds' curves are read, to be averaged.
FALSE_POSITIVES = np.logspace(-4, 0, 121)
RECALLS = np.linspace(0, 1, 201)
# Ten false positives to set a threshold by, so that a subsample does not leave it to chance.
_CALIBRATING = 10
# Each is scored 135 times. This many know the share to 3 points in a fold, at worst.
_TRIED = 300


@dataclass(frozen=True)
class Experiment:
    """What all recipes share."""

    data: Dataset
    splits: list[Split]
    task: Task

    @property
    def training_rows(self) -> int:
        return max(len(split.train) for split in self.splits)

    @property
    def fewest_rows(self) -> int:
        """Of a subsample that the time budget forces."""
        if self.task.fpr is None:
            return 0
        benign = 1 - self.data.rows["malicious"].to_numpy()[self.splits[0].train].mean()
        return math.ceil(_CALIBRATING / self.task.fpr / float(benign))


@dataclass(frozen=True)
class Trial:
    figures: dict[str, float]
    found: dict[str, int]  # of each attack class
    mistaken: dict[str, int]  # multi-class: other rows that got each class
    curves: tuple[Floats, Floats]  # recall at FALSE_POSITIVES, precision at RECALLS
    seconds: float


def run_trial(experiment: Experiment, candidate: Candidate, fold: int, size: int) -> Trial:
    data, task, (train, test) = experiment.data, experiment.task, experiment.splits[fold]
    chosen = subsample(data.rows, train, size, task.seed)
    began = time.perf_counter()
    predicted = candidate.test(data, chosen, test, task)
    verdicts = predicted.verdicts
    times = {"fit_seconds": predicted.fit_seconds, "score_seconds": predicted.score_seconds}
    seen = data.rows["class"].gather(train).unique().implode()
    rows = data.rows[test].with_columns(
        flagged=verdicts["malicious"], unseen=~pl.col("class").is_in(seen)
    )
    figures = _detection(rows)
    if task.fpr is None:
        rows = rows.with_columns(given=verdicts["class"])
        figures |= _naming(rows)
        wrong = rows.filter(pl.col("given") != pl.col("class"), pl.col("given") != BENIGN)
        mistaken = dict(wrong["given"].value_counts().rows())
    else:
        rows, mistaken = rows.with_columns(given=pl.when("flagged").then("class")), {}
    malicious, score = rows["malicious"].to_numpy(), verdicts["score"].to_numpy()
    figures["pr_auc"], curves = pr_auc(malicious, score), _curves(malicious, score)
    if data.flows or data.sizes:
        figures |= _under_padding(experiment, predicted, rows)
    if candidate.entry is None:
        proven = verdicts["proven"].filter(rows["malicious"])
        figures["proven_recall"] = float(proven.to_numpy().mean())
    attacks = rows.filter("malicious").group_by("class")
    hits = attacks.agg((pl.col("given") == pl.col("class")).sum().alias("hits"), pl.len())
    figures["class_recall"] = fmean(hits["hits"] / hits["len"])
    found = dict(hits.select("class", "hits").rows())
    return Trial(figures | times, found, mistaken, curves, time.perf_counter() - began)


def _detection(rows: pl.DataFrame) -> dict[str, float]:
    measures = evaluate(rows["malicious"].to_numpy(), rows["flagged"].to_numpy()).per_class[True]
    figures = {
        "recall": measures.sensitivity,
        "fpr": measures.fpr,
        "precision": measures.precision,
        "accuracy": measures.accuracy,
        "f_measure": measures.f_measure,
        "g_mean": measures.g_mean,
    }
    if (unseen := rows.filter("malicious", "unseen")).height:
        figures["unseen_recall"] = unseen.select(pl.mean("flagged")).item()
    return figures


def _naming(rows: pl.DataFrame) -> dict[str, float]:
    both = pl.concat([rows["class"], rows["given"]]).rank("dense").to_numpy()
    result = evaluate(both[: rows.height], both[rows.height :])
    # Only the classes that the fold holds, so that every recipe is averaged over the same ones.
    present = [measures for name, measures in result.per_class.items() if result.support[name]]
    return {
        "accuracy": result.accuracy,
        "macro_f_measure": Measures.mean(present).f_measure,
        "weighted_f_measure": result.weighted.f_measure,
    }


def _under_padding(
    experiment: Experiment, predicted: Prediction, rows: pl.DataFrame
) -> dict[str, float]:
    caught = predicted.features.filter(rows["malicious"] & rows["flagged"])
    kept = caught.height * survival(
        predicted.decide, caught, experiment.data.sizes, experiment.task.seed
    )
    attacks, alarms = int(rows["malicious"].sum()), int(rows["flagged"].sum()) - caught.height
    return {
        "padded_recall": kept / attacks,
        "padded_f_measure": 2 * kept / (kept + attacks + alarms),
    }


def _curves(malicious: np.ndarray, score: Floats) -> tuple[Floats, Floats]:
    """As steps: only what some threshold really gives."""
    alarms, recall, _ = roc_curve(malicious, score, drop_intermediate=False)
    precision, reached, _ = precision_recall_curve(malicious, score)
    precision, reached = precision[-2::-1], reached[-2::-1]
    return (
        recall[np.searchsorted(alarms, FALSE_POSITIVES, side="right") - 1],
        precision[np.searchsorted(reached, RECALLS)],
    )


def survival(decide: Decide, caught: pl.DataFrame, sizes: SizeColumns | None, seed: int) -> float:
    """The share of `caught` that every padding leaves flagged. Without `sizes`, they are flows."""
    if caught.is_empty():
        return 0.0
    rows = caught.sample(min(_TRIED, caught.height), seed=seed)
    raw = rows if sizes is None else _raw(rows, sizes)
    paddings = [amounts for _, _, amounts in grid()]
    copies = (padded(rows, a) if sizes is None else sizes.padded(rows, a) for a in paddings)
    flagged = decide(pl.concat(copies))["malicious"]
    unreal = pl.concat(impossible(raw, amounts) for amounts in paddings)
    return float((flagged | unreal).to_numpy().reshape(len(paddings), -1).all(axis=0).mean())


def _raw(rows: pl.DataFrame, sizes: SizeColumns) -> pl.DataFrame:
    return rows.select(
        sent=sizes.src_bytes,
        received=sizes.dst_bytes,
        packets=pl.sum_horizontal(sizes.src_packets, sizes.dst_packets),
    ).fill_null(0)
