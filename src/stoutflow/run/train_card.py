"""The fields of a model card that describe its training data, for flows and tables."""

from importlib.metadata import version
from pathlib import PurePath
from typing import Any

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.ledger import Ledger
from stoutflow.learn.calibrate import check_rate

MIN_MALICIOUS_COUNT = 6  # two for each fold


def get_provenance(ledger: Ledger) -> dict[str, Any]:
    """Return the card's fields that identify its inputs."""
    return {
        "stoutflow": version("stoutflow"),
        "inputs": [PurePath(source.name).name for source in ledger.sources],
        "exporters": sorted({source.format for source in ledger.sources}),
    }


def count_classes(
    truth: pl.DataFrame, benign_only: bool, fpr: float, noun: str
) -> tuple[int, dict[str, int]]:
    """Count benign examples, and malicious ones by family. Raise InputError for too few."""
    benign_count = int((truth["label"] == "benign").sum())
    count_by_family = dict(truth["family"].drop_nulls().value_counts().sort("family").rows())
    malicious_count = sum(count_by_family.values())
    if not benign_count:
        raise InputError(f"every labelled {noun} is malicious: training needs benign traffic too")
    if malicious_count < MIN_MALICIOUS_COUNT and not benign_only:
        count_error = (
            f"{malicious_count} malicious {noun}s are too few to train on; it takes"
            f" {MIN_MALICIOUS_COUNT}"
        )
        flow_hint = "name known incidents with --labels RULES, or use the default recipe"
        hint = flow_hint if noun == "flow" else "learn from benign rows alone with --recipe pcc"
        raise InputError(
            f"{count_error if malicious_count else f'no {noun} is labelled malicious'}: {hint}"
        )
    check_rate(benign_count, fpr)
    return benign_count, count_by_family
