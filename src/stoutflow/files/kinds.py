"""Detection of stoutflow's outputs by their first bytes, so that no other file is overwritten."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from stoutflow.errors import InputError
lazy from stoutflow.files.parquet import PARQUET_ERRORS, open_parquet

_HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class OutputKind:
    name: str
    matches: Callable[[Path], bool]


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _match_prefix(name: str, pattern: bytes) -> OutputKind:
    return OutputKind(name, lambda path: re.match(pattern, _read_head(path), re.DOTALL) is not None)


def _read_column_names(path: Path) -> Collection[str]:
    head = _read_head(path)
    try:
        if head.startswith(b"PAR1"):
            return open_parquet(path, str(path)).table.collect_schema().names()
        line = head.partition(b"\n")[0].decode().strip()
        return list(json.loads(line)) if line.startswith("{") else line.split(",")
    except (ValueError, RecursionError, InputError, *PARQUET_ERRORS):
        return ()


def _is_score_table(path: Path) -> bool:
    return {"score", "malicious", "proven"} <= set(_read_column_names(path))


def _is_flow_table(path: Path) -> bool:
    return {"start", "src_ip", "byte_layer"} <= set(
        _read_column_names(path)
    ) and not _is_score_table(path)


def _is_alert_sink(path: Path) -> bool:
    """Other writers may share the file, but a traffic log or a stored document is not a sink."""
    head = _read_head(path)
    if re.search(rb'"event_type": ?"(alert|stats)"|"module": ?"stoutflow"', head):
        return b"\0" not in head
    keys = set(_read_column_names(path)) if head.startswith(b"{") else set()
    excluded_keys = {
        "format",
        "verdict",
        "paper",
        "byte_layer",
        "proven",
        "uid",
        "id.orig_h",
        "id_orig_h",
    }
    return bool(keys) and keys.isdisjoint({*excluded_keys, "src4_addr", "src6_addr"})


JSON_REPORT = _match_prefix("a JSON report of stoutflow's", rb'\s*\{\s*"(verdict|paper)": ?"')
HTML_REPORT = _match_prefix("an HTML report of stoutflow's", rb"<!doctype html>.*<b>stoutflow</b>")
MODEL = _match_prefix("a stoutflow model", rb'\s*\{\s*"format": ?"stoutflow-model"')
PROFILES = _match_prefix("a file of profiles", rb'\s*\{\s*"format": ?"stoutflow-profiles"')
RULES = _match_prefix("a file of exported decisions", rb"# Exported from stoutflow's decisions")
CAPTURE = _match_prefix(
    "a capture", rb"\xa1\xb2(\xc3\xd4|\x3c\x4d)|(\xd4\xc3|\x4d\x3c)\xb2\xa1|\n\r\r\n"
)
FLOW_TABLE = OutputKind("a flow table of stoutflow's", _is_flow_table)
SCORES = OutputKind("a table of scores", _is_score_table)
ALERTS = OutputKind("a file of alerts", _is_alert_sink)
