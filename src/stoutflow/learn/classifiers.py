"""Detectors that are one stored classifier and a threshold, for flows and for tables."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
import polars as pl
from pydantic import Field

from stoutflow.errors import InputError
from stoutflow.features.flow.basic import add_derived_sizes
from stoutflow.features.flow.context import compute_flow_features
from stoutflow.features.flow.prevalence import NetworkPrevalence
from stoutflow.features.flow.registry import (
    CONVERSATION,
    FEATURES,
    INTRINSIC,
    SIZES,
    format_feature,
)
from stoutflow.files.stored import require
from stoutflow.flows.schema import LABEL
from stoutflow.formatting import format_truncated_list
from stoutflow.learn.detector import Detector, strongest
from stoutflow.learn.portable.encoding import Encoding
from stoutflow.learn.portable.scorers import Scorer
from stoutflow.learn.trees import Floats

FLOW_FEATURES = (*SIZES, *INTRINSIC, *CONVERSATION)
NOT_FOR_FLOWS = (
    "this model was trained on a table's own columns and cannot judge flows: give it a table"
    " with those columns, or train a model on flows"
)
_NAMES_SHOWN = 12
# Over UDP, time servers and peer-to-peer programs alone would use up the false positives.
RARE_OUTBOUND = (pl.col("from_local") * pl.col("tcp") > 0) & (
    pl.sum_horizontal("to_local", "to_group", "many_clients", "near_servers") == 0
)


def flow_columns(features: pl.DataFrame, names: Sequence[str] = FLOW_FEATURES) -> pl.DataFrame:
    """What a classifier reads of described flows: sizes and rates span nine orders of magnitude."""
    return add_derived_sizes(features).select(pl.col(names).cast(pl.Float64).arcsinh())


def truth_of(malicious: pl.Series, families: pl.Series | None) -> pl.DataFrame:
    """`label` and `family`, as the flow table has them."""
    attack = pl.lit(malicious)
    label = pl.when(attack).then(pl.lit("malicious")).when(~attack).then(pl.lit("benign"))
    family = pl.lit(families).cast(pl.String).fill_null("malicious")
    return pl.select(label=label.cast(LABEL), family=pl.when(attack).then(family))


def verdicts(probability: Floats, threshold: float) -> pl.DataFrame:
    """Stretches the two sides of the threshold, so that it lies at a `score` of 0.5."""
    flagged, tiny = probability > threshold, np.finfo(float).tiny
    below = 0.5 * np.minimum(probability, threshold) / max(threshold, tiny)
    above = 0.5 + 0.5 * (probability - threshold) / max(1 - threshold, tiny)
    score = np.where(flagged, above.clip(np.nextafter(0.5, 1), 1), below)
    return pl.DataFrame({"score": score, "malicious": flagged, "proven": np.zeros_like(flagged)})


class Classifier(Detector):
    encoding: Encoding
    scorer: Scorer
    threshold: Annotated[float, Field(ge=0, le=1)]  # flags above this

    def _check(self) -> None:
        require(self.encoding.width == self.scorer.width, "the columns are not the scorer's")

    @property
    def reads(self) -> tuple[str, ...]:
        names = [*self.encoding.numbers, *(name for name, _ in self.encoding.categories)]
        return tuple(dict.fromkeys(names))

    def decide(self, features: pl.DataFrame) -> pl.DataFrame:
        return verdicts(self.encoding.apply(self.scorer.probability, features), self.threshold)


class FlowClassifier(Classifier):
    kind: Literal["flow-classifier"] = "flow-classifier"
    benign_only: bool = False
    rare_outbound: bool = False  # it judges only TCP to outside servers that few hosts use
    usual: dict[str, float] = {}  # noqa: RUF012  (benign medians of `flow_columns`, for reasons)

    def _check(self) -> None:
        super()._check()
        require(set(self.reads) <= set(FEATURES), "the features are unknown")
        require(not self.usual or set(self.usual) == set(self.reads), "the medians do not fit")

    def describe(self, flows: pl.DataFrame, crowd: NetworkPrevalence) -> pl.DataFrame:
        return compute_flow_features(
            flows, crowd, (*self.reads, *["many_clients"] * self.rare_outbound)
        )

    def probability(self, features: pl.DataFrame) -> Floats:
        scores = self.encoding.apply(self.scorer.probability, flow_columns(features, self.reads))
        return (
            scores * features.select(RARE_OUTBOUND)[:, 0].to_numpy()
            if self.rare_outbound
            else scores
        )

    def decide(self, features: pl.DataFrame) -> pl.DataFrame:
        return verdicts(self.probability(features), self.threshold)

    def reasons(self, features: pl.DataFrame) -> pl.Series:
        """The features that lower the score most when given their usual value."""
        if not self.usual:  # format 1
            words = "unlike the benign" if self.benign_only else "resembles the malicious"
            return pl.repeat(f"{words} training flows", features.height, eager=True)
        columns = flow_columns(features, self.reads)
        scores = [
            self.encoding.apply(
                self.scorer.probability, columns.with_columns(pl.lit(self.usual[name]).alias(name))
            )
            for name in self.reads
        ]
        values = add_derived_sizes(features).select(self.reads).cast(pl.Float64).to_numpy()
        return strongest(-np.array(scores).T, self.reads, values, format_feature)


class TableClassifier(Classifier):
    """`decide` takes a table's features, once `check` has passed them."""

    kind: Literal["table-classifier"] = "table-classifier"
    label: str | None = None  # the label column, if the user named one
    family: str | None = None  # and the one that names the attacks
    learnt: list[str] = []  # noqa: RUF012  (the attack types that it was fitted on)

    def describe(self, flows: pl.DataFrame, crowd: NetworkPrevalence) -> pl.DataFrame:
        raise InputError(NOT_FOR_FLOWS)

    def check(self, features: pl.DataFrame, name: str) -> None:
        if missing := [column for column in self.reads if column not in features]:
            raise InputError(f"{name}: lacks columns that the model reads: {listed(missing)}")
        numbers = features.select(self.encoding.numbers)
        if text := [c.name for c in numbers if c.dtype == pl.String and c.count()]:
            raise InputError(f"{name}: has text where the model reads numbers: {listed(text)}")


def listed(names: list[str]) -> str:
    return format_truncated_list(names, _NAMES_SHOWN)
