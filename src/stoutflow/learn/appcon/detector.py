"""The fitted AppCon detector."""

from typing import Literal

import numpy as np
import polars as pl
from pydantic import Field

from stoutflow.features.flow.basic import (
    APPCON_CATEGORICAL,
    APPCON_FEATURES,
    APPCON_NUMERIC,
    add_derived_sizes,
    compute_appcon_features,
)
from stoutflow.features.flow.prevalence import NetworkPrevalence
from stoutflow.files.stored import StoredModel, require
from stoutflow.learn.appcon.profiles import Profiles, admits, nonconformities
from stoutflow.learn.classifiers import verdicts
from stoutflow.learn.detector import Detector
from stoutflow.learn.portable.encoding import Encoding
from stoutflow.learn.portable.scorers import Scorer
from stoutflow.learn.trees import Floats

PAPER_THRESHOLD = 0.5


class Member(StoredModel):
    """The classifier of one family among one application's flows."""

    family: str
    application: str | None  # None: the baseline, for flows that no application admits
    encoding: Encoding
    scorer: Scorer

    def _check(self) -> None:
        categorical = {name for name, _ in self.encoding.categories}
        known = set(self.encoding.numbers) <= set(APPCON_NUMERIC) and categorical <= set(
            APPCON_CATEGORICAL
        )
        require(known, "a feature is unknown")
        require(self.encoding.width == self.scorer.width, "the features are not the scorer's")

    def probability(self, features: pl.DataFrame) -> Floats:
        return self.encoding.apply(self.scorer.probability, features)


class AppCon(Detector):
    """Flags a flow that any member in charge of it scores above the threshold."""

    kind: Literal["appcon"] = "appcon"
    profiles: Profiles | None = None  # None: no gate, which is the paper's baseline
    members: list[Member] = Field(min_length=1)
    threshold: float = Field(default=PAPER_THRESHOLD, ge=0, le=1)

    def _check(self) -> None:
        known = {None, *(self.profiles.applications if self.profiles else ())}
        require(all(m.application in known for m in self.members), "an application has no profile")

    @property
    def reads(self) -> tuple[str, ...]:
        return APPCON_FEATURES

    def describe(self, flows: pl.DataFrame, crowd: NetworkPrevalence) -> pl.DataFrame:
        return compute_appcon_features(flows, crowd.local)

    def decide(self, features: pl.DataFrame) -> pl.DataFrame:
        """Also `conforming`, and where that is false, the reason in `nonconformity`."""
        features = add_derived_sizes(features)
        why = pl.lit(nonconformities(self.profiles, features) if self.profiles else None, pl.String)
        found = verdicts(self._votes(features).max(axis=0), self.threshold)
        return found.with_columns(conforming=why.is_null(), nonconformity=why)

    def reasons(self, features: pl.DataFrame) -> pl.Series:
        phrases = [
            f"resembles {m.family}"
            + (f", among flows like {m.application}'s" if m.application else "")
            for m in self.members
        ]
        return pl.Series("reasons", phrases).gather(
            self._votes(add_derived_sizes(features)).argmax(0)
        )

    def _votes(self, features: pl.DataFrame) -> Floats:
        """Each member's probability for each flow; 0 for flows that are not in its charge."""
        votes = np.zeros((len(self.members), features.height))
        for vote, member in zip(votes, self.members, strict=True):
            if self.profiles is None:
                vote[:] = member.probability(features)
                continue
            inside = features.select(admits(self.profiles, member.application)).to_series()
            charge = inside if member.application else ~inside
            vote[charge.to_numpy()] = member.probability(features.filter(charge))
        return votes
