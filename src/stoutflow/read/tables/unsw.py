"""UNSW-NB15 (Moustafa and Slay, 2015). Raw files get the column names of the official split."""

import re
from collections.abc import Sequence

import polars as pl

from stoutflow.read.columns import RawColumns
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.formats.argus import ARGUS
from stoutflow.read.tables.labels import classify_labels
from stoutflow.read.tables.table import Layout, SizeColumns, normalize_table_column
from stoutflow.read.timestamps import read_times

_RAW_COLUMNS = (
    "srcip", "sport", "dstip", "dsport", "proto", "state", "dur", "sbytes", "dbytes", "sttl",
    "dttl", "sloss", "dloss", "service", "sload", "dload", "spkts", "dpkts", "swin", "dwin",
    "stcpb", "dtcpb", "smeansz", "dmeansz", "trans_depth", "res_bdy_len", "sjit", "djit", "stime",
    "ltime", "sintpkt", "dintpkt", "tcprtt", "synack", "ackdat", "is_sm_ips_ports", "ct_state_ttl",
    "ct_flw_http_mthd", "is_ftp_login", "ct_ftp_cmd", "ct_srv_src", "ct_srv_dst", "ct_dst_ltm",
    "ct_src_ltm", "ct_src_dport_ltm", "ct_dst_sport_ltm", "ct_dst_src_ltm", "attack_cat", "label",
)  # fmt: skip
_OFFICIAL_NAMES = {
    "smeansz": "smean", "dmeansz": "dmean", "res_bdy_len": "response_body_len",
    "sintpkt": "sinpkt", "dintpkt": "dinpkt", "ct_src__ltm": "ct_src_ltm",
}  # fmt: skip
_LEAKS = r"id|index|unnamed.*|srcip|dstip|sport|dsport|[sl]time"
# Argus generated these flows, so its converter handles their states and ports.
_ARGUS_NAMES = {
    "stime": "starttime", "srcip": "srcaddr", "dstip": "dstaddr", "dsport": "dport",
    "spkts": "srcpkts", "dpkts": "dstpkts", "sbytes": "srcbytes", "dbytes": "dstbytes",
}  # fmt: skip
_FLOW_COLUMNS = (*_ARGUS_NAMES, "sport", "proto", "state", "dur")
# In other Argus logs, these names indicate corruption or a link-layer protocol.
_IP_PROTOCOLS = {"3pc": "34", "stp": "118", "isis": "124"}


def _infer_header(cells: Sequence[str]) -> Sequence[str] | None:
    if len(cells) not in (len(_RAW_COLUMNS), len(_RAW_COLUMNS) - 2):
        return None
    has_addresses = all(re.fullmatch(r"\d+(\.\d+){3}", cells[index]) for index in (0, 2))
    has_timestamp = re.match(r"\d{10}", cells[_RAW_COLUMNS.index("stime")])
    return _RAW_COLUMNS[: len(cells)] if has_addresses and has_timestamp else None


def _classify_labels(labels: pl.Series) -> pl.DataFrame:
    """Raw files have an empty category for normal rows, and both "Backdoor" and "Backdoors"."""
    if labels.name == "attack_cat":
        labels = labels.fill_null("Normal").replace("Backdoors", "Backdoor")
    return classify_labels(labels)


def _convert_rows(columns: RawColumns) -> Columns:
    service = columns.get_text("service")
    proto = pl.col("proto").replace(_IP_PROTOCOLS)
    columns.rows = columns.rows.rename(_ARGUS_NAMES).with_columns(proto)
    return ARGUS.convert(columns) | {"byte_layer": pl.lit("ip"), "service": service}


UNSW_NB15 = Layout(
    name="UNSW-NB15",
    matches_header=lambda names: {"sbytes", "ct_srv_src", "ct_dst_ltm"} <= set(names),
    labels=("label", "attack_cat"),
    category="attack_cat",
    classify=_classify_labels,
    leaks=re.compile(_LEAKS).fullmatch,
    rename=lambda name: _OFFICIAL_NAMES.get(key := normalize_table_column(name), key),
    text_columns=("proto", "service", "state"),
    infer_header=_infer_header,
    host="srcip",
    start=lambda cells: read_times(cells, "stime") if cells.has("stime") else None,
    sizes=SizeColumns("dur", "sbytes", "dbytes", "spkts", "dpkts"),
    flows=TextFormat("UNSW-NB15", _convert_rows, columns=_FLOW_COLUMNS),
    optional_columns=("service", "synack"),
)
