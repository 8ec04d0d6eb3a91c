"""The CTU-13 scenarios under a folder (Garcia, Grill, Stiborek and Zunino, 2014)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from stoutflow.errors import InputError
from stoutflow.files.inputs import Input, expand_inputs
from stoutflow.files.streams import open_stream
from stoutflow.flows.join import join_records
from stoutflow.flows.ledger import Ledger
from stoutflow.formatting import format_count
from stoutflow.progress import Progress, no_progress
from stoutflow.read.options import ReadOptions
from stoutflow.read.reader import read_records
from stoutflow.read.text import peek_head_text

# Labels name the capture, as in "flow=From-Botnet-V47-UDP-DNS": V42 to V54 are scenarios 1 to 13.
_BOT_LABEL = r"From-Botnet-V(4[2-9]|5[0-4])\b"
_FIRST_CAPTURE = 42
_HEADER_LINES = 10  # room for a title above the header


@dataclass(frozen=True)
class Scenario:
    """One file's flows, with what its labels say."""

    number: int
    path: Path
    flows: pl.DataFrame
    bots: frozenset[str]
    caveats: tuple[str, ...]  # why results on it may not compare with published ones


def scenarios(
    folder: Path, passed_over: list[str], progress: Progress = no_progress
) -> Iterator[Scenario]:
    """Each scenario file in turn, found by content. Raises InputError if there is none.

    `passed_over` gets a line for each labelled Argus file that cannot be used, and for each file
    that cannot be opened. Other files, such as captures and samples, are not read past their head.
    """
    found = False
    for item in expand_inputs([folder]):
        try:
            if not item.path or not _is_labelled_argus(item):
                continue
            scenario = _load(item.path, progress)
        except InputError as error:
            passed_over.append(str(error))
            continue
        found = True
        yield scenario
    if not found:
        cause = passed_over[0] if passed_over else "it needs the labelled .binetflow files"
        raise InputError(f"no usable CTU-13 scenario under {folder}: {cause}")


def _is_labelled_argus(item: Input) -> bool:
    with open_stream(item) as stream:
        head = re.sub(r"[ _-]", "", peek_head_text(stream).lower())
    return any(
        all(name in line for name in ("srcaddr", "starttime", "label"))
        for line in head.splitlines()[:_HEADER_LINES]
    )


def _load(path: Path, progress: Progress) -> Scenario:
    ledger = Ledger()
    options = ReadOptions(progress=lambda stage, *counts: progress(f"{stage} {path.name}", *counts))
    records = read_records([path], ledger, options)
    # The label's "From" is the record's source, so bots are named before any flow is turned round.
    from_bots = (
        records.filter(pl.col("label") == "malicious")
        .select("src_ip", capture=pl.col("family").str.extract(_BOT_LABEL).cast(pl.Int64))
        .drop_nulls()
    )
    captures = from_bots["capture"].unique().to_list()
    if not captures:
        raise InputError(f"{path}: no flow is labelled as from a bot of CTU-13")
    if len(captures) > 1:
        raise InputError(f"{path}: mixes {len(captures)} scenarios; give each its own file")
    caveats = list(ledger.warnings)
    if damaged := sum(entry.count for entry in ledger.reasons.values() if entry.damaged):
        caveats.append(f"Skipped {format_count(damaged, 'damaged record')}.")
    if not records["label"].has_nulls():
        caveats.append(
            "This file has none of the scenario's background flows, so its figures do not compare "
            "with the published ones."
        )
    number = captures[0] - _FIRST_CAPTURE + 1
    bots = frozenset(from_bots["src_ip"].unique())
    return Scenario(number, path, join_records(records), bots, tuple(caveats))
