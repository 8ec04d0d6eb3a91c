"""Thanh and Lang (2020): ensembles that tell UNSW-NB15's Fuzzers from its normal traffic."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from stoutflow.errors import InputError
from stoutflow.learn.catalogue import HOMOGENEOUS, LEARNERS, MIXED
from stoutflow.learn.openmp import check_lightgbm
from stoutflow.learn.portable.encoding import Encoding
from stoutflow.learn.selection import FOLDS, Candidate, rank
from stoutflow.papers.benchmark_files import file_name, nearest_in_size, tables_under
from stoutflow.papers.comparison import Comparison, Figure, Row, Table
from stoutflow.progress import Progress
from stoutflow.read import tables
from stoutflow.read.tables.unsw import UNSW_NB15
from stoutflow.threads import THREAD_COUNT

CITATION = (
    "Thanh and Lang, Evaluating effectiveness of ensemble classifiers when detecting Fuzzers "
    "attacks on the UNSW-NB15 dataset, Journal of Computer Science and Cybernetics 36(2), 2020"
)
PUBLISHED = {"adaboost-tree": 0.9676, "forest": 0.9636, "tree": 0.9416}
PAPER_ROWS = 82_332
# The laboratory's attackers and its normal hosts sat a different number of hops away.
TTL_COLUMNS = ("sttl", "dttl", "ct_state_ttl")
GRID = (*LEARNERS, *HOMOGENEOUS, *MIXED, "forest")
GRID_ROWS = 1_000  # the grid's 330 fits take two minutes on these, half of it DECORATE over SVM
SEED = 0

_NOTES = (
    f"Ours is the mean of {FOLDS} stratified folds, and their range.",
    "The published figures are the abstract's, which calls them F-measure. They are shown beside "
    "the class-weighted F, which Weka reports. It does not name its best single classifier; that "
    "figure is shown beside the tree.",
    "Data and labels: UNSW-NB15 (Moustafa and Slay, 2015).",
)


class _Protocol(NamedTuple):
    title: str
    names: Sequence[str]
    ttl: bool = True
    shuffle: bool = True
    most_rows: int | None = None


# LightGBM is not the paper's: it shows what boosting does today.
_TREES = ("lightgbm", "adaboost-tree", "tree")
_ON_ALL_ROWS = (
    _Protocol("Shuffled folds", (*PUBLISHED, "lightgbm")),
    _Protocol("Shuffled folds, without the TTL columns", _TREES, ttl=False),
    _Protocol("Unshuffled folds", _TREES, shuffle=False),
    _Protocol("Unshuffled folds, without the TTL columns", _TREES, ttl=False, shuffle=False),
)


def reproduce(data: Path, progress: Progress, *, full: bool = False) -> Comparison:
    check_lightgbm(_TREES)
    notes: list[str] = []
    table = _official_table(data, notes)
    kept = table.classes.is_in(["Normal", "Fuzzers"])
    features, fuzzers = table.features.filter(kept), table.malicious.filter(kept)
    grid = _Protocol("The whole grid", GRID, most_rows=None if full else GRID_ROWS)
    *on_all, on_grid = _run((*_ON_ALL_ROWS, grid), features, fuzzers, progress)
    counts = (
        Row("Normal rows", "count", Figure(int((~fuzzers).sum())), Figure(37_000)),
        Row("Fuzzers rows", "count", Figure(int(fuzzers.sum())), Figure(6_062)),
    )
    results = [Table(file_name(table), counts, tuple(table.ledger.warnings))]
    results += map(_protocol_table, _ON_ALL_ROWS, on_all, strict=False)
    results += _grid_tables(
        on_grid, min(grid.most_rows or len(fuzzers), len(fuzzers)), len(fuzzers)
    )
    return Comparison(CITATION, tuple(results), (*_NOTES, *notes))


def _official_table(folder: Path, notes: list[str]) -> tables.Table:
    """The file nearest in size to the one that the paper trains on. Raw files have addresses."""
    passed_over: list[str] = []
    found = [
        table
        for table in tables_under(folder, UNSW_NB15, passed_over)
        if table.hosts is None
        and all((table.classes == name).sum() >= 2 * FOLDS for name in ("Normal", "Fuzzers"))
    ]
    if not found:
        cause = passed_over[0] if passed_over else "it needs the official training or testing set"
        raise InputError(f"no UNSW-NB15 table with Normal and Fuzzers under {folder}: {cause}")
    notes += [f"Passed over {cause}" for cause in passed_over]
    return nearest_in_size(found, PAPER_ROWS)


def _run(
    protocols: Sequence[_Protocol], features: pl.DataFrame, fuzzers: pl.Series, progress: Progress
) -> list[list[Candidate]]:
    """Each protocol's candidates."""
    labels = fuzzers.to_numpy()

    def tested(job: tuple[_Protocol, str]) -> Candidate:
        protocol, name = job
        columns = [c for c in features.columns if protocol.ttl or c not in TTL_COLUMNS]
        places = np.arange(len(labels))
        if protocol.most_rows and protocol.most_rows + FOLDS < len(labels):
            places, _ = train_test_split(
                places, train_size=protocol.most_rows, stratify=labels, random_state=SEED
            )
        rows = Encoding.learn(features, columns).matrix(features[places])
        return rank([name], rows, labels[places], seed=SEED, shuffle=protocol.shuffle)[0]

    jobs = [(protocol, name) for protocol in protocols for name in protocol.names]
    done = []
    with threadpool_limits(1), warnings.catch_warnings(), ThreadPoolExecutor(THREAD_COUNT) as pool:
        # An unpenalised regression never converges on a sample that it can separate.
        warnings.simplefilter("ignore", ConvergenceWarning)
        for candidate in pool.map(tested, jobs):
            done.append(candidate)
            progress("cross-validating", len(done), len(jobs))
    candidates = iter(done)
    return [[next(candidates) for _ in protocol.names] for protocol in protocols]


def _rows(candidate: Candidate, published: float | None = None) -> list[Row]:
    own = [fold.per_class[True] for fold in candidate.folds if fold.support.get(True)]
    weighted = Figure.mean([fold.weighted.f_measure for fold in candidate.folds])
    name = candidate.name
    return [
        Row(f"{name}: weighted F", "share", weighted, Figure(published) if published else None),
        Row(f"{name}: Fuzzers' own F", "share", Figure.mean([fold.f_measure for fold in own])),
        Row(f"{name}: recall", "share", Figure.mean([fold.sensitivity for fold in own])),
        Row(f"{name}: false positives", "share", Figure.mean([fold.fpr for fold in own])),
    ]


def _protocol_table(protocol: _Protocol, candidates: list[Candidate]) -> Table:
    published = PUBLISHED if protocol.ttl and protocol.shuffle else {}
    rows = [row for found in candidates for row in _rows(found, published.get(found.name))]
    note = (
        "Shuffling puts neighbouring rows, which are often alike, on both sides. Unshuffled folds "
        "keep the file's order, and so are the harder test."
    )
    first_unshuffled = protocol.ttl and not protocol.shuffle
    return Table(f"{protocol.title}, on all rows", tuple(rows), (note,) * first_unshuffled)


def _grid_tables(candidates: list[Candidate], used: int, whole: int) -> list[Table]:
    ranked = sorted(candidates, key=lambda candidate: -candidate.mean().f_measure)
    groups = (
        ("Algorithm 1, the best homogeneous ensemble", HOMOGENEOUS),
        ("Algorithm 2, the best heterogeneous ensemble", MIXED),
        ("The best single classifier", LEARNERS),
    )
    notes: tuple[str, ...] = ()
    if used < whole:
        notes = (
            f"On a stratified sample of {used:,} of {whole:,} rows, where figures are lower and "
            "near ones may change places; --full uses all.",
        )
    grid = Table("The whole grid, best first", tuple(r for c in ranked for r in _rows(c)), notes)
    winners = [(title, next(c for c in ranked if c.name in names)) for title, names in groups]
    rows = [Row(f"{title}: {best.name}", "share", _rows(best)[0].ours) for title, best in winners]
    chosen = "The paper chooses adaboost-tree. Choosing on these folds flatters the winners."
    return [grid, Table("Selection by weighted F", tuple(rows), (*notes, chosen))]
