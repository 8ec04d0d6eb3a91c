"""A synthetic log with two infections, and functions that read the outputs of `watch`."""

import json
import sqlite3
import time
from contextlib import closing, suppress

from traffic import HOUR, UNANSWERED, beats, flow, office

HEADER = (
    "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,SrcPkts,DstPkts,SrcBytes,DstBytes\n"
)
ROWS = [
    *office(12),
    *(flow(at, port=4444) for at in beats(130)),
    *(flow(2 * HOUR + n, "10.0.0.7", f"10.0.1.{n}", 445, **UNANSWERED) for n in range(200)),
]


def format_row(row):
    state = "FSPA_FSPA" if row["dst_bytes"] else "S_"
    return (
        "{time:.6f},{duration:.6f},tcp,{src_ip},{src_port},->,{dst_ip},{dst_port},{state},"
        "{src_packets},{dst_packets},{src_bytes},{dst_bytes}\n"
    ).format(**row, time=row["start"].timestamp(), state=state)


LINES = sorted(map(format_row, ROWS))


def wait_until(predicate, timeout_seconds=90):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def events(path, kind="alert"):
    lines = path.read_text().splitlines() if path.exists() else []
    return [event for event in map(json.loads, lines) if event["event_type"] == kind]


def read_alert_ids(path):
    return [(event["stoutflow"]["id"], event["stoutflow"]["revision"]) for event in events(path)]


def read_counters(state):
    with (
        suppress(sqlite3.OperationalError),
        closing(sqlite3.connect(f"file:{state}/state.db?mode=ro", uri=True)) as database,
    ):
        for (text,) in database.execute("SELECT value FROM settings WHERE key = 'manifest'"):
            return json.loads(text)["counts"]
    return {}
