"""The audit of padding, which needs only features, labels and families."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import polars as pl

from stoutflow.audit.recall import BENIGN, MALICIOUS, measure, recall_of, sample
from stoutflow.audit.result import (
    PROOFS,
    AuditReport,
    BudgetPoint,
    Example,
    GridCell,
    Recall,
    attack_severity,
)
from stoutflow.audit.search import Mask, examine
from stoutflow.audit.space import SHARES
from stoutflow.audit.target import Target
from stoutflow.evade.padding import Amounts, grid, impossible, padded
from stoutflow.evade.threat import ADDED, DEFAULT_BUDGET, Budget
from stoutflow.features.flow.basic import RAW_SIZES
from stoutflow.progress import Progress, no_progress

# Takes row numbers and ADDED for each; says which of those rows the whole pipeline still flags.
Replay = Callable[[pl.Series, pl.DataFrame], Mask]

# The grid scores each 135 times. A family with a few hundred of them is known to a few points.
MOST_EXAMINED = 5_000
_EXAMPLES_A_FAMILY = 4


def audit_features(
    target: Target,
    features: pl.DataFrame,
    truth: pl.DataFrame,
    budget: Budget = DEFAULT_BUDGET,
    seed: int = 0,
    *,
    replay: Replay | None = None,
    name_rows: Callable[[pl.Series], list[str]] | None = None,
    progress: Progress = no_progress,
) -> AuditReport:
    """`features` holds RAW; `truth` has `label` (null if unknown) and `family`, row for row."""
    progress("scoring", 0, None)
    truth = truth.select("label", pl.col("family").fill_null("malicious"))
    decided = target.decide_all(features)
    against = decided.get_column("proven_against", default=pl.repeat("", truth.height, eager=True))
    claims = truth.with_columns(against=against, weight=1.0).filter(MALICIOUS)
    decided = decided.select("malicious", "proven")
    clean = measure(truth, decided["malicious"])
    if not truth.select(MALICIOUS.any()).item():
        return unattacked(target.name, truth, clean, [])
    malicious = truth.hstack(decided).with_row_index("row").filter(MALICIOUS).drop("label")
    proven = recall_of(malicious.with_columns(weight=1.0), pl.col("proven"), clean.fpr)
    rows = sample(malicious, MOST_EXAMINED, seed)
    progress("padding", 0, None)
    cells, recalls = run_grid(target, features[rows["row"]], rows, clean)
    progress("proving", 0, None)
    verdicts = _verdicts(target, features, rows, budget, replay)
    verdict = pl.col("verdict")
    for name, found in {
        "padded": verdict.is_in(["proven", "undecided"]),
        "proven_within": verdict == "proven",
        "evaded": verdict == "evaded",
        "undecided": verdict == "undecided",
    }.items():
        recalls[name] = recall_of(verdicts, found, clean.fpr)
    for attack in PROOFS.values():
        found = pl.col("against").str.contains(attack)
        recalls[f"proven_{attack}"] = recall_of(claims, found, clean.fpr)
    return AuditReport(
        detector=target.name,
        benign=truth.filter(BENIGN).height,
        families=dict(malicious["family"].value_counts().sort("family").rows()),
        examined=rows.height,
        recalls={"clean": clean, "proven": proven, **recalls},
        grid=cells,
        budgets=budget_curve(verdicts, budget),
        examples=_examples(verdicts, features, name_rows or _numbered),
        verdicts=verdicts,
        notes=target.notes,
    )


def unattacked(name: str, truth: pl.DataFrame, clean: Recall, notes: Sequence[str]) -> AuditReport:
    """A report of the figures with no attack."""
    families = truth.filter(MALICIOUS)["family"].value_counts().sort("family")
    return AuditReport(
        detector=name,
        benign=truth.filter(BENIGN).height,
        families=dict(families.rows()),
        examined=int(families["count"].sum()),
        recalls={"clean": clean},
        grid=(),
        budgets=(),
        examples=(),
        verdicts=pl.DataFrame(),
        notes=notes,
    )


def _verdicts(
    target: Target,
    features: pl.DataFrame,
    rows: pl.DataFrame,
    budget: Budget,
    replay: Replay | None,
) -> pl.DataFrame:
    """What is proven for any padding needs no search."""
    settled = rows.filter("proven").with_columns(verdict=pl.lit("proven"), proven_cost=1.0)
    rest = rows.filter(~pl.col("proven"))
    found = examine(
        lambda padded: target.flags(padded).to_numpy(),
        features[rest["row"]],
        budget,
        target.parts,
        replay=partial(replay, rest["row"]) if replay else None,
    )
    both = pl.concat([rest.hstack(found), settled], how="diagonal")
    return both.drop("malicious", "proven").sort("row")


def _examples(
    verdicts: pl.DataFrame, features: pl.DataFrame, name_rows: Callable[[pl.Series], list[str]]
) -> list[Example]:
    """Each family's cheapest, taking turns, with those that a real flow could be ahead."""
    evaded = verdicts.filter(verdict="evaded")
    unreal = impossible(features[evaded["row"]], Amounts(*evaded.select(ADDED)))
    chosen = (
        evaded.with_columns(unreal)
        .sort("impossible", "cost", "row")
        .with_columns(turn=pl.int_range(pl.len()).over("family"))
        .filter(pl.col("turn") < _EXAMPLES_A_FAMILY)
        .sort("turn", maintain_order=True)
    )
    return [
        Example(family, name, dict(zip(RAW_SIZES, added, strict=True)), unreal)
        for name, (family, unreal, *added) in zip(
            name_rows(chosen["row"]),
            chosen.select("family", "impossible", *ADDED).rows(),
            strict=True,
        )
    ]


def _numbered(rows: pl.Series) -> list[str]:
    return [f"row {row + 1}" for row in rows]


def run_grid(
    target: Target, features: pl.DataFrame, rows: pl.DataFrame, clean: Recall
) -> tuple[list[GridCell], dict[str, Recall]]:
    """AppCon's 135 attacks, their mean and their worst. `rows` holds families and weights."""
    cells, recalls, survived = [], [], np.zeros(rows.height)
    for group, step, amounts in grid():
        flagged, unreal = target.flags(padded(features, amounts)), impossible(features, amounts)
        recall = recall_of(rows, flagged, clean.fpr)
        survived += flagged.to_numpy()
        recalls.append(recall)
        cells.append(
            GridCell(
                group,
                step,
                added={name: amount for name, amount in amounts._asdict().items() if amount},
                recall=recall.mean or 0.0,
                severity=attack_severity(recall.mean, clean.mean),
                impossible=recall_of(rows, unreal).mean or 0.0,
                recall_of_possible=recall_of(rows.filter(~unreal), flagged.filter(~unreal)).mean,
            )
        )
    return cells, {
        "grid": recall_of(rows, pl.Series(survived / len(cells)), clean.fpr),
        "grid_worst": min(recalls, key=lambda recall: recall.mean or 0.0),
    }


def budget_curve(verdicts: pl.DataFrame, budget: Budget) -> list[BudgetPoint]:
    """From each flow's `cost` and `proven_cost`, which are shares of the whole budget."""
    return [
        BudgetPoint(
            budget.seconds * share,
            int(budget.bytes * share),
            int(budget.packets * share),
            recall_of(verdicts, (pl.col("proven_cost") >= share).fill_null(False)).mean or 0.0,
            recall_of(verdicts, (pl.col("cost") > share).fill_null(True)).mean or 0.0,
        )
        for share in SHARES.tolist()
    ]
