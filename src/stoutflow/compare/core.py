"""From inputs and options to a comparison."""

import math
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from stoutflow.compare.candidates import Candidate, Task, UserEstimator
from stoutflow.compare.data import BENIGN, Dataset, Request, names_of, read_dataset
from stoutflow.compare.exploration import explore_data
from stoutflow.compare.folds import Split, make_splits
from stoutflow.compare.names import Scope, matching, resolve
from stoutflow.compare.result import Comparison, Exploration, RecipeResult, best_of
from stoutflow.compare.schedule import Failed, Worker, aggregate, run_all
from stoutflow.compare.trial import Experiment
from stoutflow.errors import InputError
from stoutflow.features.flow.registry import SITE
from stoutflow.learn.calibrate import check_rate
from stoutflow.learn.handover import fitted_names, handovers
from stoutflow.learn.openmp import check_lightgbm
from stoutflow.learn.recipes import CLASSIFIERS
from stoutflow.progress import Progress, no_progress
from stoutflow.read.frame_conversion import normalize_inputs
from stoutflow.read.options import ReadOptions
from stoutflow.read.tables import TableOptions

_FAR_OVER = 5  # times the rate asked for: more than chance gives on a few thousand benign rows


def train_command(request: Request, recipe: str, task: Task) -> str:
    settings = [
        ("--recipe", recipe),
        ("--fpr", task.fpr),
        ("--label", request.choice.label),
        ("--family", request.choice.family),
        *(("--drop", name) for name in request.choice.drop),
        *(("--keep", name) for name in request.choice.keep),
        ("--labels", request.labels),
        *(("--local", network) for network in request.reading.local),
        ("--since", request.reading.since),
        ("--until", request.reading.until),
        ("--tz", request.reading.tz),
        ("--seed", task.seed or None),
        ("-o", "best.model"),
    ]
    options = (str(word) for pair in settings if pair[1] is not None for word in pair)
    return shlex.join(["stoutflow", "train", *names_of(request.inputs), *options])


def result_notes(
    request: Request, experiment: Experiment, results: Sequence[RecipeResult]
) -> Iterator[str]:
    if experiment.task.fpr:
        yield from _missed_rate(results, experiment.task.fpr)
    if all(_all_new(experiment.data.rows, split) for split in experiment.splits):
        yield (
            "No attack class is both trained and tested on, so these figures are of new attacks"
            " only. To measure known ones, give later traffic of the same classes as --test."
        )
    if request.test is not None and len(results) > 1:
        yield (
            "The ranking comes from the test input, so the winner's figures flatter it a little."
            " For a figure to publish, choose the recipe without --test."
        )
    if any(result.savable for result in results) and (request.classes or not experiment.task.fpr):
        yield (
            "The `train` line makes a detector of all the input's attack classes against benign,"
            " so its figures will differ from these."
        )
    if experiment.data.flows:
        yield "Only padding was tried here: `audit` also tries changes of timing."
    elif experiment.data.sizes:
        yield (
            f"Padding raised only {', '.join(experiment.data.sizes.columns[:4])}. Columns computed"
            " from them stayed as they were, so a real attacker may do better."
        )


def _all_new(rows: pl.DataFrame, split: Split) -> bool:
    trained, tested = (set(rows["class"].gather(part).unique()) for part in split)
    return trained & tested <= {BENIGN}


def _missed_rate(results: Sequence[RecipeResult], asked: float) -> Iterator[str]:
    for result in results:
        folds = list(zip(result.figures["recall"].folds, result.figures["fpr"].folds, strict=True))
        if silent := folds.count((0, 0)):
            where = f" in {silent} of {len(folds)} folds" * (silent < len(folds))
            yield f"{result.name} flags nothing at this rate{where}: try a higher --fpr."
    rates = {result.name: result.figures["fpr"].mean for result in results}
    if over := [f"{name} {rate:.2%}" for name, rate in rates.items() if rate > _FAR_OVER * asked]:
        yield f"Far more false positives than --fpr asked for: {', '.join(over)}."


DEFAULT_FOLDS, MOST_FOLDS = 5, 20
# Tables are small beside a network's flows, and mostly attacks: 0.1% would rest on a few rows.
FLOW_FPR, TABLE_FPR = 0.001, 0.01
_EXPLORATION_SHARE = 0.25  # of the budget, at most


def compare_recipes(
    inputs: Any,
    *,
    test: Any = None,
    recipes: str | Sequence[str] | None = None,
    estimators: Mapping[str, Any] | None = None,
    label: str | None = None,
    family: str | None = None,
    drop: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    labels: str | Path | None = None,
    fpr: float | None = None,
    folds: int | None = None,
    budget: float = 300,
    classes: str | Sequence[str] = "binary",
    seed: int = 0,
    local: Sequence[str] = (),
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    tz: str | None = None,
    columns: Mapping[str, str] | None = None,
    progress: Progress = no_progress,
    started: float | None = None,
) -> Comparison:
    """Rank recipes on the same folds of labelled flows or tables, within `budget` seconds.

    `estimators` are your own scikit-learn classifiers or pipelines, by name, to rank beside them.
    Each is cloned, and one that knows its columns gets those, in the input's kind of frame.
    `classes` is "binary", "multi", or the attack classes to keep against benign. `since` and
    `until` bound `test` too. The budget counts from the call, or from `started`, a reading of
    `time.monotonic`.
    """
    began = time.monotonic() if started is None else started
    asked, classes = _listed("default" if recipes is None else recipes), _listed(classes)
    multi, kept = "multi" in classes, [name for name in classes if name not in ("binary", "multi")]
    _check_options(budget, folds, test is not None, multi and fpr is not None)
    for pattern in asked:
        check_lightgbm(matching(pattern))  # a misspelt name is refused before the input is read
    estimators, columns = estimators or {}, columns or {}
    theirs = [Candidate(name, UserEstimator.of(name, model)) for name, model in estimators.items()]
    names = any(SITE.keys() & fitted_names(estimator) for estimator in estimators.values())
    reading = ReadOptions(_listed(local), since, until, tz, progress, names, columns=columns)
    choice = TableOptions.given(label, family, drop, keep, columns)
    sources = normalize_inputs(inputs), None if test is None else normalize_inputs(test)
    request = Request(*sources, choice, labels or None, kept, reading, seed)
    data = read_dataset(request)
    for at, estimator in enumerate(estimators.values()):
        theirs[at], more = theirs[at].taking_frames(estimator, data, handovers(inputs))
        data.notes.extend(more)
    data = replace(data, given=(), tables=())  # which the worker need not be sent
    candidates = _candidates(resolve(asked, Scope(bool(data.flows), multi)), theirs)
    splits, kind = make_splits(data.rows, data.features, folds or DEFAULT_FOLDS, seed)
    if not multi:
        fpr = (FLOW_FPR if data.flows else TABLE_FPR) if fpr is None else fpr
        check_rate(min(int((~data.rows["malicious"].gather(s.train)).sum()) for s in splits), fpr)
    experiment = Experiment(data, splits, Task(fpr, seed))
    with Worker(experiment, began + budget) as worker:
        progress("describing the data", 0, None)
        try:
            explored, notes = worker.run(worker.remaining * _EXPLORATION_SHARE, explore_data), []
        except Failed as failure:
            explored = Exploration()
            notes = [f"The description of the data was left out: {failure}."]
        runs, left_out = run_all(worker, experiment, candidates, progress)
    if not runs:
        name, why = next(iter(left_out.items()))
        raise InputError(f"no recipe gave a result with --budget {budget:g}; {name}: {why}")
    tested = _attacks(data.rows[np.concatenate([split.test for split in splits])])
    ranked_by = "macro_f_measure" if multi else "padded_f_measure" if data.flows else "f_measure"
    results = [aggregate(run, experiment, tested) for run in runs]
    results.sort(key=lambda result: (-result.figures[ranked_by].mean, result.name))
    best = best_of(results)
    training = data.rows.filter(~pl.col("test"))
    return Comparison(
        unit="flow" if data.flows else "row",
        task="multi-class" if multi else "binary",
        fpr=fpr,
        split=kind,
        folds=len(splits),
        seed=seed,
        benign=training.filter(~pl.col("malicious")).height,
        classes=_attacks(training),
        tested=tested,
        unseen=_unseen(data, splits),
        training_rows=experiment.training_rows,
        ranked_by=ranked_by,
        results=results,
        left_out=left_out,
        train_command=train_command(request, best.name, experiment.task) if best else None,
        budget=budget,
        seconds=time.monotonic() - began,
        portrait=explored,
        notes=[*notes, *result_notes(request, experiment, results), *data.notes],
        input=data.ledger,
    )


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _check_options(budget: float, folds: int | None, test: bool, needless_rate: bool) -> None:
    if not 0 < budget < math.inf:
        raise InputError(f"--budget must be a number of seconds above 0, not {budget:g}")
    if folds is not None and test:
        raise InputError("--test takes the place of --folds: give only one of them")
    if folds is not None and not 2 <= folds <= MOST_FOLDS:
        raise InputError(f"--folds must be from 2 to {MOST_FOLDS}, not {folds}")
    if needless_rate:
        raise InputError("--classes multi gives each row its likeliest class, and takes no --fpr")


def _candidates(ours: list[str], theirs: list[Candidate]) -> list[Candidate]:
    if taken := [candidate.name for candidate in theirs if candidate.name in ours]:
        raise InputError(f"{taken[0]!r} names a recipe too: give your estimator another name")
    if not ours and not theirs:
        raise InputError("there is nothing to compare: name a recipe or an estimator")
    return [*(Candidate(name, CLASSIFIERS.get(name)) for name in ours), *theirs]


def _attacks(rows: pl.DataFrame) -> dict[str, int]:
    counts = rows.filter("malicious")["class"].value_counts()
    return dict(counts.sort("count", "class", descending=[True, False]).rows())


def _unseen(data: Dataset, splits: list[Split]) -> list[str]:
    names = data.rows["class"]
    parts = ([set(names.gather(part).unique()) for part in split] for split in splits)
    return sorted({name for trained, tested in parts for name in tested - trained})
