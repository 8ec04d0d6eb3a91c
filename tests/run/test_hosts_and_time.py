"""A scan's hosts, period and coverage gaps."""

import json
from datetime import timedelta

import polars as pl
import pytest
from command import stoutflow as command
from traffic import HOUR, T0, beats
from zeek import DAY, HOST, Logs, serious

import stoutflow
from stoutflow.report.html import write_html
from stoutflow.report.json import as_json
from stoutflow.run.scan import scan
from stoutflow.run.scanner import ScanOptions

HOSTS, C2 = [f"10.0.0.{n}" for n in range(1, 13)], "203.0.113.9"
NO_REPLY = {"resp_pkts": 0, "resp_ip_bytes": 0}
SYN = NO_REPLY | {"conn_state": "S0", "history": "S", "orig_pkts": 1, "orig_ip_bytes": 60}


def create_infected_logs(hosts=HOSTS, **beacon):
    logs = Logs().browse(hosts, 4 * HOUR)
    for time in beats(110):
        logs.connect(time, C2, 4444, **beacon)
    return logs


def list_host_signals(report):
    return {(finding.selector.host, finding.signal) for finding in serious(report)}


def list_gap_kinds(report):
    return {gap.kind for gap in report.blind_spots}


def run_watch(directory, *options):
    output_path = directory / "watch.json"
    command(
        "watch",
        directory / "logs",
        "--once",
        "--json",
        output_path,
        "--alerts",
        directory / "a",
        *options,
    )
    return json.loads(output_path.read_text())


def test_no_reply_is_a_failure_only_where_replies_are_observable(tmp_path):
    logs = create_infected_logs([*HOSTS, "10.0.1.1", "10.0.1.2"])
    for n in range(200):
        for host in ("10.0.0.2", "10.0.1.2"):
            datagram = NO_REPLY | {"proto": "udp", "history": "D", "conn_state": "S0"}
            logs.connect(n, f"192.0.2.{n}", 161, host, **datagram)
        logs.connect(n, f"192.0.2.{n}", 23, "10.0.0.3", **SYN)
    for row in logs.rows["conn"]:
        if row["id.orig_h"].startswith("10.0.0.") and row["history"] == "ShADadFf":
            row |= NO_REPLY | {"history": "SADF", "conn_state": "SH"}
    report = logs.scan(tmp_path)
    assert list_host_signals(report) == {
        (HOST, "beacon"),
        ("10.0.1.2", "fanout"),
        ("10.0.0.3", "fanout"),
    }
    [reason] = [gap.why for gap in report.blind_spots if gap.kind == "one direction"]
    assert "10.0.0.0/24" in reason
    assert "10.0.1.0/24" not in reason


def test_a_beacon_is_detected_from_small_replies_alone(tmp_path):
    logs = create_infected_logs(received=330)
    for row in logs.rows["conn"]:
        row |= {"orig_pkts": 0, "orig_ip_bytes": 0, "history": "^hadf", "conn_state": "SHR"}
    report = logs.scan(tmp_path)
    assert list_host_signals(report) == {(HOST, "beacon")}
    assert "one direction" in list_gap_kinds(report)


def test_since_includes_an_open_flow_with_its_earlier_name(tmp_path):
    logs = Logs().browse(seconds=4 * HOUR)
    logs.look_up(-DAY, "open.example", C2)
    logs.connect(1 - DAY, C2, duration=DAY + HOUR)
    logs.tls(-HOUR, "over.example", "203.0.113.10")
    (tmp_path / "ioc").write_text("open.example\nover.example\n")
    report = logs.scan(tmp_path, since=T0, ioc=tmp_path / "ioc")
    assert [finding.domains for finding in serious(report) if finding.signal == "ioc"] == [
        ("open.example",)
    ]
    assert report.period.start == T0.timestamp()
    flows = stoutflow.read_flows(tmp_path / "logs", since=T0, until=T0 + timedelta(seconds=1))
    assert flows["dst_ip"].to_list() == [C2]


def format_mac(number):
    return f"02:00:00:00:00:{number:02x}"


def create_leased_logs(source):
    """Twelve machines rotate their addresses after two hours; the fifth is infected."""
    logs, leases = create_infected_logs(), []

    def get_address(machine, time):
        return HOSTS[(machine + (time >= 2 * HOUR)) % 12]

    for rows in logs.rows.values():
        for row in rows:
            machine = HOSTS.index(row["id.orig_h"])
            row["id.orig_h"] = get_address(machine, row["ts"] - T0.timestamp())
            if source != "dhcp":
                row["orig_l2_addr"] = format_mac(machine + 1 if source == "macs" else 99)
    for machine in range(12 * (source != "macs")):
        for time in (-5, 2 * HOUR + 2):
            lease = {"mac": format_mac(machine + 1), "assigned_addr": get_address(machine, time)}
            leases.append({"ts": T0.timestamp() + time, **lease, "msg_types": ["REQUEST", "ACK"]})
    logs.rows["dhcp"] = leases
    return logs


@pytest.mark.parametrize("source", ["dhcp", "macs", "dhcp behind a router"])
def test_a_machine_is_tracked_across_address_changes(tmp_path, source):
    directory = create_leased_logs(source).write(tmp_path / "logs", ("conn", "dns", "ssl", "dhcp"))
    report = scan(directory, ScanOptions(alerts=str(tmp_path / "alerts")))
    [finding] = serious(report)
    assert (len(report.hosts), finding.selector.host, finding.flows) == (
        12,
        HOST,
        len(list(beats(110))),
    )
    assert finding.filter.startswith("(host 10.0.0.5 or host 10.0.0.6) and")
    assert json.loads((tmp_path / "alerts").read_text())["src_ip"] == "10.0.0.6"
    assert stoutflow.read_flows(directory).filter(dst_ip=C2)["src_ip"].n_unique() == 2


def test_watch_and_a_cluster_track_leases_too(tmp_path):
    directory = create_leased_logs("dhcp").write(tmp_path / "logs", ("conn", "dns", "ssl", "dhcp"))
    for report in (run_watch(tmp_path), as_json(stoutflow.scan(directory, cluster="local"))):
        assert (report["hosts"][0]["ip"], report["hosts"][0]["other_addresses"]) == (
            HOST,
            ["10.0.0.6"],
        )


def test_suricatas_leases_are_tracked(tmp_path):
    events = []
    for n, ip in enumerate(["10.0.0.5", "10.0.0.6"]):
        time = {"timestamp": (T0 + timedelta(hours=n)).isoformat()}
        lease = {
            "type": "reply",
            "dhcp_type": "ack",
            "client_mac": format_mac(1),
            "assigned_ip": ip,
        }
        sizes = {f"{k}_to{end}": 500 for k in ("pkts", "bytes") for end in ("server", "client")}
        flow = sizes | {"start": time["timestamp"], "end": time["timestamp"]}
        endpoints = {
            "src_ip": ip,
            "src_port": 50000,
            "dest_ip": C2,
            "dest_port": 443,
            "proto": "TCP",
        }
        events += [time | {"event_type": "dhcp", "dhcp": lease}]
        events += [time | endpoints | {"event_type": "flow", "flow": flow, "vlan": [20]}]
    (tmp_path / "eve.json").write_text("".join(json.dumps(event) + "\n" for event in events))
    report = stoutflow.scan(tmp_path / "eve.json")
    assert [(host.ip, host.other_addresses) for host in report.hosts] == [(HOST, ("10.0.0.6",))]
    assert report.input.framing.tags == 1


@pytest.mark.parametrize("hosts", [HOSTS, HOSTS[:2]])
def test_hosts_behind_a_routers_mac_stay_apart(tmp_path, hosts):
    logs = Logs().browse(hosts, 4 * HOUR)
    for row in logs.rows["conn"]:
        row["orig_l2_addr"] = format_mac(99)
    assert len(logs.scan(tmp_path).hosts) == len(hosts)


@pytest.mark.parametrize("configured", [True, False])
def test_zeeks_local_flags_are_used_if_any_is_set(tmp_path, configured):
    logs = create_infected_logs([*HOSTS, "192.0.2.10"] if configured else HOSTS)
    for row in logs.rows["conn"]:
        row |= {"local_orig": configured, "local_resp": False}
    assert len(logs.scan(tmp_path).hosts) == 12 + configured


def test_flows_with_no_local_end_are_counted_and_matched(tmp_path):
    logs = Logs().browse(seconds=HOUR)
    logs.connect(5, C2, host="192.0.2.1")
    logs.tls(5, "bad.example", "203.0.113.10", host="192.0.2.2", ask=False)
    (tmp_path / "ioc").write_text(f"{C2}\nbad.example")
    report = logs.scan(tmp_path, ioc=tmp_path / "ioc", local="10.0.0.0/8")
    hits = [(host.ip, finding.score) for host in report.outside for finding in host.evidence]
    assert hits == [("192.0.2.1", 0.95), ("192.0.2.2", 0.95)]
    assert any(gap.why.startswith("2 flows had no local end") for gap in report.blind_spots)


def test_outlier_timestamps_do_not_extend_the_period(tmp_path):
    logs = create_infected_logs()
    expected = logs.scan(tmp_path).period
    for time in (-T0.timestamp(), 3 * DAY, 70 * 365 * DAY):
        logs.connect(time, C2, 4444)
    report = logs.scan(tmp_path)
    assert (report.period.start, report.period.end) == (expected.start, expected.end)
    assert (report.period.strays, list_host_signals(report)) == (3, {(HOST, "beacon")})


def write_flood(logs, directory, source, count):
    logs.connect(HOUR, "198.51.100.7", 80, **SYN)
    number, row = pl.int_range(count), logs.rows["conn"].pop()
    octets = (number // 65536 + 1, number // 256 % 256, number % 256)
    rows = pl.select(**{"id.orig_h": pl.format(source, *octets), "ts": row["ts"] + number / 1000})
    rows = rows.with_columns(pl.lit(v).alias(k) for k, v in row.items() if k not in rows)
    rows.write_ndjson(logs.write(directory / "logs") / "conn.flood.log")
    return directory / "logs"


@pytest.mark.parametrize("source", ["10.{}.{}.{}", "{}.{}.{}.9"])
def test_a_spoofed_flood_is_one_finding_and_hides_no_host(tmp_path, source):
    report = stoutflow.scan(write_flood(create_infected_logs(), tmp_path, source, 30_000))
    assert (len(report.hosts), list_host_signals(report)) == (12, {(HOST, "beacon")})
    [[finding]] = [host.evidence for host in report.outside]
    assert (finding.signal, finding.measures["sources"]) == ("spoofed", 30_000)


def test_a_spoofed_flood_over_max_records_displaces_no_flows(tmp_path):
    logs = create_infected_logs()
    write_flood(logs, tmp_path, "10.{}.{}.{}", 30_000)
    state = ("--state", tmp_path / "state", "--max-records", "15000")
    run_watch(tmp_path, *state)
    assert sum(h["flows"] for h in run_watch(tmp_path, *state)["hosts"] if h["ip"] in HOSTS) == len(
        logs.rows["conn"]
    )


def test_a_clean_result_lists_its_coverage_gaps(tmp_path):
    directory = Logs().browse(HOSTS, 0.9 * HOUR).write(tmp_path / "logs", ["conn"])
    with (directory / "conn.log").open("a") as log:
        log.write("{broken\n")
    report = stoutflow.scan(directory)
    document = as_json(report)
    assert document["verdict"].endswith("too short a time, no names, damaged records.")
    write_html(report, tmp_path / "page")
    sections = (
        (tmp_path / "page").read_text().partition('id="input"')[2],
        " ".join(command("scan", directory).stdout.partition("What was read")[2].split()),
    )
    for section in sections:
        for gap in document["not_looked_at"]:
            assert section.index(gap["why"]) < section.index(" used, ")
