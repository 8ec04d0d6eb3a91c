"""What every detector of flows offers to scoring and to an audit."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field

from stoutflow.features.flow.context import compute_flow_features
from stoutflow.features.flow.prevalence import BUCKET_SECONDS, NetworkPrevalence
from stoutflow.features.flow.registry import SITE
from stoutflow.files.stored import StoredModel
from stoutflow.learn.trees import Trees

DECIDED_AT_ONCE = 50_000  # a feature matrix of this many rows stays in the processor's cache
_REASONS = 3


class TreePart(NamedTuple):
    """Trees that flag a flow whose score is above the threshold."""

    trees: Trees
    features: tuple[str, ...]  # columns of `with_derived(detector.describe(...))`
    threshold: float


class Detector(StoredModel):
    """A fitted detector with its thresholds."""

    pane: Annotated[int, Field(ge=60, le=7 * 86400)] = BUCKET_SECONDS

    @property
    def packet_features(self) -> tuple[str, ...]:
        """The ASNM features that `describe` expects beside the flow table's columns."""
        return ()

    @property
    def reads(self) -> tuple[str, ...]:
        """The features that its verdicts depend on, for its card."""
        return self.packet_features

    @property
    def reads_names(self) -> bool:
        return not SITE.keys().isdisjoint(self.reads)

    def describe(self, flows: pl.DataFrame, crowd: NetworkPrevalence) -> pl.DataFrame:
        """Features, row for row, of flows that include all flows of their clients.

        They hold RAW but not DERIVED, so that an audit can pad a flow by changing RAW alone.
        """
        return compute_flow_features(flows, crowd)

    @abstractmethod
    def decide(self, features: pl.DataFrame) -> pl.DataFrame:
        """`score` (0 to 1), `malicious` and `proven` for each row, and perhaps further columns.

        `proven` is against padding. A detector that proves more gives `proven_against` as well.
        """

    def flags(self, features: pl.DataFrame) -> pl.Series:
        """`malicious` alone, for callers that would throw the proofs away."""
        return self.decide(features)["malicious"]

    def reasons(self, features: pl.DataFrame) -> pl.Series:
        """Words for why each of these flagged rows is flagged."""
        return pl.repeat("resembles the malicious training flows", features.height, eager=True)

    def tree_parts(self) -> list[TreePart] | None:
        """The parts, if the detector flags exactly what any of them flags; else None."""
        return None


def strongest(
    effects: NDArray[Any],
    names: Sequence[str],
    rows: NDArray[Any],
    phrase: Callable[[pl.Expr, pl.Expr], pl.Expr],
) -> pl.Series:
    """Each row's features of greatest effect, which `phrase` words by name and value."""
    places = np.argsort(-effects, axis=1, kind="stable")[:, :_REASONS]
    values = np.take_along_axis(rows, places, axis=1).astype(np.float64)
    words = phrase(pl.col("name"), pl.col("value"))
    phrases = (
        pl.DataFrame({"name": pl.Series(names).gather(at), "value": value}).select(words)[:, 0]
        for at, value in zip(places.T, values.T, strict=True)
    )
    return pl.select(reasons=pl.concat_str(*map(pl.lit, phrases), separator="; ")).to_series()
