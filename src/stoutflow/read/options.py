"""The options that every command that reads flows has."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.ledger import Ledger, ReadContext
from stoutflow.flows.times import parse_timestamp
from stoutflow.progress import Progress, no_progress

Inputs = str | Path | Sequence[str | Path] | pl.DataFrame


@dataclass(frozen=True)
class ReadOptions:
    local: Sequence[str] = ()
    since: str | datetime | None = None
    until: str | datetime | None = None
    tz: str | None = None
    progress: Progress = no_progress
    names: bool = False  # whether to read events and MAC observations
    asn: str | Path | None = None  # a MaxMind DB file of the addresses' owners
    cluster: str | None = None  # a Dask scheduler's address, or "local"
    columns: Mapping[str, str] = field(default_factory=dict)  # the configuration's [columns]
    traced: bool = False  # whether the flows of a frame get ROW_INDICES
    zones: Sequence[tuple[str, Path]] = ()  # a zone's name, and a path under which its inputs are
    dropped_columns: Sequence[str] = ()  # record columns that the caller does not need

    def get_flow_options(self) -> dict[str, object]:
        """Return the options that do not apply to a table of features."""
        return {"since": self.since, "until": self.until, "cluster": self.cluster}

    def get_time_bounds(self) -> tuple[float, float]:
        """Return --since and --until in seconds. An absent bound is infinite."""
        since, until = (
            default if value is None else parse_timestamp(value, self.tz).timestamp()
            for value, default in ((self.since, -math.inf), (self.until, math.inf))
        )
        if since >= until:
            raise InputError("--since must be earlier than --until")
        return since, until

    def create_context(
        self, name: str, ledger: Ledger, modified: float | None = None
    ) -> ReadContext:
        needs_labels = "label" not in self.dropped_columns
        return ReadContext(name, ledger, self.tz, needs_labels, self.columns, self.names, modified)

    def get_zone(self, path: Path | None) -> str | None:
        """Return the zone of the longest --zone path that contains `path`."""
        if not (self.zones and path):
            return None
        matches = (
            (len(root.resolve().parts), name)
            for name, root in self.zones
            if path.resolve().is_relative_to(root.resolve())
            or path.absolute().is_relative_to(root.absolute())
        )
        return max(matches, default=(0, None))[1]


def list_input_names(inputs: Inputs) -> Sequence[str | Path]:
    """A frame has no names."""
    if isinstance(inputs, pl.DataFrame):
        return ()
    return [inputs] if isinstance(inputs, str | Path) else inputs
