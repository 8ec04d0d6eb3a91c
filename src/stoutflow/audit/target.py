"""The detector under audit, whoever made it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from stoutflow.features.flow.context import compute_flow_features
from stoutflow.features.flow.prevalence import (
    BUCKET_SECONDS,
    NetworkPrevalence,
    collect_observations,
)
from stoutflow.flows.networks import LocalNetworks
from stoutflow.learn.detector import DECIDED_AT_ONCE, Detector, TreePart


@dataclass(frozen=True)
class Target:
    """`decide` gives `malicious` and `proven` for rows of features, each row by itself."""

    name: str
    decide: Callable[[pl.DataFrame], pl.DataFrame]
    parts: list[TreePart] | None = None  # without them, only what `decide` proves is proven
    describe: Callable[[pl.DataFrame, NetworkPrevalence], pl.DataFrame] = compute_flow_features
    pane: int = BUCKET_SECONDS
    notes: Sequence[str] = ()
    packet_features: Sequence[str] = ()  # ASNM columns that `describe` expects beside the flows'
    without_proofs: Callable[[pl.DataFrame], pl.Series] | None = None  # a quicker `malicious`
    one_way: bool = False  # as in `NetworkPrevalence`

    @classmethod
    def of(cls, detector: Detector, name: str) -> Target:
        return cls(
            name,
            detector.decide,
            detector.tree_parts(),
            detector.describe,
            detector.pane,
            packet_features=detector.packet_features,
            without_proofs=detector.flags,
        )

    def decide_all(self, features: pl.DataFrame) -> pl.DataFrame:
        return pl.concat(map(self.decide, _slices(features)))

    def flags(self, features: pl.DataFrame) -> pl.Series:
        if self.without_proofs:
            return pl.concat(map(self.without_proofs, _slices(features)))
        return self.decide_all(features)["malicious"]

    def crowd(
        self, flows: pl.DataFrame, local: LocalNetworks, others: Sequence[pl.DataFrame] = ()
    ) -> NetworkPrevalence:
        """`others` are sightings of the flows that a sample leaves out."""
        seen = [*others, collect_observations(flows, self.pane)]
        return NetworkPrevalence.combine(seen, local, self.pane, self.one_way)


def _slices(features: pl.DataFrame) -> list[pl.DataFrame]:
    """So that no matrix of all rows is held."""
    return list(features.iter_slices(DECIDED_AT_ONCE)) or [features]
