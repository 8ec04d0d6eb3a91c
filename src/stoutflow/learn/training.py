"""What every recipe is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import polars as pl

from stoutflow.features.flow.prevalence import (
    BUCKET_SECONDS,
    NetworkPrevalence,
    collect_observations,
)
from stoutflow.flows.networks import LocalNetworks
from stoutflow.learn.card import HeldOut
from stoutflow.learn.detector import Detector

# What our recipes that use LightGBM have in common.
BOOSTING = {
    "objective": "binary",
    "learning_rate": 0.1,
    "num_leaves": 16,
    "use_missing": False,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,  # small fits gain little from more, and stall on a busy machine
    "verbose": -1,
}


@dataclass(frozen=True)
class Job:
    flows: pl.DataFrame  # with `label` (null: context only) and `family`, in time order
    local: LocalNetworks
    fpr: float
    seed: int
    apps: Path | None = None  # application profiles
    captures: Sequence[Path] = ()  # that the flows came from, if the recipe reads packets
    others: Sequence[pl.DataFrame] = ()  # sightings of the flows that a sample leaves out

    def crowd(self) -> NetworkPrevalence:
        return NetworkPrevalence.combine(
            [*self.others, collect_observations(self.flows, BUCKET_SECONDS)],
            self.local,
            BUCKET_SECONDS,
        )


class Fitted(NamedTuple):
    detector: Detector
    thresholds: dict[str, float]
    held_out: HeldOut
    simulated: str = ""  # what it learnt from that was never recorded
    profiles: Sequence[str] = ()
    cautions: Sequence[str] = ()
