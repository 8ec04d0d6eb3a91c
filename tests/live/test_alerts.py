"""Alerts and history across scans, as from cron."""

import json
import shutil
import socket
from dataclasses import replace
from pathlib import Path

import communityid
import pytest
from command import stoutflow
from traffic import HOUR, UNANSWERED, beats, flow, office, table
from watching import events, read_alert_ids, read_counters
from zeek import Logs

from stoutflow import scan
from stoutflow.alerts.eve import alert_event
from stoutflow.alerts.sinks import sink_for
from stoutflow.report.table import write_table
from stoutflow.signals.core.finding import FiveTuple
from stoutflow.state.migration import open_state

DAY = 24 * HOUR


def write_day(tmp_path, number, rows, other_host_count=0):
    path = tmp_path / f"day-{number}.parquet"
    flows = table([*office(other_host_count), *rows])
    write_table([flows.with_columns(flows["start"].dt.offset_by(f"{number}d"))], path)
    return path


def test_community_ids_equal_suricatas(data):
    path = data / "exports/skype/suricata_eve_flow.json"
    expected = {json.loads(line)["community_id"] for line in path.read_text().splitlines()}
    host = next(host for host in scan(path).hosts if host.ip == "192.168.1.34")
    (top,) = scan(table(flow(at) for at in beats(60))).hosts[0].evidence
    for line in path.read_text().splitlines():
        event = json.loads(line)
        if event["src_ip"] == host.ip and event["proto"] in ("TCP", "UDP"):
            ends = host.ip, event["src_port"], event["dest_ip"]
            latest = FiveTuple(*ends, event["proto"].lower(), event["dest_port"])
            actual = json.loads(alert_event(host, replace(top, latest=latest), 1))
            assert actual["community_id"] == event["community_id"]
            expected.discard(actual["community_id"])
    assert len(expected) < 20


def test_cron_alerts_once_and_learns_which_servers_are_new(tmp_path):
    old = [flow(at, port=4444) for at in beats(130)]
    new = [flow(at, "10.0.0.6", "192.0.2.6", 5555) for at in beats(170)]
    options = (
        "--state",
        tmp_path / "state",
        "--alerts",
        tmp_path / "eve",
        "--json",
        tmp_path / "j",
    )
    stoutflow("scan", write_day(tmp_path, 0, old, 12), *options)
    stoutflow("scan", write_day(tmp_path, 3, old + new, 12), *options)
    alerts = [json.loads(line) for line in (tmp_path / "eve").read_text().splitlines()]
    beacons = [event["src_ip"] for event in alerts if event["stoutflow"]["signal"] == "beacon"]
    assert beacons == ["10.0.0.5", "10.0.0.6"]
    hosts = json.loads((tmp_path / "j").read_text())["hosts"]
    assert [h["ip"] for h in hosts for e in h["evidence"] if "new" in e["also"]] == ["10.0.0.6"]


def test_the_stored_state_of_format_1_still_opens_whole(watch, tmp_path):
    shutil.copytree(Path(__file__).parent / "stored/state-1", tmp_path / "state")
    with open_state(tmp_path / "state") as state:
        manifest = state.manifest
        assert [alert.host for alert in manifest.alerts] == ["10.0.0.5"]
        assert sum(file.rows for file in state.list_files("flows")) == manifest.counts["read"]
        (history,) = state.list_files("endpoints")
        assert state.read_table(history.name)["dst_ip"].to_list() == ["203.0.113.9"]
    (tmp_path / "log.csv").write_text("")
    last = tmp_path / "last.json"
    watch(tmp_path / "log.csv", "--once", "--state", tmp_path / "state", "--json", last)
    assert json.loads(last.read_text())["hosts"][0]["severity"] == "high"


def test_watch_of_format_1_resumes_at_its_checkpoints(watch, tmp_path):
    """Version 0.1.0 wrote the state, from the first six hours of these logs."""
    state = shutil.copytree(Path(__file__).parent / "stored/state-1-zeek", tmp_path / "state")
    (alert,) = json.loads((state / "state.json").read_text())["alerts"]
    logs = Logs()
    for at in beats(300, 8 * HOUR):
        logs.tls(at, "quartz-example.net", "203.0.113.9", 4444, ask=at < 700)
    alerts_path, last = tmp_path / "eve", tmp_path / "last.json"
    arguments = ("--state", state, "--alerts", alerts_path, "--json", last)
    watch(logs.write(tmp_path / "logs"), "--once", *arguments)
    report = json.loads(last.read_text())
    assert read_counters(state)["read"] == report["flows"] == len(logs.rows["conn"])
    (item,) = report["hosts"][0]["evidence"]
    assert (item["id"], item["domains"], item["flows"]) == (alert["id"], ["quartz-example.net"], 96)
    assert all(
        id_ == alert["id"] and revision > alert["revision"]
        for id_, revision in read_alert_ids(alerts_path)
    )
    assert not list(state.glob("part-*")) + list(state.glob("*.json"))


def test_truncated_append_is_completed(tmp_path):
    sink = sink_for(str(tmp_path / "eve"))
    sink.path.write_bytes(b"one\ntw")
    for _ in range(2):
        sink.append(b"two\nthree\n", at=4)
    assert sink.path.read_bytes() == b"one\ntwo\nthree\n"


@pytest.mark.parametrize(
    ("content", "at", "expected"),
    [
        (b"one\nelse\ntwo\nthree\n", 4, b"one\nelse\ntwo\nthree\n"),  # shared with another writer
        (b"one\nelse\ntw", 4, b"one\nelse\ntwo\nthree\n"),
        (b"two\nth", 400, b"two\nthree\n"),  # rotated before the first attempt
        (b"cut", 3, b"cut\ntwo\nthree\n"),
        (b"two\nthree\n", 10, b"two\nthree\ntwo\nthree\n"),  # an earlier run's
    ],
)
def test_a_shared_or_rotated_output_gets_each_line_once(tmp_path, content, at, expected):
    sink = sink_for(str(tmp_path / "eve"))
    sink.path.write_bytes(content)
    sink.append(b"two\nthree\n", at)
    assert sink.path.read_bytes() == expected


def test_syslog_over_udp_arrives_or_is_refused():
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        sink = sink_for(f"syslog://127.0.0.1:{server.getsockname()[1]}")
        sink.append(b'{"a": 1}\n')
        assert server.recv(999).endswith(b'stoutflow - - - {"a": 1}')
    with pytest.raises(ConnectionRefusedError):
        sink.append(b"{}\n")


def test_a_second_listed_name_alerts_and_is_a_field(data, tmp_path):
    case = data.parent / "cases/two-listed-names"
    arguments = (
        "--ioc",
        case / "listed.txt",
        "--state",
        tmp_path / "s",
        "--alerts",
        tmp_path / "eve",
    )
    for name in ("day1", "day2"):
        stoutflow("scan", case / name, *arguments)
    alerts = [event["stoutflow"] for event in events(tmp_path / "eve")]
    hits = [a["domains"] or a["peers"] for a in alerts if a["signal"] == "ioc"]
    assert sorted(hits) == [["203.0.113.77"], ["adware.example"], ["ransom.example"]]


def test_sweep_alerts_again_for_another_network_or_after_an_idle_gap(tmp_path):
    sweeps = [(0, 1, 445), (1, 1, 445), (2, 2, 445), (3, 2, 22), (43, 1, 445)]
    alerted = []
    for number, network, port in sweeps:
        rows = [flow(n, dst=f"10.9.{network}.{n}", port=port, **UNANSWERED) for n in range(200)]
        arguments = ("--state", tmp_path / "state", "--alerts", tmp_path / f"eve-{number}")
        stoutflow("scan", write_day(tmp_path, number, rows, 2), *arguments)
        alerted.append(
            [event["stoutflow"]["signal"] for event in events(arguments[-1])].count("fanout")
        )
    assert alerted == [1, 0, 1, 1, 1]


def test_a_finding_keeps_its_first_id_while_it_lasts(tmp_path):
    ids = []
    for number, port in enumerate((4444, 5555)):
        log = write_day(tmp_path, number, (flow(at, port=port) for at in beats(130)))
        stoutflow("scan", log, "--state", tmp_path / "state", "--json", tmp_path / "j")
        stored_id = json.loads((tmp_path / "j").read_text())["hosts"][0]["evidence"][0]["id"]
        ids.append((stored_id, scan(log).hosts[0].evidence[0].id))
    assert ids[0][0] == ids[0][1] == ids[1][0] != ids[1][1]


@pytest.mark.parametrize(
    ("endpoints", "number", "fields"),
    [
        ({"src": "fd00::5", "dst": "2001:db8::9", "port": 4444}, 6, ("src_port", "dest_port")),
        ({"proto": "icmp", "src_port": 8, "port": 9}, 1, ("icmp_type", "icmp_code")),
        ({"src": "fd00::5", "dst": "fd00::6", "port": 4444}, 6, ("src_port", "dest_port")),
    ],
)
def test_an_alert_describes_a_real_flow(tmp_path, endpoints, number, fields):
    rows = [flow(at, **endpoints) for at in beats(130)]
    (tmp_path / "assets").write_text("10.0.0.5,fd00::5\n10.0.0.6,fd00::6\n")
    (tmp_path / "listed").write_text("2001:db8::9\n203.0.113.9\n10.0.0.6\n")
    arguments = ("--assets", tmp_path / "assets", "--ioc", tmp_path / "listed")
    stoutflow("scan", write_day(tmp_path, 0, rows), *arguments, "--alerts", tmp_path / "eve")
    last = [rows[-1][name] for name in ("src_ip", "dst_ip", "src_port", "dst_port")]
    identity = communityid.CommunityID().calc(communityid.FlowTuple(number, *last))
    alerts = [
        event for event in events(tmp_path / "eve") if event["stoutflow"]["host"] == "10.0.0.5"
    ]
    assert alerts
    for event in alerts:
        assert [event[name] for name in ("src_ip", "dest_ip", *fields)] == last
        assert event["community_id"] == identity
        assert all(f"host {ip}" in event["stoutflow"]["filter"] for ip in last[:2])
