"""Obfuscated copies of captures, with each copied flow traced to its original."""

import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl

from stoutflow.evade.packets import obfuscate_capture
from stoutflow.evade.techniques import TECHNIQUES
from stoutflow.features.asnm import Recording


class Copy(NamedTuple):
    technique: str
    recording: Recording  # its files are gone once the next copy is asked for
    origin: pl.Series  # for each of its flows, a row of the flows that were asked about, or null


def obfuscated_copies(
    original: Recording, flows: pl.DataFrame, seed: int, purpose: str
) -> Iterator[Copy]:
    """The captures under each technique. `flows` are those of `original` that matter.

    Each `purpose` has its own chances, so that an audit never meets the copies that were learnt.
    """
    asked = original.find_row_indices(flows)
    place = pl.Series(dtype=pl.UInt32).clear(original.flows.height)
    place = place.scatter(asked, pl.int_range(len(asked), dtype=pl.UInt32, eager=True))
    for name, conditions in TECHNIQUES.items():
        with tempfile.TemporaryDirectory(prefix="stoutflow-") as folder:
            files = [Path(folder, f"{number}.pcapng") for number in range(len(original.files))]
            for source, target in zip(original.files, files, strict=True):
                luck = zlib.crc32(f"{purpose} {seed} {name} {target.name}".encode())
                obfuscate_capture(source, target, conditions, luck)
            copy = Recording(files)
            yield Copy(name, copy, place.gather(origins(copy.flows, original.flows)))


def origins(copies: pl.DataFrame, originals: pl.DataFrame) -> pl.Series:
    """The row of `originals` that each copy came from. Both are in time order.

    Where ports were used again, the n-th copy is of the n-th original, however late it is. If a
    delay has split or merged flows, a copy is of the last original to start before it.
    """
    copied, known = _turns(copies), _turns(originals).with_row_index("row")
    by_turn = copied.join(known, on=("key", "turn", "turns"), how="left", maintain_order="left")
    by_time = (
        copied.join_asof(known, on="start", by="key", strategy=way, check_sortedness=False)["row"]
        for way in ("backward", "forward")
    )
    return pl.select(pl.coalesce(by_turn["row"], *by_time)).to_series()


def _turns(flows: pl.DataFrame) -> pl.DataFrame:
    src, dst = (
        pl.format("{} {}", f"{end}_ip", pl.col(f"{end}_port").fill_null(0))
        for end in ("src", "dst")
    )
    key = pl.format("{} {} {}", "proto", pl.min_horizontal(src, dst), pl.max_horizontal(src, dst))
    return flows.select("start", key=key).with_columns(
        turn=pl.int_range(pl.len()).over("key"), turns=pl.len().over("key")
    )
