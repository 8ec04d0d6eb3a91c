import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from command import refusal, stoutflow
from polars.testing import assert_frame_equal
from traffic import beats, flow, office, table

from stoutflow import read_flows, scan
from stoutflow.demo.network import INFECTED, demo_flows
from stoutflow.report.table import write_table


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "flows.csv"
    write_table([table([*office(12), *(flow(at, port=4444) for at in beats(130))])], path)
    return path


def test_scan_writes_the_fixed_json_fields(log, tmp_path):
    out = tmp_path / "scan.json"
    done = stoutflow("scan", "-", "--json", out, input=log.read_text())
    result = json.loads(out.read_text())
    assert (result["hosts"][0]["ip"], result["hosts"][0]["severity"]) == ("10.0.0.5", "high")
    assert len(result["hosts"]) == 12
    assert result["outside"] == []
    assert (
        result["input"]["read"] == result["input"]["used"] == len(log.read_text().splitlines()) - 1
    )
    assert "203.0.113.9" in done.stdout


def test_an_allow_file_hides_and_counts(log, tmp_path):
    allow = tmp_path / "allow.txt"
    allow.write_text("peer=203.0.113.9 port=4444 # our monitoring\n")
    report = scan(log, allow=allow)
    assert report.hosts[0].score < 0.5
    assert [(rule.reason, rule.count) for rule in report.hidden] == [("our monitoring", 1)]


def test_since_and_until_account_for_every_record(log):
    report = scan(log, since="2024-05-17T11:00", until="2024-05-17T12:00", tz="Europe/Prague")
    starts = pl.read_csv(log)["start"]
    assert report.input.used == starts.str.starts_with("2024-05-17T09").sum()
    assert report.input.read == len(starts)


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_flows_reads_back_what_it_wrote(log, tmp_path, ending):
    stoutflow("flows", log, "-o", tmp_path / f"out.{ending}")
    assert_frame_equal(read_flows(tmp_path / f"out.{ending}"), read_flows(log))


def test_what_cannot_work_gets_one_line(log, tmp_path):
    before = log.read_bytes()
    (tmp_path / "empty").touch()
    assert "empty" in refusal("scan", tmp_path / "empty")
    assert "input" in refusal("flows", log, "-o", log)
    assert "172.16.0.0/12" in refusal("scan", log, "--local", "172.16.0.0/12")
    assert "--since" in refusal("scan", log, "--since", "2030-01-01")
    assert log.read_bytes() == before


def test_the_demo_says_it_is_synthetic_and_finds_its_infections(tmp_path):
    done = stoutflow("demo", "--json", tmp_path / "demo.json")
    hosts = json.loads((tmp_path / "demo.json").read_text())["hosts"]
    assert "Synthetic" in done.stdout
    assert {host["ip"] for host in hosts[: len(INFECTED)]} == set(INFECTED)


def test_the_demo_without_its_infections_has_nothing_high():
    clean = demo_flows().filter(pl.col("label").ne_missing("malicious"))
    assert scan(clean).hosts[0].severity != "high"


def test_help_loads_no_heavy_library():
    code = "import sys, stoutflow.cli; print({'polars', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_question_to_the_state_loads_no_scipy():
    modules = "sys, stoutflow.run.show, stoutflow.report.show_output, stoutflow.report.show_output"
    code = f"import {modules}; print('scipy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_model_on_dns_logs_alone_is_reported_as_unused(tmp_path):
    tests_directory = Path(__file__).parents[1]
    log = tests_directory / "baselines/inputs/office/bind.log.xz"
    model = tests_directory / "learn/stored/model-2.json"
    stoutflow("scan", log, "--model", model, "--json", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["hosts"][0]["evidence"][0]["signal"] == "dns_tunnel"
    assert "The model was not used, because the input has no flows." in report["notes"]
