"""Two branches with one private range stay apart in every output."""

import json
import re
import shlex
import signal
import subprocess
from html import unescape
from ipaddress import ip_address
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import communityid
import polars as pl
import pytest
from command import FRESH, refusal
from command import stoutflow as run_command
from polars.testing import assert_frame_equal
from traffic import HOUR, beats
from watching import events
from zeek import HOST, Logs

import stoutflow
from stoutflow.learn.labels import Labeller

SERVER, INTERNAL_SERVER = "203.0.113.9", "10.0.9.1"
HOSTS = [f"10.0.0.{n}" for n in range(1, 7)]
ZONES = ("north", "south")
ZONE_OPTIONS = ("--zone", "north=plain/north", "--zone", "south=plain/south")
UNANSWERED = {"conn_state": "S0", "history": "S", "resp_pkts": 0, "orig_pkts": 1}
EXPECTED_HOSTS = {(ip, zone) for ip in HOSTS for zone in ZONES}


def write_branch(directory, seed, sensor=None, mac_prefix=None):
    """Write a branch in which HOST beacons to SERVER and sweeps a private subnet."""
    logs = Logs(seed).browse(HOSTS, 4 * HOUR)
    for time in beats(130, begin=5 + 40 * seed):
        logs.connect(time, SERVER, 4444)
    for n in range(1, 200):
        logs.connect(HOUR + 300 * seed + n, f"10.0.9.{n}", 445, HOST, 60, 0, **UNANSWERED)
    for kind, rows in logs.rows.items():
        for row in rows:
            row |= {"_system_name": sensor} if sensor else {}
            if mac_prefix and kind == "conn":
                row["orig_l2_addr"] = f"{mac_prefix}:{ip_address(row['id.orig_h']).packed[-1]:02x}"
                row["resp_l2_addr"] = f"{mac_prefix}:ff"
    directory.parent.mkdir(exist_ok=True)
    logs.write(directory)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("zones")
    for seed, zone in enumerate(ZONES):
        write_branch(root / "plain" / zone, seed)
        write_branch(root / "named" / zone, seed, zone)
        write_branch(root / "macs" / zone, seed, zone, f"02:00:00:00:0{seed}")
        write_branch(root / "mirrored" / zone, 0, zone, "02:00:00:00:00")
    return root


@pytest.fixture
def run(root):
    return lambda *arguments: run_command(*arguments, cwd=root)


@pytest.fixture
def run_json(run, tmp_path):
    def run_json(*arguments):
        run(*arguments, "--json", tmp_path / "report.json")
        return json.loads((tmp_path / "report.json").read_text())

    return run_json


def list_hosts(report):
    return {(host["ip"], host["identity"]["zone"]) for host in report["hosts"]}


def get_findings(report, peer=SERVER):
    """Map each zone to its serious finding about `peer`."""
    return {
        host["identity"]["zone"]: finding
        for host in report["hosts"]
        for finding in host["evidence"]
        if peer in finding["peers"] and finding["score"] >= 0.5
    }


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("inputs", [("plain", *ZONE_OPTIONS), ("macs",)], ids=["option", "macs"])
def test_branches_stay_apart(run_json, tmp_path, inputs, has_state):
    state = ("--state", tmp_path / "state") * has_state
    report = run_json("scan", *inputs, *state, "--html", tmp_path / "report.html")
    assert list_hosts(report) == EXPECTED_HOSTS
    north, south = map(get_findings(report).get, ZONES)
    assert north["id"] != south["id"]
    assert north["summary"].startswith(f"{HOST} (north) ")
    assert south["flows"] == len(list(beats(130, begin=45)))
    page = (tmp_path / "report.html").read_text()
    assert f"{HOST} (south)" in page
    assert f"--host {HOST}%south" in page
    for text in (json.dumps(report), page):
        assert not re.search(r"%(north|south)", re.sub(r"--host \S+", "", text))


def test_two_sensors_on_one_network_count_each_connection_once(run_json):
    single, both = run_json("scan", "mirrored/north"), run_json("scan", "mirrored")
    assert list_hosts(both) == {(ip, None) for ip in HOSTS}
    assert both["flows"] == single["flows"]


def test_sensor_names_alone_make_no_zone(run_json):
    assert list_hosts(run_json("scan", "named")) == {(ip, None) for ip in HOSTS}


def test_one_zone_is_reported_and_keeps_the_ids(run_json, tmp_path):
    arguments, allow = ("scan", "plain/north", "--zone", "north=plain"), tmp_path / "allow"
    report = run_json(*arguments, "--alerts", tmp_path / "eve.json")
    assert list_hosts(report) == {(ip, "north") for ip in HOSTS}
    assert get_findings(report)["north"] == get_findings(run_json("scan", "plain/north"))[None]
    assert {event["stoutflow"]["zone"] for event in events(tmp_path / "eve.json")} == {"north"}
    for zone, is_hidden in (("north", True), ("south", False)):
        allow.write_text(f"peer={SERVER} zone={zone}\n")
        assert bool(get_findings(run_json(*arguments, "--allow", allow))) != is_hidden


def test_terminal_shows_the_zone(run):
    assert re.search(rf"\d\. {HOST} \(south\) +HIGH", run("scan", "macs").stdout)
    assert f"{HOST} (north) -> {SERVER}" in run("show", "macs", "--peer", SERVER).stdout


@pytest.mark.parametrize("command", [("scan",), ("watch", "--once")], ids=["scan", "watch"])
def test_eve_alerts_have_bare_addresses(run, tmp_path, command):
    run(*command, "plain", *ZONE_OPTIONS, "--alerts", tmp_path / "eve.json")
    assert "%" not in re.sub(r"\d%[ .,]", "", (tmp_path / "eve.json").read_text())
    alerts = events(tmp_path / "eve.json")
    assert {a["stoutflow"]["zone"] for a in alerts if a["dest_ip"] == SERVER} == set(ZONES)
    for alert in alerts:
        flow = communityid.FlowTuple.make_tcp(
            HOST, alert["dest_ip"], alert["src_port"], alert["dest_port"]
        )
        assert alert["community_id"] == communityid.CommunityID().calc(flow)
        assert alert["src_ip"] == alert["stoutflow"]["host"] == HOST


def test_ecs_alerts_have_bare_addresses(run, tmp_path):
    run("scan", "macs", "--alerts", f"ecs:{tmp_path / 'ecs.json'}")
    alerts = list(map(json.loads, (tmp_path / "ecs.json").read_text().splitlines()))
    assert {alert["stoutflow"]["zone"] for alert in alerts} == set(ZONES)
    assert {(a["source"]["ip"], *a["host"]["ip"]) for a in alerts} == {(HOST, HOST)}


@pytest.mark.parametrize("peer", [SERVER, INTERNAL_SERVER])
def test_generated_lines_work(run_json, root, tmp_path, peer):
    finding, rules = get_findings(run_json("scan", "macs"), peer)["south"], tmp_path / "rules"
    assert finding["filter"] == get_findings(run_json("scan", "macs/south"), peer)[None]["filter"]

    shown = run_json(*shlex.split(finding["show_command"].replace("INPUT", "macs"))[1:])
    side = shown["sides"]["as_client"]
    assert side["flows"] == finding["flows"]
    assert {(row["client"], row["zone"]) for row in side["conversations"]} == {(HOST, "south")}

    rules.write_text(finding["label_line"])
    labelled = Labeller.read(rules).apply(stoutflow.read_flows(root / "macs/south"))
    assert (labelled["label"] == "malicious").sum() == finding["flows"]

    for line, expected in (
        (finding["allow_line"], {"north"}),
        (finding["allow_line"].replace(" zone=south", ""), set()),
    ):
        rules.write_text(line)
        assert get_findings(run_json("scan", "macs", "--allow", rules), peer).keys() == expected


def test_show_selects_a_zone_in_logs_and_states(run, run_json, root, tmp_path):
    run("scan", "plain", *ZONE_OPTIONS, "--state", tmp_path / "state")
    for source in (("plain", *ZONE_OPTIONS), ("--state", tmp_path / "state")):
        for host, expected in ((HOST, set(ZONES)), (f"{HOST}%north", {"north"})):
            for peer in (SERVER, "google.com"):
                report = run_json("show", *source, "--host", host, "--peer", peer)
                rows = report["sides"]["as_client"]["conversations"]
                assert {row["zone"] for row in rows} == expected
        assert "no zone east" in refusal("show", *source, "--host", f"{HOST}%east", cwd=root)
    assert "give --zone" in run("show", "plain", "--host", f"{HOST}%north").stdout


def test_assets_apply_in_each_zone(run_json, tmp_path):
    (assets := tmp_path / "assets").write_text(f"10.0.0.1,{HOST} name=printer role=poller\n")
    report = run_json("scan", "plain", *ZONE_OPTIONS, "--assets", assets)
    assert list_hosts(report) == {(ip, zone) for ip, zone in EXPECTED_HOSTS if ip != HOST}
    named = [host for host in report["hosts"] if host["name"] == "printer"]
    assert [(h["other_addresses"], h["roles"]) for h in named] == [([HOST], ["poller"])] * 2


def test_python_api_has_bare_addresses(root):
    zones = {"north": root / "plain/north", "south": [str(root / "plain/south")]}
    report = stoutflow.scan(root / "plain", zones=zones)
    assert {(host.ip, host.zone) for host in report.hosts} == EXPECTED_HOSTS
    assert all(ip_address(peer) for finding in report.hosts[0].evidence for peer in finding.peers)
    assert "zone south" in report._repr_html_()
    shown = stoutflow.show(root / "plain", peer=SERVER, zones=zones)
    assert shown.sides["as_server"].conversation_count == 2
    with pytest.raises(stoutflow.InputError, match="no input is under"):
        stoutflow.scan(root / "macs", zones=zones)


def test_configured_paths_are_relative_to_the_configuration(root, tmp_path):
    (config := root / "config.toml").write_text('zone = ["north=plain/north", "south=plain/south"]')
    for inputs in ([root / "plain"], []):
        arguments = ("scan", *inputs, "--state", "state", "--json", "report.json")
        run_command("--config", config, *arguments, cwd=tmp_path)
        assert list_hosts(json.loads((tmp_path / "report.json").read_text())) == EXPECTED_HOSTS


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("scan plain --zone north", "must be NAME=PATH"),
        ("scan plain --zone a%b=plain", "is not a zone name"),
        ("scan plain --zone a=plain --zone b=./plain", "two zones"),
        ("scan plain --zone a=macs", "no input is under macs"),
        ("show plain --port 53 --zone a=plain/east", "no input is under"),
        ("serve plain --zone a=macs", "no input is under"),
        ("watch plain --once --zone a=plain/east", "no input is under"),
    ],
)
def test_invalid_zones_are_refused(root, arguments, expected):
    assert expected in refusal(*arguments.split(), cwd=root)


def test_decisions_hold_for_their_zone(run, run_json, tmp_path):
    state, allow = ("--state", tmp_path / "state"), tmp_path / "allow"
    finding_id = get_findings(run_json("scan", "macs", *state))["north"]["id"]
    for scope, expected in (("host", {"south"}), ("network", set())):
        run("decide", finding_id, "harmless", "--scope", scope, *state)
        findings = get_findings(run_json("scan", *state))
        assert {zone for zone in ZONES if findings[zone]["status"] != "harmless"} == expected
        run("decisions", *state, "--export-allow", allow)
        assert get_findings(run_json("scan", "macs", "--allow", allow)).keys() == expected


@pytest.fixture
def fetch(root, tmp_path):
    command = [*FRESH, "serve", "plain", *ZONE_OPTIONS, "--state", tmp_path / "state"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=root, text=True, **pipes) as server:
        matches = (re.search(r"http://127\S+/", line) for line in server.stdout)
        url = next(filter(None, matches))[0]

        def fetch(path, **form):
            body = urlencode(form).encode() or None
            with build_opener(ProxyHandler({})).open(url + path, body) as response:
                return response.read().decode()

        yield fetch
        server.send_signal(signal.SIGINT)


def list_finding_ids(page):
    return set(re.findall(r'href="finding\?id=(\w+)"', page))


def test_triage_page_links_searches_and_decides_by_zone(fetch):
    north_ids, south_ids = (list_finding_ids(fetch(f"?q={zone}")) for zone in ZONES)
    assert len(north_ids) == len(south_ids) == 2
    assert north_ids.isdisjoint(south_ids)
    for query in (f"{HOST}%south", f"{HOST} (south)"):
        assert list_finding_ids(fetch("?" + urlencode({"q": query}))) == south_ids
    for finding_id in south_ids:
        page = fetch(f"finding?id={finding_id}")
        assert f"--host {HOST}%south" in page
        assert "closed" in page or "unanswered" in page  # the outcomes of its flows

    link = re.search(rf'href="([^"]+)">{HOST} \(south\)</a>', page)[1]
    page = fetch(unescape(link))
    assert list_finding_ids(page) == south_ids
    assert f'href="{link}"' in fetch(f"host?ip={HOST}")

    form = dict(re.findall(r'<input type="hidden" name="(token|host|seen)" value="(.*?)"', page))
    fetch("decide", verdict="malicious", **form)
    assert list_finding_ids(fetch("?status=malicious")) == south_ids


def test_triage_page_warns_of_damaged_files(fetch, tmp_path):
    path = f"finding?id={min(list_finding_ids(fetch('')))}"
    assert "may omit traffic" not in fetch(path)
    for file in (tmp_path / "state/flows").rglob("*.parquet"):
        file.write_bytes(b"")
    assert "may omit traffic" in fetch(path)


def test_outside_attacker_takes_the_zone_of_its_targets(run_json, tmp_path):
    logs, attacker = Logs(), "198.51.100.66"
    for n in range(1, 250):
        logs.connect(n, f"10.0.0.{n}", 22, attacker, 60, 0, **UNANSWERED)
    inputs = ("plain", logs.write(tmp_path / "east"), "--zone", f"east={tmp_path / 'east'}")
    report = run_json("scan", *inputs)
    assert list_hosts(report) == {(ip, None) for ip in HOSTS}
    [host] = report["outside"]
    assert (host["ip"], host["identity"]["zone"]) == (attacker, None)
    assert all(map(ip_address, host["evidence"][0]["peers"]))
    line = host["evidence"][0]["allow_line"]
    for zone, is_hidden in (("east", True), ("west", False)):
        (tmp_path / "allow").write_text(line.replace("zone=east", f"zone={zone}"))
        assert (
            bool(run_json("scan", *inputs, "--allow", tmp_path / "allow")["outside"]) != is_hidden
        )


@pytest.mark.parametrize("inputs", [("plain/north",), ("plain", *ZONE_OPTIONS)])
def test_flows_of_a_state_equal_those_of_its_logs(run, root, tmp_path, inputs):
    state, output = tmp_path / "state", tmp_path / "flows.parquet"
    run("scan", *inputs, "--state", state)
    run("flows", *inputs, "-o", output)
    expected = pl.read_parquet(output)
    for source in (["--state", state], [state]):
        run("flows", *source, "-o", output)
        assert_frame_equal(pl.read_parquet(output), expected)
    assert_frame_equal(stoutflow.read_flows(state), expected)
    assert "is a state" in refusal("flows", state, root / "plain", "-o", output)
    assert "no packets" in refusal("flows", state, "--features", "asnm", "-o", output)
