"""Running the trials in a worker process, within the time budget."""

import os
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, cast

import cloudpickle  # type: ignore[import-untyped]
import numpy as np
from loky import BrokenProcessPool, ProcessPoolExecutor

from stoutflow.compare.candidates import Candidate
from stoutflow.compare.result import Points, RecipeResult, Spread
from stoutflow.compare.trial import FALSE_POSITIVES, RECALLS, Experiment, Trial, run_trial
from stoutflow.learn.trees import Floats
from stoutflow.progress import Progress

# Unlike multiprocessing, loky takes classes from a notebook and needs no guard in a user's script.


# On a busy machine, OpenMP's waiting threads take the cores that its working ones need.
_NO_SPINNING = {"OMP_WAIT_POLICY": "passive"}
# loky takes 300 MB of growth for a leak, and would warn and start the process again in mid-trial.
_NO_RESTARTS = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}
# Keeps a new Python from importing out of the working folder, which may be a case's.
_SAFE_PATH = "PYTHONSAFEPATH"
_IDLE_SECONDS = 60  # then the process ends, as it must if the first one was killed

_shared: Any = None  # in the second process


class Failed(Exception):
    """The work gave no result. The message says why."""


class OutOfTime(Failed):
    pass


class Worker[Shared]:
    """Runs `work(shared, ...)`, one call at a time, and never past `deadline` (monotonic)."""

    def __init__(self, shared: Shared, deadline: float) -> None:
        self._shared, self._deadline = shared, deadline
        self._pool: Any = None
        self.start_seconds = 0.0  # what stopping a call costs the next one

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    @property
    def remaining(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)

    def run[Result](self, seconds: float, work: Callable[..., Result], *args: object) -> Result:
        """Starting the process counts towards the deadline, but not towards `seconds`."""
        if not self.remaining:
            raise OutOfTime("the time budget was spent before it could finish")
        try:
            request = cloudpickle.dumps((work, args))
        except (pickle.PicklingError, TypeError) as error:
            raise Failed(f"it cannot be sent to another process: {error}") from None
        try:
            if self._pool is None:
                self._start()
            outcome = self._pool.submit(_call, request).result(min(seconds, self.remaining))
        except TimeoutError:
            self._stop()
            raise OutOfTime("it did not finish in its share of the time budget") from None
        except BrokenProcessPool, MemoryError:
            self._stop()
            raise Failed("its process died, perhaps for want of memory") from None
        if isinstance(outcome, Failed):
            raise outcome
        return cast(Result, outcome)

    def _start(self) -> None:
        began, given = time.monotonic(), os.environ.get(_SAFE_PATH, "")
        os.environ[_SAFE_PATH] = "1"  # loky's helper processes take no `env`
        try:
            self._pool = ProcessPoolExecutor(
                1,
                timeout=_IDLE_SECONDS,
                initializer=_prepare,
                initargs=(self._shared,),
                env={**_NO_SPINNING, **os.environ, **_NO_RESTARTS},
            )
            ready = self._pool.submit(bool)
        finally:
            os.environ[_SAFE_PATH] = given
        ready.result(self.remaining)
        self.start_seconds = time.monotonic() - began

    def _stop(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)
            self._pool = None


def _prepare(shared: object) -> None:
    global _shared
    _shared = shared
    for output in (1, 2):  # learners would repeat their warnings for every fold
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)


def _call(request: bytes) -> object:
    try:
        work, args = pickle.loads(request)
        return work(_shared, *args)
    except Exception as error:  # one learner's failure must not cost the others' results
        cause = str(error).strip() or type(error).__name__
        return Failed(cause.splitlines()[0].rstrip("."))


# Each try on the first fold has up to this many times the rows of the last, so that all the earlier
# tries together cost about a third of a fold.
_GROWTH = 4
_SMALLEST_TRY = 2_000
# A recipe is stopped once it has used this many times its even share of the time left.
_PATIENCE = 2
# A first try may always use this much of the time left: it also loads the learner's code, and
# stopping it costs a new process.
_FIRST_TRY_SHARE = 1 / 3


@dataclass
class Run:
    """One recipe's trials, a fold each, with at most `size` training rows."""

    candidate: Candidate
    size: int
    larger: list[int]  # the sizes not yet tried, smallest first
    trials: list[Trial] = field(default_factory=list)
    cost: float = 0.0  # seconds of the last trial


def run_all(
    worker: Worker[Experiment],
    experiment: Experiment,
    candidates: list[Candidate],
    progress: Progress,
) -> tuple[list[Run], dict[str, str]]:
    """The finished runs, and why each other recipe is left out.

    Every recipe first tries a small sample. Then the quickest go first, and leave their spare
    time to the slow.
    """
    folds, left_out = len(experiment.splits), {}
    tried, finished = [], []
    for done, candidate in enumerate(candidates):
        progress(f"timing {candidate.name}", done, len(candidates))
        size, *larger = _sizes(experiment, candidate)
        run = Run(candidate, size, larger)
        # Past 1 / folds of the time left, there would be none for its other folds.
        share = min(1 / folds, max(_PATIENCE / (len(candidates) - done), _FIRST_TRY_SHARE))
        try:
            run.trials = [_trial(worker, run, 0, size, worker.remaining * share)]
            tried.append(run)
        except Failed as failure:
            left_out[candidate.name] = str(failure)
    tried.sort(key=lambda run: run.cost * max([run.size, *run.larger]) / run.size)
    for done, run in enumerate(tried):
        stage, share = f"comparing {run.candidate.name}", worker.remaining / (len(tried) - done)
        planned, latest = time.monotonic() + share, time.monotonic() + _PATIENCE * share
        try:
            progress(stage, done * folds, len(tried) * folds)
            _grow(worker, run, folds, planned)
            for fold in range(1, folds):
                progress(stage, done * folds + fold, len(tried) * folds)
                run.trials.append(_trial(worker, run, fold, run.size, latest - time.monotonic()))
            finished.append(run)
        except Failed as failure:
            left_out[run.candidate.name] = str(failure)
    return finished, left_out


def _sizes(experiment: Experiment, candidate: Candidate) -> list[int]:
    sizes = [experiment.training_rows]
    smallest = max(_SMALLEST_TRY, experiment.fewest_rows)
    while candidate.entry and sizes[0] >= 2 * smallest:
        sizes.insert(0, max(sizes[0] // _GROWTH, smallest))
    return sizes


def _grow(worker: Worker[Experiment], run: Run, folds: int, planned: float) -> None:
    """Repeat the first fold on more rows, while all folds at that size should end as planned."""
    while run.larger:
        last, spare = run.trials[0], planned - time.monotonic()
        more = (run.larger[0] / run.size - 1) * last.figures["fit_seconds"]
        if (run.cost + more) * folds > spare:
            return
        # Stopped early enough for the other folds to run at the size that is known to work.
        fallback = worker.start_seconds + run.cost * (folds - 1) if folds > 1 else 0
        limit = min(_PATIENCE * spare / folds, spare - fallback)
        if limit < run.cost + more:
            return
        try:
            run.trials = [_trial(worker, run, 0, run.larger[0], limit)]
        except OutOfTime:
            return
        run.size = run.larger.pop(0)


def _trial(worker: Worker[Experiment], run: Run, fold: int, size: int, seconds: float) -> Trial:
    trial = worker.run(seconds, run_trial, run.candidate, fold, size)
    run.cost = trial.seconds
    return trial


def aggregate(run: Run, experiment: Experiment, tested: Mapping[str, int]) -> RecipeResult:
    """`tested` counts the test rows of each attack class."""
    trials = run.trials
    names = dict.fromkeys(name for trial in trials for name in trial.figures)
    found, mistaken = _sum(t.found for t in trials), _sum(t.mistaken for t in trials)
    rows = sum(len(split.test) for split in experiment.splits)
    curves = [trial.curves for trial in trials]
    size = min(run.size, run.candidate.most_rows(experiment.data) or run.size)
    reason = "to keep the time budget" if size == run.size else "which is its limit"
    subsampled = size < experiment.training_rows
    return RecipeResult(
        name=run.candidate.name,
        savable=run.candidate.savable,
        figures={
            name: Spread.of(trial.figures[name] for trial in trials if name in trial.figures)
            for name in names
        },
        recall_by_class={name: found[name] / count for name, count in tested.items()},
        mistaken_for={
            name: mistaken[name] / (rows - count)
            for name, count in tested.items()
            if experiment.task.fpr is None
        },
        subsample=size if subsampled else None,
        subsample_reason=reason if subsampled else None,
        roc=_averaged(FALSE_POSITIVES, [roc for roc, _ in curves]),
        precision_recall=_averaged(RECALLS, [precision for _, precision in curves]),
    )


def _sum(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    return sum(map(Counter, counts), Counter())


def _averaged(across: Floats, curves: list[Floats]) -> Points:
    points = np.column_stack([across, np.mean(curves, axis=0)]).round(6)
    return [(x, y) for x, y in points.tolist()]
