"""Chowdhury et al. (2017): one graph for each CTU-13 scenario, clustered and inspected in order."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from stoutflow.features.graph import build_edges, compute_graph_features
from stoutflow.features.som import compute_inspection_order
from stoutflow.formatting import format_count
from stoutflow.papers.comparison import Comparison, Figure, Row, Table
from stoutflow.papers.ctu13 import Scenario, scenarios
from stoutflow.progress import Progress

CITATION = (
    "Chowdhury et al., Botnet detection using graph-based feature clustering, "
    "Journal of Big Data 4:14, 2017"
)
PUBLISHED_FILTERED = Figure(0.98, bound="over")
SEEDS = range(5)

_NOTES = (
    f"Ours is the median of {len(SEEDS)} maps with different seeds, and their range.",
    "As in `scan`, degrees, weights and betweenness are scaled by their square roots, and similar "
    'addresses train the map once. "Every address" rows train it on all of them, scaled linearly.',
    "What is left to inspect and is no bot counts as a false positive, though CTU-13's background "
    "traffic is unlabelled, not known to be benign.",
    "Data and labels: CTU-13, Stratosphere Laboratory, CTU Prague.",
)


def reproduce(data: Path, progress: Progress) -> Comparison:
    passed_over: list[str] = []
    tables = [(found.number, _table(found)) for found in scenarios(data, passed_over, progress)]
    return Comparison(
        CITATION,
        tuple(table for _, table in sorted(tables, key=lambda pair: pair[0])),
        (*_NOTES, *(f"Passed over {cause}" for cause in passed_over)),
    )


def _table(scenario: Scenario) -> Table:
    features = compute_graph_features(build_edges(scenario.flows, None))
    rows = [
        Row("Addresses", "count", Figure(features.height)),
        Row("Bots", "count", Figure(len(scenario.bots))),
    ]
    notes = list(scenario.caveats)
    for thinned, prefix in ((True, ""), (False, "Every address: ")):
        runs = [compute_inspection_order(features, seed=seed, thinned=thinned) for seed in SEEDS]
        if thinned:
            single = 1 - runs[0].height / features.height
            rows.append(Row("Filtered out as single-degree", "share", Figure(single)))
        left = [run.drop_nulls("order") for run in runs]
        bots = [run.filter(pl.col("ip").is_in(list(scenario.bots))) for run in left]
        rows += [
            replace(row, measure=(prefix + row.measure).capitalize())
            for row in _measures(features.height, left, bots)
        ]
        if missed := sum(run.is_empty() for run in bots):
            notes.append(
                f"{prefix}{format_count(missed, 'map')} of {len(SEEDS)} left no bot to find."
            )
    return Table(f"Scenario {scenario.number} ({scenario.path.name})", tuple(rows), tuple(notes))


def _measures(addresses: int, left: list[pl.DataFrame], bots: list[pl.DataFrame]) -> list[Row]:
    """From each map's addresses left to inspect, and the bots among them."""
    filtered = [1 - run.height / addresses for run in left]
    others = [run.height - hits.height for run, hits in zip(left, bots, strict=True)]
    before = [hits["order"][0] - 1 for hits in bots if hits.height]
    return [
        Row("filtered out in all", "share", Figure.of(filtered), PUBLISHED_FILTERED),
        Row("bots left to inspect", "count", Figure.of([hits.height for hits in bots])),
        Row("false positives", "count", Figure.of(others)),
        Row("inspected before a bot", "count", Figure.of(before) if before else None),
    ]
