"""Labelled TCP connections as the protocol needs them, and folds that keep copies together."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from sklearn.model_selection import StratifiedKFold

from stoutflow.errors import InputError
from stoutflow.evade.packets import obfuscate_capture
from stoutflow.evade.techniques import TECHNIQUES
from stoutflow.features.asnm import FEATURES, connections
from stoutflow.formatting import format_count
from stoutflow.learn.trees import Floats
from stoutflow.progress import Progress
from stoutflow.read.tables import read_table
from stoutflow.read.tables.asnm import DIRECT, OBFUSCATED, is_leaking_column

Mask = NDArray[np.bool_]
Rows = NDArray[np.intp]
SEED = 0
FEWEST = 10  # connections of each kind: two for each of five folds


@dataclass(frozen=True)
class Corpus:
    """`facts` has `malicious`, `obfuscated`, `instance` (a to q, or null), `service`, and
    `connection`, a number that all copies of one connection share."""

    title: str
    features: pl.DataFrame
    facts: pl.DataFrame
    notes: tuple[str, ...] = ()
    published: bool = False  # whether the paper's figures are of these data

    def __post_init__(self) -> None:
        kinds = {
            "legitimate connection": ~self.malicious & ~self.obfuscated,
            "direct attack": self.malicious & ~self.obfuscated,
            "obfuscated attack": self.malicious & self.obfuscated,
        }
        for kind, rows in kinds.items():
            if (count := self.facts["connection"].filter(rows).n_unique()) < FEWEST:
                raise InputError(
                    f"{self.title}: {format_count(count, kind)}, and {FEWEST} are needed"
                )

    @cached_property
    def values(self) -> Floats:
        """On a signed logarithmic scale: columns span 40 orders of magnitude. Missing is 0."""
        values = self.features.cast(pl.Float64).to_numpy(order="c")
        return np.asarray(np.arcsinh(np.nan_to_num(values)))

    @cached_property
    def malicious(self) -> Mask:
        return self.facts["malicious"].to_numpy()

    @cached_property
    def obfuscated(self) -> Mask:
        return self.facts["obfuscated"].to_numpy()

    def where(self, column: str, values: Any) -> Mask:
        return self.facts[column].is_in(list(values)).fill_null(False).to_numpy()

    def folds(self, rows: Rows, count: int) -> Iterator[tuple[Rows, Rows]]:
        """Places within `rows` to train and to test on: whole connections, stratified by kind."""
        connections = self.facts["connection"].to_numpy()[rows]
        _, first, member = np.unique(connections, return_index=True, return_inverse=True)
        kinds = (self.malicious * (1 + self.obfuscated))[rows][first]
        for _, tested in StratifiedKFold(count, shuffle=True, random_state=SEED).split(
            first, kinds
        ):
            test = np.isin(member, tested)
            yield np.flatnonzero(~test), np.flatnonzero(test)


def from_table(path: Path) -> Corpus:
    """ASNM-NPBO or ASNM-TUN, told apart by their label columns."""
    table = read_table(path)
    if not table.classes.is_in([DIRECT, OBFUSCATED]).any():
        raise InputError(f"{path}: its labels do not tell direct attacks from obfuscated ones")
    npbo, tunnels = "label_poly_o" in table.aside, "label_poly_s" in table.aside
    absent = pl.Series(dtype=pl.String).clear(len(table.classes))
    letter = table.aside.get_column("label_poly_o", default=absent).str.extract(
        rf"(?:^|_)\(?([{''.join(TECHNIQUES)}])\)?$"
    )
    service = table.aside.get_column("label_poly", default=absent).str.extract(r"^\d_(.+)")
    obfuscated = table.classes == OBFUSCATED
    facts = pl.DataFrame(
        {
            "malicious": table.malicious,
            "obfuscated": obfuscated,
            "instance": letter.zip_with(obfuscated, absent),
            "service": service.fill_null("unknown"),
            "connection": table.features.hash_rows().rank("dense"),  # repeated rows are copies
        }
    )
    notes = [
        f"Dropped as leaks: {', '.join(table.dropped) or 'nothing'}.",
        *table.ledger.warnings,
        *(
            f"Skipped {format_count(s.count, 'row')}: {why}."
            for why, s in table.ledger.reasons.items()
        ),
        "Data and labels: ASNM, Homoliak et al., Brno University of Technology.",
    ]
    if tunnels:
        notes.insert(0, "Not the paper's data: here attacks are obfuscated by HTTP(S) tunnels.")
    name = "ASNM-NPBO" if npbo else "ASNM-TUN" if tunnels else "ASNM"
    facts, features = _in_file_order(facts), table.features
    return Corpus(f"{name} ({path.name})", features, facts, tuple(notes), published=npbo)


def _in_file_order(facts: pl.DataFrame) -> pl.DataFrame:
    """Each connection numbered by its first row, as hashes change between versions of Polars."""
    return facts.with_row_index().with_columns(connection=pl.min("index").over("connection"))


# Of the 17, for both classes alike. 120 connections then give each instance the paper's 28 or so.
COPIES = 4
_NAMES = [name for name in FEATURES if not is_leaking_column(name)]
_ENDS = [pl.format("{} {}", f"{end}_ip", f"{end}_port") for end in ("src", "dst")]
# Obfuscation keeps addresses and ports, but may change which end looks like the client.
_KEY = pl.concat_list(_ENDS).list.sort().list.join(" ")


def from_captures(captures: Sequence[Path], progress: Progress) -> Corpus:
    """The application with the most TCP connections plays the attacker."""
    faults: list[str] = []
    recorded = dict(_recorded(captures, faults))
    if not recorded:
        raise InputError(f"no TCP connection in the application captures. {' '.join(faults[:1])}")
    originals = (
        pl.concat(
            rows.select("key", "dst_port", application=pl.lit(_application(path)))
            for path, rows in recorded.items()
        )
        .unique("key", keep="first")
        .sort("key")
    )
    rows = pl.concat([*recorded.values(), *_obfuscated(list(recorded), progress)])
    attacker = originals["application"].mode().sort()[0]
    rng = np.random.default_rng(SEED)
    drawn = rng.permuted(np.tile(list(TECHNIQUES), (originals.height, 1)), axis=1)[:, :COPIES]
    known = originals.select(
        "key",
        malicious=pl.col("application") == attacker,
        service=pl.when(pl.len().over("dst_port") >= FEWEST)
        .then(pl.format("Port {}", "dst_port"))
        .otherwise(pl.lit("Rarer ports")),
        drawn=pl.Series(drawn.tolist()),
    )
    rows = (
        rows.join(known.with_row_index("connection"), on="key", maintain_order="left")
        .with_columns(obfuscated=pl.col("instance").is_not_null())
        .filter(~pl.col("obfuscated") | pl.col("drawn").list.contains(pl.col("instance")))
    )
    notes = (
        f"Not the paper's data, and no attack is in it: {attacker!r}, the application with the most"
        f" TCP connections in {format_count(len(recorded), 'capture')}, stands in for the"
        " attack class.",
        f"Each connection has {COPIES} obfuscated copies, drawn from the 17 and simulated offline.",
        "Connections of one capture are on both sides of a fold, so a classifier may recognise the"
        " recording as well as the application.",
        *faults,
    )
    facts = rows.select("malicious", "obfuscated", "instance", "service", "connection")
    return Corpus(f"Stand-in ({attacker})", rows.select(_NAMES), facts, notes)


def _application(capture: Path) -> str:
    return re.split(r"[-_.\d]", capture.name.lower())[0] or capture.stem


def _recorded(captures: Sequence[Path], faults: list[str]) -> Iterator[tuple[Path, pl.DataFrame]]:
    for capture in captures:
        try:
            rows = _read([capture], None)
        except InputError as error:
            faults.append(f"Passed over {error}")
        else:
            if rows.height:
                yield capture, rows


def _obfuscated(captures: Sequence[Path], progress: Progress) -> Iterator[pl.DataFrame]:
    """All the captures under each obfuscation in turn, read together, which is far quicker."""
    for done, (instance, conditions) in enumerate(TECHNIQUES.items()):
        progress("obfuscating captures", done, len(TECHNIQUES))
        with TemporaryDirectory() as folder:
            copies = [Path(folder, f"{place}.pcap") for place in range(len(captures))]
            for place, (capture, copy) in enumerate(zip(captures, copies, strict=True)):
                obfuscate_capture(capture, copy, conditions, done * len(captures) + place)
            yield _read(copies, instance)


def _read(captures: Sequence[Path], instance: str | None) -> pl.DataFrame:
    found = connections(captures)
    return found.select(*_NAMES, "dst_port", key=_KEY, instance=pl.lit(instance, pl.String))
