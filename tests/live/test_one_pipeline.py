"""The command line, the API and `watch --once` find the same things, under the same ids."""

import json

import pytest
import typer
from command import stoutflow
from mmdb_writer import MMDBWriter
from netaddr import IPSet
from traffic import HOUR, beats, flow, office
from watching import HEADER, LINES, events, format_row

from stoutflow import scan
from stoutflow.cli import app
from stoutflow.report.json import as_json

DURATION = 63 * HOUR
# A server that is new on the third day.
NEW_SERVER_ROWS = [
    flow(at, "10.0.0.6", "192.0.2.6", 5555) for at in beats(170, DURATION, begin=50 * HOUR)
]
MULTI_DAY_ROWS = [*office(12, DURATION), *NEW_SERVER_ROWS]


@pytest.mark.parametrize(
    "lines", [LINES, sorted(map(format_row, MULTI_DAY_ROWS))], ids=["hours", "days"]
)
def test_command_api_and_watch_agree(watch, tmp_path, lines):
    log, listed = tmp_path / "log.csv", tmp_path / "listed.txt"
    log.write_text(HEADER + "".join(lines))
    listed.write_text("192.0.2.6\n203.0.113.9\n")

    def build_arguments(name):
        return log, "--ioc", listed, "--json", tmp_path / name, "--alerts", tmp_path / f"{name}.eve"

    def list_finding_ids(hosts):
        return [
            (host["ip"], [(e["id"], e["signal"]) for e in host["evidence"]])
            for host in hosts
            if host["severity"] != "none"
        ]

    stoutflow("scan", *build_arguments("scan"))
    stoutflow("scan", *build_arguments("kept"), "--state", tmp_path / "state")
    watch(*build_arguments("watch"), "--once")
    plain, stored, watched = (
        json.loads((tmp_path / name).read_text())["hosts"] for name in ("scan", "kept", "watch")
    )
    assert plain == as_json(scan(log, ioc=listed))["hosts"]
    assert watched == stored
    assert list_finding_ids(watched) == list_finding_ids(plain)
    serious = {item["id"] for host in plain for item in host["evidence"] if item["score"] >= 0.5}
    assert len(serious) >= 2
    for name in ("scan", "watch"):
        assert {event["stoutflow"]["id"] for event in events(tmp_path / f"{name}.eve")} == serious


def test_watch_has_every_option_of_scan_that_affects_findings():
    commands = typer.main.get_command(app).commands
    actual, expected = (
        {o for p in commands[name].params for o in p.opts} for name in ("scan", "watch")
    )
    assert actual - expected == {"--top", "--html", "--cluster"}


@pytest.mark.parametrize(("option", "named"), [("--names", True), ("--no-names", False)])
def test_watch_shows_owners_and_can_leave_names_out(watch, data, tmp_path, option, named):
    owners = MMDBWriter(ip_version=4)
    owners.insert_network(IPSet(["203.0.113.0/24"]), {"asn": "AS64500", "as_name": "Example"})
    owners.to_db_file(str(tmp_path / "asn"))
    case = data.parent / "cases/two-listed-names"
    arguments = ("--ioc", case / "listed.txt", "--asn", tmp_path / "asn", "--json", tmp_path / "j")
    watch(case / "day2", "--once", option, *arguments)
    report = (tmp_path / "j").read_text()
    assert ("AS64500 Example" in report, "ransom.example" in report) == (True, named)
