"""NSL-KDD (Tavallaee et al., 2009) and KDD Cup 1999, which have the same columns."""

import re
from collections.abc import Sequence

import polars as pl

from stoutflow.read.tables.generic import detect_metadata_leak
from stoutflow.read.tables.labels import classify_labels
from stoutflow.read.tables.table import Layout, normalize_table_column

_FEATURES = (
    "duration", "protocol_type", "service", "flag", "src_bytes", "dst_bytes", "land",
    "wrong_fragment", "urgent", "hot", "num_failed_logins", "logged_in", "num_compromised",
    "root_shell", "su_attempted", "num_root", "num_file_creations", "num_shells",
    "num_access_files", "num_outbound_cmds", "is_host_login", "is_guest_login", "count",
    "srv_count", "serror_rate", "srv_serror_rate", "rerror_rate", "srv_rerror_rate",
    "same_srv_rate", "diff_srv_rate", "srv_diff_host_rate", "dst_host_count", "dst_host_srv_count",
    "dst_host_same_srv_rate", "dst_host_diff_srv_rate", "dst_host_same_src_port_rate",
    "dst_host_srv_diff_host_rate", "dst_host_serror_rate", "dst_host_srv_serror_rate",
    "dst_host_rerror_rate", "dst_host_srv_rerror_rate",
)  # fmt: skip
_STATES = {"OTH", "REJ", "RSTO", "RSTOS0", "RSTR", "S0", "S1", "S2", "S3", "SF", "SH"}


def _infer_header(cells: Sequence[str]) -> Sequence[str] | None:
    names = (*_FEATURES, "class", "difficulty")
    if not len(_FEATURES) <= len(cells) <= len(names):
        return None
    matches = cells[1].lower() in ("tcp", "udp", "icmp") and cells[3].upper() in _STATES
    return names[: len(cells)] if matches else None


def _detect_leak(column: pl.Series) -> str | None:
    """Detect the difficulty column under any name: the count of 21 learners that were correct."""
    if column.name in _FEATURES:
        return None
    counts = column.cast(pl.Float64, strict=False)
    if counts.is_in(list(map(float, range(22)))).all() and (counts > 10).any():
        return "leaks in NSL-KDD"
    return detect_metadata_leak(column)


NSL_KDD = Layout(
    name="NSL-KDD",
    matches_header=lambda names: {"protocol_type", "dst_host_srv_count", "srv_count"} <= set(names),
    labels=("class", "label", "labels", "attack", "attack_type", "outcome"),
    classify=classify_labels,
    leaks=re.compile(r"difficulty.*|level|last_flag|success_pred").fullmatch,
    detect_leak=_detect_leak,
    rename=normalize_table_column,
    text_columns=("protocol_type", "service", "flag"),
    infer_header=_infer_header,
)
