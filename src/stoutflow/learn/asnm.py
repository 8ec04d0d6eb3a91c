"""A detector of single TCP connections, by the sizes and times of their packets."""

from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import expit

from stoutflow.errors import InputError
from stoutflow.features.flow.prevalence import NetworkPrevalence
from stoutflow.learn.detector import Detector, strongest
from stoutflow.learn.trees import Trees
lazy from stoutflow.features.asnm import FEATURES
lazy from stoutflow.features.asnm.metrics import describe_asnm_feature

_LARGEST = 1e30  # polynomials in time can pass what float32 holds


def as_matrix(features: pl.DataFrame) -> NDArray[np.float32]:
    return features.select(pl.all().clip(-_LARGEST, _LARGEST).cast(pl.Float32)).to_numpy(order="c")


class Asnm(Detector):
    """Reads `features` from the flows that it is given: `Recording.attach` puts them there."""

    kind: Literal["asnm"] = "asnm"
    features: tuple[str, ...]
    trees: Trees
    threshold: float  # flags above this

    def _check(self) -> None:
        self.trees.check_features(self.features, FEATURES)

    @property
    def packet_features(self) -> tuple[str, ...]:
        return self.features

    def describe(self, flows: pl.DataFrame, crowd: NetworkPrevalence) -> pl.DataFrame:
        if not set(self.features) <= set(flows.columns):
            raise InputError("an ASNM model needs packet captures: flows alone will not do")
        return flows.select(self.features)

    def decide(self, features: pl.DataFrame) -> pl.DataFrame:
        """Flows that are no TCP connections have `scored` false and no score."""
        scored = features[self.features[0]].is_not_null()
        margin = self.trees.score(as_matrix(features.select(self.features).fill_null(0)))
        margin = margin - self.threshold
        return pl.DataFrame({"score": expit(margin), "above": margin > 0, "scored": scored}).select(
            pl.when("scored").then("score"),
            malicious=pl.col("scored") & pl.col("above"),
            proven=pl.repeat(False, pl.len()),
            scored="scored",
        )

    def reasons(self, features: pl.DataFrame) -> pl.Series:
        rows = as_matrix(features.select(self.features))
        # Coefficients of one curve or spectrum are one reason, and their values tell nothing.
        words, measured = zip(*map(describe_asnm_feature, self.features), strict=True)
        groups, first, group = np.unique(words, return_index=True, return_inverse=True)
        effects = self.trees.contributions(rows) @ np.eye(len(groups))[group]
        values = np.where(measured, rows, np.nan)[:, first]
        return strongest(effects, groups.tolist(), values, _phrase)


def _phrase(words: pl.Expr, value: pl.Expr) -> pl.Expr:
    number = value.fill_nan(None).round_sig_figs(4).cast(pl.String).str.strip_suffix(".0")
    return pl.concat_str(words, number, separator=": ", ignore_nulls=True)
