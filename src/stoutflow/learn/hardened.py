"""The default detector: parts that read less and less of what an attacker can change."""

from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import expit

from stoutflow.features.flow.basic import add_derived_sizes
from stoutflow.features.flow.context import compute_flow_features
from stoutflow.features.flow.prevalence import NetworkPrevalence
from stoutflow.features.flow.registry import (
    ATTACKS,
    FEATURES,
    IMMUTABLE,
    UNPROVABLE_COLUMNS,
    compute_feature_bounds,
    format_feature,
)
from stoutflow.files.stored import StoredModel
from stoutflow.learn.detector import Detector, TreePart, strongest
from stoutflow.learn.trees import Floats, Trees


class Part(StoredModel):
    features: tuple[str, ...]
    trees: Trees
    threshold: float  # flags above this

    def _check(self) -> None:
        self.trees.check_features(self.features, FEATURES)

    def matrix(self, features: pl.DataFrame) -> Floats:
        return features.select(pl.col(self.features).cast(pl.Float64)).to_numpy()

    def margin(self, features: pl.DataFrame) -> Floats:
        return self.trees.score(self.matrix(features)) - self.threshold

    def least_margin(self, features: pl.DataFrame, attack: str) -> Floats:
        """Worked out from the stored trees, never taken on trust from the learner or the file."""
        low, high = (
            end.to_numpy() for end in compute_feature_bounds(features, self.features, attack)
        )
        return self.trees.lowest(low, high) - self.threshold


class Hardened(Detector):
    """Flags what any part flags. Models of format 1 have only a floor and a sharp part."""

    kind: Literal["hardened"] = "hardened"
    presence: Part | None = None
    site: Part | None = None
    floor: Part
    service: Part | None = None
    sharp: Part
    solitary: Part | None = None

    @property
    def parts(self) -> list[Part]:
        parts = self.floor, self.presence, self.site, self.service, self.sharp, self.solitary
        return list(filter(None, parts))

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for part in self.parts for name in part.features))

    def describe(self, flows: pl.DataFrame, crowd: NetworkPrevalence) -> pl.DataFrame:
        return compute_flow_features(flows, crowd, self.reads)

    def margins(self, features: pl.DataFrame) -> Floats:
        """A row for each part, of features with DERIVED."""
        return np.array([part.margin(features) for part in self.parts])

    def flags(self, features: pl.DataFrame) -> pl.Series:
        return pl.Series("malicious", self.margins(add_derived_sizes(features)).max(axis=0) > 0)

    def decide(self, features: pl.DataFrame) -> pl.DataFrame:
        features = add_derived_sizes(features)
        margins = self.margins(features)
        margin = margins.max(axis=0)
        verdicts = pl.DataFrame({"score": expit(margin), "malicious": margin > 0})
        flagged = np.flatnonzero(margin > 0)
        features, margins = features[flagged], margins[:, flagged]
        proofs = pl.DataFrame({name: self.proven(features, margins, name) for name in ATTACKS})
        return verdicts.with_columns(
            proven=pl.repeat(False, len(margin), eager=True).scatter(flagged, proofs["padding"]),
            proven_against=pl.repeat("", len(margin), eager=True).scatter(flagged, _named(proofs)),
        )

    def proven(self, features: pl.DataFrame, margins: Floats, attack: str) -> NDArray[np.bool_]:
        """Whether some part flags all that the attack could make of each row."""
        proven = np.zeros(features.height, bool)
        barred = (
            features[UNPROVABLE_COLUMNS[attack]].to_numpy()
            if attack in UNPROVABLE_COLUMNS
            else False
        )
        for part, margin in zip(self.parts, margins, strict=True):
            if (open_ := (margin > 0) & ~(proven | barred)).any():
                proven[open_] = part.least_margin(features.filter(open_), attack) > 0
        return proven

    def reasons(self, features: pl.DataFrame) -> pl.Series:
        """From the first part that flags each row."""
        features = add_derived_sizes(features)
        first = np.argmax(self.margins(features) > 0, axis=0)
        reasons = pl.Series("reasons", dtype=pl.String).clear(features.height)
        for place, part in enumerate(self.parts):
            if len(rows := np.flatnonzero(first == place)):
                matrix = part.matrix(features[rows])
                effects = part.trees.contributions(matrix)
                effects[
                    :, np.isin(part.features, IMMUTABLE)
                ] = -np.inf  # "tcp: yes" explains nothing
                reasons.scatter(rows, strongest(effects, part.features, matrix, format_feature))
        return reasons

    def tree_parts(self) -> list[TreePart]:
        return [TreePart(part.trees, part.features, part.threshold) for part in self.parts]


def _named(proofs: pl.DataFrame) -> pl.Series:
    names = (pl.when(attack).then(pl.lit(attack)) for attack in ATTACKS)
    return proofs.select(pl.concat_str(names, separator=" ", ignore_nulls=True)).to_series()
