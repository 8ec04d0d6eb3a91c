"""Late, misdated, repeated and damaged data must cost a state nothing else. All synthetic."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version

import polars as pl
import pytest
from traffic import HOUR, T0, beats
from zeek import DAY, HOST, Logs, serious

import stoutflow
from stoutflow.read.options import ReadOptions
from stoutflow.run.flows import read_stored_flow_table
from stoutflow.run.scan import scan
from stoutflow.run.scanner import ScanOptions
from stoutflow.state.retention import Retention

HOSTS = [f"10.0.0.{number}" for number in range(1, 7)]
IMPLANT_NAME, IMPLANT_SERVER = "quartz-example.net", "203.0.113.9"
MIDNIGHT = 16 * HOUR  # in seconds after T0


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


def create_logs(start=0.0, duration=6 * HOUR, *, infected_host=HOST, server=IMPLANT_SERVER):
    logs = Logs(int(start))
    for host in HOSTS:
        for time in logs.at_random(600, start + duration, start):
            logs.tls(time, "www.google.com", "198.18.0.1", host=host)
    for time in beats(170, start + duration, begin=start + 1) if infected_host else ():
        logs.tls(time, IMPLANT_NAME, server, 4444, host=infected_host)
    return logs


def list_findings(report):
    return [replace(finding, status=None, trend=None) for finding in serious(report, 0)]


def list_indicator_hosts(state, *indicators):
    (path := state.with_name("indicators.txt")).write_text("\n".join(indicators))
    findings = serious(stoutflow.scan(state=state, ioc=path))
    return {f.selector.host for f in findings if "ioc" in (f.signal, *f.also)}


def read_stored_flows(state):
    return read_stored_flow_table(state, ReadOptions(), pl.concat)[0]


def list_damage_gaps(report):
    return [gap.why for gap in report.blind_spots if gap.kind == "damaged state file"]


def test_late_logs_add_to_a_day_whose_flows_have_expired(state, tmp_path):
    current = create_logs(9 * DAY, 3 * DAY, infected_host=None).write(tmp_path / "current")
    scan(current, ScanOptions(state=state, retention=Retention(keep=2 * DAY)))
    servers = {host: f"203.0.113.{index}" for index, host in enumerate(HOSTS[:3], 1)}
    for index, (host, server) in enumerate(servers.items()):
        logs = create_logs(3 * index * HOUR, 3 * HOUR, infected_host=host, server=server)
        report = stoutflow.scan(logs.write(tmp_path / host), state=state)
        assert host in {finding.selector.host for finding in serious(report)}
    assert not (state / f"flows/{T0:%Y-%m-%d}").exists()
    assert list_indicator_hosts(state, *servers.values()) == set(servers)


@pytest.mark.filterwarnings("ignore:flows from before")
def test_expired_log_given_again_is_counted_once(state, tmp_path):
    current = create_logs(9 * DAY, 3 * DAY, infected_host=None).write(tmp_path / "current")
    scan(current, ScanOptions(state=state, retention=Retention(keep=2 * DAY)))
    logs, flow_counts = create_logs(), []
    for name in ("original", "copy"):
        stoutflow.scan(logs.write(tmp_path / name), state=state)
        flow_counts.append(stoutflow.show(state=state, peer=IMPLANT_NAME).sides["as_server"].flows)
    assert flow_counts == [flow_counts[0]] * 2 != [0, 0]


@pytest.mark.parametrize("lead_days", [45, 500])
def test_clock_ahead_expires_nothing(state, tmp_path, lead_days):
    stoutflow.scan(create_logs().write(tmp_path / "logs"), state=state)
    paths = set(state.glob("flows/*/*"))
    misdated = create_logs(lead_days * DAY, 2 * HOUR, infected_host=None)
    stoutflow.scan(misdated.write(tmp_path / "misdated"), state=state)
    assert list_indicator_hosts(state, IMPLANT_NAME) == {HOST}
    assert paths < set(state.glob("flows/*/*"))


def test_identical_rows_of_one_file_are_distinct_but_not_when_given_again(state, tmp_path):
    rows = (
        f"{1715936400 + second},0,udp,10.0.0.5,5000,203.0.113.9,9999,1,1200,1200\n" * 700
        for second in range(90)
    )
    text = "StartTime,Dur,Proto,SrcAddr,Sport,DstAddr,Dport,TotPkts,TotBytes,SrcBytes\n"
    text += "".join(rows)
    for name in ("flood.csv", "copy.csv"):
        (tmp_path / name).write_text(text)
        report = stoutflow.scan(tmp_path / name, state=state)
        assert list_findings(report) == list_findings(stoutflow.scan(tmp_path / name))
        assert [finding.signal for finding in serious(report)] == ["flood"]


def truncate_file(path):
    path.write_bytes(b"")


def zero_sector(path):
    with path.open("r+b") as file:
        file.seek(512)
        file.write(bytes(512))


@pytest.mark.parametrize("damage", [truncate_file, zero_sector, lambda path: path.unlink()])
@pytest.mark.parametrize("kind", ["flows", "names"])
def test_damaged_file_is_a_coverage_gap_until_its_log_is_given_again(state, tmp_path, kind, damage):
    directory = create_logs().write(tmp_path / "logs")
    expected = stoutflow.scan(directory, state=state)
    expected_flows = read_stored_flows(state)
    damage(path := sorted(state.glob(f"{kind}/*/*.parquet"))[2])
    damaged = stoutflow.scan(state=state)
    (gap,) = list_damage_gaps(damaged)
    assert path.name in gap
    assert list_findings(damaged) == list_findings(expected)
    with pytest.warns(UserWarning, match=path.name):
        assert stoutflow.show(state=state, host=HOST).sides["as_client"].flows
    restored = stoutflow.scan(directory, state=state)
    assert not list_damage_gaps(restored) + list_damage_gaps(stoutflow.scan(state=state))
    assert (list_findings(restored), restored.flows) == (list_findings(expected), expected.flows)
    assert read_stored_flows(state).equals(expected_flows)


@pytest.mark.parametrize("kind", ["conversations", "flow_timings", "endpoints"])
def test_damaged_aggregate_is_rebuilt_from_the_records(state, tmp_path, kind):
    expected = stoutflow.scan(create_logs(12 * HOUR).write(tmp_path / "logs"), state=state)
    zero_sector(min(state.glob(f"{kind}/*/*.parquet")))
    rebuilt = stoutflow.scan(state=state)
    assert (list_findings(rebuilt), rebuilt.flows) == (list_findings(expected), expected.flows)
    assert not list_damage_gaps(rebuilt)


def test_thresholds_are_stored_only_if_given_with_logs(state, tmp_path):
    directory = create_logs().write(tmp_path / "logs")
    thresholds = {signal: {"base": -20.0} for signal in ("beacon", "c2")}
    trial = ScanOptions(state=state, thresholds=thresholds)
    expected = list_findings(stoutflow.scan(directory, state=state))
    trial_findings = list_findings(scan(None, trial))
    assert trial_findings != expected
    assert list_findings(stoutflow.scan(state=state)) == expected
    scan(directory, trial)
    assert list_findings(stoutflow.scan(state=state)) == trial_findings


def test_channel_across_midnight_scores_as_in_a_plain_scan(state, tmp_path):
    days = [create_logs(MIDNIGHT + day * DAY, DAY, infected_host=None) for day in (-1, 0)]
    for time in beats(45, MIDNIGHT + 1800, begin=MIDNIGHT - 1800):
        days[time >= MIDNIGHT].tls(time, IMPLANT_NAME, IMPLANT_SERVER, 4444, ask=False)
    directories = [logs.write(tmp_path / str(index)) for index, logs in enumerate(days)]
    for directory in directories:
        report = stoutflow.scan(directory, state=state)
    assert list_findings(report) == list_findings(stoutflow.scan(directories))
    assert [finding.flows for finding in serious(report)] == [80]


@pytest.mark.parametrize("day", [1, 10])
def test_lookup_in_an_earlier_import_verifies_a_name(state, tmp_path, day):
    name, server = "telemetry.mozilla.org", "198.18.7.7"
    first, later = (create_logs(start, infected_host=None) for start in (0, day * DAY))
    first.look_up(60, name, server)
    for time in beats(90, day * DAY + 6 * HOUR, begin=day * DAY):
        later.tls(time, name, server, ask=False)
    stoutflow.scan(first.write(tmp_path / "first"), state=state)
    assert serious(stoutflow.scan(later.write(tmp_path / "later")))
    assert not serious(stoutflow.scan(tmp_path / "later", state=state))


def test_results_of_another_version_are_replaced(state, tmp_path):
    expected = stoutflow.scan(create_logs().write(tmp_path / "logs"), state=state)
    old_paths = set(state.glob("conversations/*/*"))
    with closing(sqlite3.connect(state / "state.db")) as database, database:
        database.execute("UPDATE findings SET made_by = '0.0.1 0', score = 1")
        database.execute(
            "UPDATE settings SET value = ? WHERE key = 'aggregate_version'",
            (json.dumps([0, False, []]),),
        )
    assert list_findings(stoutflow.scan(state=state)) == list_findings(expected)
    assert old_paths.isdisjoint(state.glob("conversations/*/*"))
    with closing(sqlite3.connect(state / "state.db")) as database:
        rows = database.execute("SELECT made_by FROM findings").fetchall()
    assert {made_by.split()[0] for (made_by,) in rows} == {version("stoutflow")}
