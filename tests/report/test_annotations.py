"""Sensor alerts, techniques and claimed names, in findings and in every output."""

import json

import command
import pytest
from traffic import T0
from zeek import DAY, HOST, Logs, serious

import stoutflow
from stoutflow.alerts.ecs import as_ecs
from stoutflow.alerts.eve import alert_event
from stoutflow.signals.core.finding import SensorAlert

SERVER, SCANNER = "203.0.113.9", "198.51.100.7"


def build_beacon_logs():
    logs = Logs().browse()
    for time in range(0, DAY // 2, 120):
        logs.connect(time, SERVER, 4444)
    return logs


def add_notice(logs, time, note, **fields):
    logs.rows["notice"].append({"ts": T0.timestamp() + time, "note": note, "msg": "Text"} | fields)


def scan_logs(logs, directory, **options):
    return stoutflow.scan(logs.write(directory, list(logs.rows)), **options)


def test_notices_attach_by_endpoint_and_time_and_change_no_score(tmp_path):
    logs = build_beacon_logs()
    (expected,) = serious(scan_logs(logs, tmp_path))
    add_notice(logs, 120, "Server", src=HOST, dst=SERVER, p=4444)
    add_notice(logs, 240, "Server", src=SERVER, dst=HOST)
    add_notice(logs, 240, "Port", src=HOST, p=4444)
    add_notice(logs, 240, "OtherPort", src=HOST, p=22)
    add_notice(logs, 240, "OtherServer", src=HOST, dst="203.0.113.10", p=4444)
    add_notice(logs, 240, "OtherHost", src="10.0.0.6", dst=SERVER, p=4444)
    add_notice(logs, DAY - 60, "Later", src=HOST, dst=SERVER, p=4444)
    (finding,) = serious(scan_logs(logs, tmp_path))
    assert finding.score == expected.score
    assert finding.sensor_alerts == (
        SensorAlert("Server", "Text", None, 2),
        SensorAlert("Port", "Text", None, 1),
    )


def test_outputs_show_alerts_and_techniques(tmp_path):
    logs = Logs().browse()
    logs.connect(100, SERVER)
    add_notice(logs, 100, "Intel::<b>\x1b", src=HOST, dst=SERVER)
    (ioc := tmp_path / "ioc.txt").write_text(SERVER)
    report = scan_logs(logs, tmp_path / "logs", ioc=ioc, state=tmp_path / "state")
    event = json.loads(as_ecs(alert_event(report.hosts[0], serious(report)[0], 1).encode()))
    assert event["threat"]["technique"]["id"] == ["T1071"]
    assert event["stoutflow"]["sensor_alerts"][0]["signature"] == r"Intel::<b>\x1b"
    html, document = tmp_path / "a.html", tmp_path / "a.json"
    result = command.stoutflow(
        "scan", tmp_path / "logs", "--ioc", ioc, "--html", html, "--json", document
    )
    assert r"Intel::<b>\x1b" in result.stdout
    assert "T1071" in result.stdout
    assert "Intel::&lt;b&gt;" in html.read_text()
    assert "T1071" in html.read_text()
    finding = json.loads(document.read_text())["hosts"][0]["evidence"][0]
    assert finding["sensor_alerts"] == event["stoutflow"]["sensor_alerts"]


@pytest.mark.parametrize("protocol", ["http", "tls"])
def test_external_client_does_not_name_local_server(tmp_path, protocol):
    logs = Logs().browse()
    options = {"ask": False} if protocol == "tls" else {}
    getattr(logs, protocol)(100, "chosen.example", HOST, host=SCANNER, **options)
    logs.connect(200, HOST, host="198.51.100.8")
    (ioc := tmp_path / "ioc.txt").write_text("198.51.100.0/28")
    findings = {
        host.ip: host.evidence[0] for host in scan_logs(logs, tmp_path / "logs", ioc=ioc).outside
    }
    assert {ip: (item.names, item.claimed_names) for ip, item in findings.items()} == {
        SCANNER: ({}, ("chosen.example",)),
        "198.51.100.8": ({}, ()),
    }


def test_host_header_and_certificate_are_claims_until_dns_confirms_them(tmp_path):
    logs = Logs().browse()
    logs.http(100, "header.example", SERVER)
    logs.tls(200, None, SERVER)
    logs.rows["ssl"][-1]["subject"] = "CN=subject.example"
    logs.look_up(300, "resolved.example", SERVER)
    logs.http(301, "resolved.example", SERVER)
    (ioc := tmp_path / "ioc.txt").write_text(SERVER)
    (finding,) = serious(scan_logs(logs, tmp_path / "logs", ioc=ioc))
    assert finding.names == {SERVER: ("resolved.example",)}
    assert finding.claimed_names == ("header.example", "subject.example")
