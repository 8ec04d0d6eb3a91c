"""The bookkeeping of `watch` and of the alerts, which the database holds as one JSON document."""

import time
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, NonNegativeInt

from stoutflow.files.stored import StoredModel, load_stored
from stoutflow.read.checkpoints import Checkpoint

# Only a plain name, so that a state cannot point outside its directory.
SpoolName = Annotated[str, Field(pattern=r"^part-\d+\.(parquet|jsonl)$")]


class _MutableModel(StoredModel):
    model_config = ConfigDict(frozen=False, serialize_by_alias=True, validate_by_name=True)


class Spool(_MutableModel):
    """A file of lines that have not reached an output yet."""

    file: SpoolName
    output: Literal["alerts", "flows"]
    size: NonNegativeInt
    at: NonNegativeInt  # their offset in an output file


class OpenAlert(_MutableModel):
    id: str
    host: str
    signal: str
    keys: list[str] = Field(default_factory=list)  # by which a later finding is matched to it
    score: float = 0.0  # when it last alerted
    revision: int = 0
    last_seen: float = 0.0


class Clock(_MutableModel):
    """Event time, in seconds."""

    now: float | None = None
    recent: list[float] = Field(default_factory=list)  # the ends of the last few records
    scanned: float | None = None  # `now` at the last scan
    unscanned: NonNegativeInt = 0  # records since then
    opened: bool = False  # whether the feed's initial backlog has been scanned


class Manifest(_MutableModel):
    model_config = ConfigDict(extra="ignore")

    created: float  # by the wall clock
    next_file: NonNegativeInt = 0
    clock: Clock = Field(default_factory=Clock)
    checkpoints: list[Checkpoint] = Field(default_factory=list, alias="marks")
    unwritten: list[SpoolName] = Field(default_factory=list)  # records that --flows still awaits
    since: tuple[str, float] | None = None  # --since as it was given, and what it meant then
    alerts: list[OpenAlert] = Field(default_factory=list)
    outbox: list[Spool] = Field(default_factory=list)
    templates: dict[str, object] | None = None  # of NetFlow exporters
    counts: dict[str, int] = Field(default_factory=dict)

    def list_spools(self) -> set[str]:
        return {*self.unwritten, *(spool.file for spool in self.outbox)}


class _Segment(_MutableModel):
    file: SpoolName
    rows: NonNegativeInt
    last_end: float


class Format1(Manifest):
    model_config = ConfigDict(extra="forbid")

    format: Literal["stoutflow-state"] = "stoutflow-state"
    version: Literal[1] = 1
    segments: list[_Segment] = Field(default_factory=list)
    history: SpoolName | None = None
    names: SpoolName | None = None
    new_names: list[SpoolName] = Field(default_factory=list)


def parse_manifest(text: str | None) -> Manifest:
    return Manifest.model_validate_json(text) if text else Manifest(created=time.time())


def read_format_1(path: Path) -> tuple[Format1, Manifest]:
    old = load_stored(Format1, path, "state")
    return old, Manifest(**{name: getattr(old, name) for name in Manifest.model_fields})
