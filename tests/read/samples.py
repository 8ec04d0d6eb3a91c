"""Synthetic logs in each exporter's layout, and a function that reads them."""

import json

import polars as pl

from stoutflow.flows.encoding import decode_text
from stoutflow.flows.ledger import Ledger
from stoutflow.read.options import ReadOptions
from stoutflow.read.reader import LogReader, ReadStatus

ARGUS_HEADER = (
    "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,TotPkts,TotBytes,SrcBytes,Label\n"
)
ARGUS_ROW = {
    "start": "2024/03/05 10:00:00.250000", "dur": "1.5", "proto": "tcp", "src": "192.0.2.1",
    "sport": "40000", "dir": "   ->", "dst": "198.51.100.1", "dport": "443", "state": "FSPA_FSPA",
    "packets": "9", "bytes": "2500", "src_bytes": "1200", "label": "flow=Background",
}  # fmt: skip
ZEEK_ROW = {
    "ts": 1709632800.25, "uid": "C1", "id.orig_h": "192.0.2.1", "id.orig_p": 40000,
    "id.resp_h": "198.51.100.1", "id.resp_p": 443, "proto": "tcp", "duration": 1.5,
    "orig_bytes": 900, "conn_state": "SF", "history": "ShADadFf", "orig_pkts": 5,
    "orig_ip_bytes": 1200, "resp_pkts": 4, "resp_ip_bytes": 1300,
}  # fmt: skip
NFDUMP_ROW = {
    "first": "2024-03-05T10:00:00.250", "last": "2024-03-05T10:00:01.750", "in_packets": 5,
    "in_bytes": 1200, "proto": 6, "tcp_flags": "...AP.SF", "src_port": 40000, "dst_port": 443,
    "src4_addr": "192.0.2.1", "dst4_addr": "198.51.100.1",
}  # fmt: skip
EVE_ROW = {
    "timestamp": "2024-03-05T12:00:00.000000+0100", "flow_id": 1407376203543761123,
    "event_type": "flow", "src_ip": "192.0.2.1", "src_port": 40000, "dest_ip": "198.51.100.1",
    "dest_port": 443, "proto": "TCP", "tcp": {"tcp_flags_ts": "1b", "tcp_flags_tc": "00"},
    "flow": {
        "pkts_toserver": 5, "pkts_toclient": 4, "bytes_toserver": 1200, "bytes_toclient": 1300,
        "start": "2024-03-05T11:00:00.250000+0100", "end": "2024-03-05T11:00:01.750000+0100",
    },
}  # fmt: skip


def format_argus(*changes):
    return ARGUS_HEADER + "".join(",".join((ARGUS_ROW | c).values()) + "\n" for c in changes)


def format_zeek(*changes, row=ZEEK_ROW):
    rows = "".join("\t".join(map(str, (row | c).values())) + "\n" for c in changes)
    fields = "\t".join(row)
    return f"#separator \\x09\n#fields\t{fields}\n{rows}#close\t2024-03-05-11-00-00\n"


def format_json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def concat_batches(batches, table):
    """Return the decoded rows of `table`, without the columns that say where they were read."""
    frames = [decode_text(batch.rows) for batch in batches if batch.table == table]
    rows = pl.concat(frames) if frames else pl.DataFrame()
    return rows.drop("source", "sensor", "zone", strict=False)


def read_tables(inputs, **options):
    """Return the records, the events and the ledger."""
    reader = LogReader(ReadOptions(names=True, **options), ReadStatus(ledger := Ledger()))
    batches = list(reader.read_inputs(inputs))
    return concat_batches(batches, "records"), concat_batches(batches, "events"), ledger
