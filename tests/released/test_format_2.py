"""A state and a model of format 2 open with all their content.

stored/state-2.tar.xz was written by commit 57a789d on Python 3.14 from the synthetic inputs of the
baselines: `scan history --keep-flows 2d`, then `watch --once` on the office's Zeek and BIND logs,
both with `--alerts`, then two decisions. The model was trained on argus.csv with `--fpr 0.005`.
"""

import json
import lzma
import tarfile
from pathlib import Path

import polars as pl
import pytest
from command import stoutflow
from watching import events, read_counters

INPUTS = Path(__file__).parents[1] / "baselines/inputs"
# By id: the host, signal and status that 57a789d reported.
RELEASED_FINDINGS = {
    "712f0cf493eb9a43": ("10.0.0.6", "dns_tunnel", "malicious"),
    "7ad66610c5b464f8": ("10.0.0.4", "fanout", "new"),
    "19e8c28c064850ab": ("10.0.0.16", "slow", "known"),
    "7f7c32b182d16358": ("10.0.0.3", "beacon", "new"),
    "1f50432d74374dab": ("10.0.0.5", "upload", "harmless"),
}


@pytest.fixture(autouse=True)
def extract_archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(Path(__file__).with_name("stored") / "state-2.tar.xz") as archive:
        archive.extractall()


def scan_state(*options):
    stoutflow("scan", "--state", "state", "--json", "report.json", *options)
    hosts = json.loads(Path("report.json").read_text())["hosts"]
    return {
        finding["id"]: (host["ip"], finding["signal"], finding["status"])
        for host in hosts
        for finding in host["evidence"]
        if finding["score"] >= 0.5
    }


def test_findings_keep_their_ids_and_decisions():
    assert scan_state() == RELEASED_FINDINGS
    decisions = stoutflow("decisions", "--state", "state").stdout
    assert "nightly backup" in decisions and "confirmed" in decisions


def test_sent_alerts_and_checkpointed_rows_are_not_repeated():
    Path("logs").mkdir()
    for name in ("zeek-tsv.log", "bind.log"):
        Path("logs", name).write_bytes(lzma.decompress((INPUTS / f"office/{name}.xz").read_bytes()))
    stoutflow("watch", "logs", "--once", "--state", "state", "--alerts", "alerts.jsonl")
    assert events(Path("alerts.jsonl")) == []
    assert (read_counters("state")["read"], read_counters("state")["alerts"]) == (2364, 5)
    assert scan_state() == RELEASED_FINDINGS


def test_indicators_match_days_whose_flows_have_expired():
    Path("indicators.txt").write_text("patient-example.net\n")
    findings = scan_state("--ioc", "indicators.txt", "--until", "2024-05-15")
    assert {(host, signal) for host, signal, _ in findings.values()} == {("10.0.0.16", "ioc")}


def test_show_counts_the_whole_history_of_a_name():
    with lzma.open(INPUTS / "history/ssl.log.xz", "rt") as log:
        expected_count = sum("patient-example.net" in line for line in log)
    stoutflow("show", "--state", "state", "--peer", "patient-example.net", "--json", "show.json")
    conversations = json.loads(Path("show.json").read_text())["sides"]["as_server"]["conversations"]
    flow_counts = {item["server"]: item["flows"] for item in conversations}
    assert flow_counts["203.0.16.9"] == expected_count


def test_model_gives_the_released_verdicts():
    stoutflow("score", "model.json", INPUTS / "argus.csv.xz", "-o", "scores.csv")
    scores = pl.read_csv("scores.csv")
    assert (scores["malicious"].sum(), scores["proven"].sum()) == (115, 115)
    assert scores["score"].sum() == pytest.approx(158.786927)
