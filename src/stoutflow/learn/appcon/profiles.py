"""Application profiles: the ranges that each one's flows keep to, their file, and their gate."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
import polars as pl
from pydantic import Field, PositiveInt, StringConstraints

from stoutflow.features.flow.basic import APPCON_SIZES, add_derived_sizes, select_raw_sizes
from stoutflow.files.stored import StoredModel, load_stored, require

Use = Literal["active", "passive"]
# As the flow table spells it: a typed "UDP" would otherwise admit nothing.
ProtocolName = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]
# Keep-alives and presence updates take a few kB a minute; a page, a file or a call takes far more.
ACTIVE_BYTES_A_MINUTE = 100_000


class Recording(NamedTuple):
    """Flows of one application. Without `use`, they are split by activity."""

    application: str
    use: Use | None
    flows: pl.DataFrame


class Envelope(StoredModel):
    """The protocols, and the least and greatest of each size, in one use of one application."""

    application: str = Field(min_length=1)
    use: Use
    flows: PositiveInt
    protocols: list[ProtocolName] = Field(min_length=1)
    ranges: dict[str, tuple[float, float]]

    def _check(self) -> None:
        require(
            set(self.ranges) == set(APPCON_SIZES),
            f"the ranges must be those of {', '.join(APPCON_SIZES)}",
        )
        require(all(low <= high for low, high in self.ranges.values()), "a range is reversed")

    def breaches(self) -> Iterator[tuple[str, pl.Expr]]:
        """Each way to lie outside, in words and as a test of features with DERIVED."""
        yield "another protocol", ~pl.col("proto").is_in(self.protocols).fill_null(False)
        for name in APPCON_SIZES:
            (low, high), words = self.ranges[name], name.replace("_", " ")
            yield f"{words} below {low:,.6g}", pl.col(name) < low
            yield f"{words} above {high:,.6g}", pl.col(name) > high


class Profiles(StoredModel):
    format: Literal["stoutflow-profiles"] = "stoutflow-profiles"
    version: Literal[1] = 1
    envelopes: list[Envelope] = Field(min_length=1)

    @property
    def applications(self) -> list[str]:
        return sorted({envelope.application for envelope in self.envelopes})


def load_profiles(path: str | Path) -> Profiles:
    return load_stored(Profiles, Path(path), "profiles")


def learn_profiles(recordings: Iterable[Recording], trim: float = 0.0) -> Profiles:
    """An envelope for each use of each application that has any flows.

    Each range leaves out the share `trim` of the flows at either end.
    """
    uses = pl.concat(map(_by_use, recordings)).group_by("application", "use")
    summary = uses.agg(
        flows=pl.len(),
        protocols=pl.col("proto").unique().sort(),
        ranges=pl.struct(
            pl.concat_list(
                pl.col(name).quantile(trim, "lower"), pl.col(name).quantile(1 - trim, "higher")
            )
            for name in APPCON_SIZES
        ),
    )
    return Profiles.model_validate({"envelopes": summary.sort("application", "use").to_dicts()})


def _by_use(recording: Recording) -> pl.DataFrame:
    minute = pl.col("start").dt.truncate("1m")
    sizes = add_derived_sizes(
        recording.flows.select("src_ip", "proto", minute, *select_raw_sizes())
    )
    busy = pl.col("bytes").sum().over("src_ip", "start") >= ACTIVE_BYTES_A_MINUTE
    by_activity = pl.when(busy).then(pl.lit("active")).otherwise(pl.lit("passive"))
    use = pl.lit(recording.use) if recording.use else by_activity
    return sizes.select("proto", *APPCON_SIZES, application=pl.lit(recording.application), use=use)


def admits(profiles: Profiles, application: str | None = None) -> pl.Expr:
    """Whether a flow lies inside an envelope of this application, or with None of any.

    It reads features that include DERIVED.
    """
    return pl.any_horizontal(
        ~pl.any_horizontal(test for _, test in envelope.breaches())
        for envelope in profiles.envelopes
        if application in (None, envelope.application)
    )


def nonconformities(profiles: Profiles, features: pl.DataFrame) -> pl.Series:
    """Why each flow misses the envelope that it breaches in fewest ways; null if it conforms."""
    phrases: list[str | None] = [None]
    fewest, phrase = np.full(features.height, np.inf), np.zeros(features.height, np.int64)
    for envelope in profiles.envelopes:
        tests = dict(envelope.breaches())
        breached = features.select(**tests).to_numpy()
        count = breached.sum(axis=1)
        phrase = np.where(count < fewest, len(phrases) + breached.argmax(axis=1), phrase)
        fewest = np.minimum(fewest, count)
        nearest = f"fits no profile; nearest is {envelope.application} ({envelope.use})"
        phrases += [f"{nearest}: {words}" for words in tests]
    return pl.Series(phrases, dtype=pl.String).gather(np.where(fewest > 0, phrase, 0))
