import json

from receivers import RELEASED_ALERTS, create_alerts, deliver_alerts

from stoutflow.alerts.ecs import as_ecs
from stoutflow.alerts.eve import stats_event
from stoutflow.alerts.outbox import Outbox
from stoutflow.alerts.sinks import sink_for
from stoutflow.cli.config import _beside
from stoutflow.files.kinds import _is_alert_sink
from stoutflow.state.migration import open_state


def test_an_alert_of_the_first_release_becomes_ecs():
    event = json.loads(as_ecs(RELEASED_ALERTS).splitlines()[1])
    assert event["@timestamp"] == "2024-05-17T11:58:25.400000Z"
    assert event["event"] == {
        "module": "stoutflow",
        "dataset": "stoutflow.alert",
        "kind": "alert",
        "category": ["network", "intrusion_detection"],
        "type": ["info"],
        "id": "2ed7f3395ce0193f-1",
        "severity": 73,
        "risk_score": 85.96,
        "start": "2024-05-17T08:00:05.000000Z",
        "end": event["@timestamp"],
    }
    assert event["source"] == {"ip": "10.0.0.5", "port": 54063}
    assert event["destination"] == {"ip": "203.0.113.9", "port": 4444}
    assert event["network"]["transport"] == "tcp"
    assert event["host"] == {"ip": ["10.0.0.5"]}
    assert event["related"] == {"ip": ["10.0.0.5", "203.0.113.9"]}
    assert event["rule"]["id"] == "1900001"


def test_missing_fields_are_omitted():
    eve = json.loads(create_alerts(peers=["10.0.0.0/8"], names=["bad.example"]))
    bare = {key: eve[key] for key in ("timestamp", "event_type", "src_ip", "alert", "stoutflow")}
    event = json.loads(as_ecs(json.dumps(bare).encode()))
    assert event.keys().isdisjoint({"destination", "network"})
    assert event["related"] == {"ip": ["10.0.0.5"], "hosts": ["bad.example"]}


def test_counts_are_metrics():
    event = json.loads(as_ecs(stats_event({"read": 7}, 60).encode()))
    assert event["event"]["kind"] == "metric"
    assert event["stoutflow"] == {"stats": {"uptime": 60, "read": 7}}


def test_truncated_ecs_file_gets_each_alert_once(tmp_path):
    out, posts = tmp_path / "out", (create_alerts(2, summary="long " * 2000), create_alerts(3))
    with open_state(tmp_path / "state") as state:
        outbox = Outbox(state, {"alerts": sink_for(f"ecs:{out}")}, print)
        for lines in posts:
            outbox.post("alerts", lines)
        state.commit()
    whole = as_ecs(b"".join(posts))
    out.write_bytes(whole[:-50])
    deliver_alerts(tmp_path / "state", f"ecs:{out}")
    assert out.read_bytes() == whole
    assert _is_alert_sink(out)


def test_ecs_path_is_relative_to_the_configuration(tmp_path):
    assert _beside(tmp_path / "config.toml", "ecs:out") == f"ecs:{tmp_path}/out"
    assert _beside(tmp_path / "config.toml", "ecs:-") == "ecs:-"
