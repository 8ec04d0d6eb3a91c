import json
import re
import socket
import threading
import time

import pytest
from receivers import create_alerts, deliver_alerts, run_syslog_server
from watching import read_counters

from stoutflow.alerts import syslog
from stoutflow.alerts.eve import stats_event
from stoutflow.alerts.sinks import sink_for
from stoutflow.errors import InputError

MIXED = create_alerts() + create_alerts(severity="medium") + stats_event({"read": 1}, 2).encode()


def parse_alert_ids(messages):
    return [int(json.loads(text[text.index("{") :])["stoutflow"]["id"]) for text in messages]


@pytest.mark.parametrize("form", ["", "ecs:"])
@pytest.mark.parametrize(
    ("query", "header"),
    [
        ("", r"1 \d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ \S+ stoutflow - - - "),
        ("?rfc=3164", r"[A-Z][a-z]{2} [ 123]\d \d\d:\d\d:\d\d [^\s.]+ stoutflow: "),
    ],
)
def test_each_rfc_carries_the_findings_severity(tmp_path, form, query, header):
    with run_syslog_server() as (target, messages):
        deliver_alerts(tmp_path, form + target + query, MIXED)
    matches = [re.fullmatch(rf"<(\d+)>{header}(\{{.*)", message) for message in messages]
    assert [divmod(int(match[1]), 8) for match in matches] == [(21, 3), (21, 4), (21, 6)]
    assert all(("ecs" in json.loads(match[2])) == bool(form) for match in matches)


def test_the_local_daemon_gets_no_time_or_host(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.bind(str(tmp_path / "log"))
        sink_for(f"syslog://{tmp_path}/log").append(create_alerts())
        assert server.recv(9999) == b"<171>stoutflow: " + create_alerts().strip()


@pytest.mark.parametrize(
    "fault",
    [
        lambda connection: None,
        lambda connection: connection.shutdown(socket.SHUT_WR),
        lambda connection: connection.recv(10),
        lambda connection: time.sleep(0.15),
        lambda connection: time.sleep(0.5),
    ],
    ids=["closes", "half-closes", "reads a little", "closes later", "hangs"],
)
def test_unread_lines_stay_spooled(tmp_path, monkeypatch, fault):
    with run_syslog_server(fault) as (target, messages):
        with monkeypatch.context() as patch:
            patch.setattr(syslog, "_PATIENCE", 0.3)
            outbox, log_messages = deliver_alerts(tmp_path, target, create_alerts(3))
        assert outbox.list_failures() and "cannot write alerts" in log_messages[0]
        assert not deliver_alerts(tmp_path, target)[0].list_failures()
    assert parse_alert_ids(messages) == [0, 1, 2]


def test_a_retry_begins_with_the_batch_that_failed(tmp_path):
    with run_syslog_server(None, lambda _: None, None, lambda _: None) as (target, messages):
        failed = [
            deliver_alerts(tmp_path, target, lines)[0].failed_outputs
            for lines in (create_alerts(500), b"", b"")
        ]
    assert failed == [{"alerts"}, {"alerts"}, set()]
    assert parse_alert_ids(messages) == list(range(500))


def test_a_burst_over_udp_is_paced_and_counted_as_unconfirmed(tmp_path):
    received = []
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        server.bind(("127.0.0.1", 0))
        server.settimeout(10)
        reader = threading.Thread(
            target=lambda: received.extend(server.recv(9999) for _ in range(303))
        )
        reader.start()
        began = time.monotonic()
        deliver_alerts(
            tmp_path, f"syslog://127.0.0.1:{server.getsockname()[1]}", create_alerts(300) + MIXED
        )
        assert time.monotonic() - began > 0.3
        reader.join()
    assert len(received) == 303
    assert read_counters(tmp_path) == {"alerts_unconfirmed": 302}


@pytest.mark.parametrize(
    "name", ["syslog://", "syslog://a..b", "syslog://[::1", "syslog://h:x", "syslog://h?rfc=1"]
)
def test_a_bad_address_is_refused_at_once(name):
    with pytest.raises(InputError, match="write syslog://HOST:PORT"):
        sink_for(name)


def test_dropping_the_oldest_lines_is_logged_once(tmp_path, monkeypatch):
    monkeypatch.setattr("stoutflow.alerts.outbox._MAX_PENDING_BYTES", len(create_alerts()))
    with run_syslog_server() as (target, messages):
        _, log_messages = deliver_alerts(
            tmp_path, target, *(create_alerts(id=str(n)) for n in range(4))
        )
    assert parse_alert_ids(messages) == [2, 3]
    assert [text.endswith("dropping the oldest") for text in log_messages] == [True]
