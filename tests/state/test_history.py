"""A state: what it stores, what its history shows, and what retention deletes. All synthetic."""

import gzip
import json
import shutil
import sqlite3
import stat
from dataclasses import replace

import pandas as pd
import pytest
from command import stoutflow as run
from traffic import HOUR, T0, beats
from zeek import DAY, Logs, serious

import stoutflow
from stoutflow.run.scan import scan
from stoutflow.run.scanner import ScanOptions
from stoutflow.state.migration import open_state, read_state
from stoutflow.state.retention import Retention, apply_retention

HOSTS = [f"10.0.0.{n}" for n in range(1, 25)]
MIDNIGHT, DAYS = -8 * HOUR, 5  # the first, in seconds after T0
SLOW, OLD, SUPPLIER, OUTBREAK = (f"{word}-example.net" for word in ("slow", "old", "erp", "worm"))


def create_day(day):
    logs, start = Logs(day), MIDNIGHT + day * DAY + 1
    for n, host in enumerate(HOSTS):
        for time in logs.at_random(1800, start + DAY - 60, start):
            logs.tls(time, "www.google.com", "198.18.0.1", host=host)
        if 4 <= n < 10:
            for time in beats(1800, start + DAY - 60, begin=start + n):
                logs.tls(time, SUPPLIER, "203.0.113.3", host=host)
        if n >= 10 and day == DAYS - 1:
            for time in logs.at_random(900, start + DAY - 60, start + 12 * HOUR):
                logs.tls(time, OUTBREAK, "203.0.113.4", host=host)
    for n in range(3):
        logs.tls(
            start + 8 * HOUR * (n + logs.rng.uniform(0.4, 0.6)), SLOW, "203.0.113.1", host=HOSTS[0]
        )
    for time in logs.at_random(400, start + DAY - 60, start):
        logs.tls(time, OLD, "203.0.113.2", host=HOSTS[1])
    if day == 0:
        logs.tls(start + HOUR, "cdn.once-example.org", "203.0.113.5", host=HOSTS[2])
        logs.look_up(start + HOUR, "blocked-example.org", host=HOSTS[3])
    return logs


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    directory = tmp_path_factory.mktemp("logs")
    return [create_day(day).write(directory / str(day)) for day in range(DAYS)]


@pytest.fixture(scope="module")
def daily_scans(days, tmp_path_factory):
    """A state with one import for each day, whose alerts are in a sibling file, and the reports."""
    state = tmp_path_factory.mktemp("fed") / "state"
    options = ScanOptions(state=state, alerts=str(state.with_name("eve")))
    return state, [scan(day, options) for day in days]


@pytest.fixture
def state(daily_scans, tmp_path):
    return shutil.copytree(daily_scans[0], tmp_path / "state")


def list_sites(report):
    return {(finding.selector.host, *finding.domains) for finding in serious(report)}


def list_findings(report):
    return [replace(finding, id="") for host in report.hosts for finding in host.evidence]


def test_history_shows_a_slow_channel_and_an_outbreak_and_clears_a_supplier(daily_scans):
    first, last = daily_scans[1][0], daily_scans[1][-1]
    assert (HOSTS[0], SLOW) not in list_sites(first)
    assert list_sites(last) == {
        (HOSTS[0], SLOW),
        (HOSTS[1], OLD),
        *((h, OUTBREAK) for h in HOSTS[10:]),
    }
    assert set(last.incidents[0].hosts) == set(HOSTS[10:])


def test_a_log_of_several_days_is_its_own_history(days, daily_scans):
    assert list_sites(stoutflow.scan(days)) == list_sites(daily_scans[1][-1])


@pytest.mark.parametrize("stored", [False, True])
def test_a_time_with_no_logs_is_no_history(tmp_path, stored):
    logs = Logs().browse(HOSTS[:2], 4 * HOUR)
    for time in beats(600, 90 * DAY + 8 * HOUR, begin=90 * DAY):
        logs.tls(time, OLD, "203.0.113.2")
    (finding,) = serious(logs.scan(tmp_path, state=tmp_path / "state" if stored else None))
    assert (finding.domains, "new" in (finding.signal, *finding.also)) == ((OLD,), False)


def test_day_without_names_is_a_coverage_gap(days, tmp_path):
    shutil.copy(days[0] / "conn.log", tmp_path / "flows.log")
    report = stoutflow.scan([tmp_path / "flows.log", days[1]], state=tmp_path / "state")
    (gap,) = report.blind_spots
    assert (gap.kind, gap.why[:16]) == ("no names", "Until 2024-05-17")


def test_lookups_of_a_name_are_shown_when_they_were_made(tmp_path):
    logs = Logs().browse(HOSTS[:1], 12 * HOUR)
    for hour in (1, 1.5, 6, 11):
        logs.look_up(hour * HOUR, "blocked-example.org")
    logs.scan(tmp_path, state=tmp_path / "state")
    (side_report,) = stoutflow.show(
        state=tmp_path / "state", peer="blocked-example.org"
    ).sides.values()
    assert [count for count in side_report.timeline if count] == [2, 1, 1]


def test_persistent_finding_keeps_its_id_and_score(daily_scans):
    first, last = (
        next(finding for finding in serious(report) if finding.domains == (OLD,))
        for report in (daily_scans[1][0], daily_scans[1][-1])
    )
    assert (first.status, last.status, last.trend) == ("new", "known", "steady")
    assert (last.id, last.first_seen) == (first.id, first.first_seen)
    assert last.score >= first.score >= 0.8
    assert last.flows == sum(
        row["id.resp_h"] == "203.0.113.2"
        for day in range(DAYS)
        for row in create_day(day).rows["conn"]
    )
    assert {
        finding.status for finding in serious(daily_scans[1][-1]) if finding.domains == (OUTBREAK,)
    } == {"new"}


def test_order_and_repeats_change_nothing(days, daily_scans, tmp_path):
    copy = tmp_path / "copy"
    copy.mkdir()
    for log in days[1].iterdir():
        (copy / f"{log.name}.gz").write_bytes(gzip.compress(log.read_bytes()))
    late_names = [days[2] / "dns.log", days[2] / "ssl.log"]
    shutil.copy(days[2] / "conn.log", tmp_path / "flows.log")
    for arguments in (
        [days[4], days[1], tmp_path / "flows.log"],
        [copy, days[0], days[3], *late_names],
    ):
        report = stoutflow.scan(arguments, state=tmp_path / "state")
    assert list_findings(report) == list_findings(daily_scans[1][-1])
    assert report.flows == daily_scans[1][-1].flows


def test_imported_logs_are_not_read_again(days, daily_scans, state):
    before = sorted(state.rglob("*.parquet"))
    report = stoutflow.scan(days[0].parent, state=state)
    assert (report.input.read, report.input.known_files) == (0, 3 * DAYS)
    assert sorted(state.rglob("*.parquet")) == before
    assert list_findings(report) == list_findings(daily_scans[1][-1])


def test_log_across_midnight_equals_a_plain_scan(tmp_path):
    logs = Logs().browse(HOSTS, 20 * HOUR)
    for time in beats(300, 19 * HOUR, begin=12 * HOUR):
        logs.tls(time, OLD, "203.0.113.2")
    plain, stored = logs.scan(tmp_path), logs.scan(tmp_path, state=tmp_path / "state")
    assert [replace(finding, status=None, trend=None) for finding in serious(stored, 0)] == serious(
        plain, 0
    )
    assert (stored.flows, stored.period) == (plain.flows, plain.period)


def test_pandas_opens_the_partitions(days, state):
    flows = pd.concat(map(pd.read_parquet, state.glob("flows/*/*.parquet")))
    assert len(flows) == sum(len((day / "conn.log").read_text().splitlines()) for day in days)
    assert set(flows["src_ip"]) == set(HOSTS)


def test_retention_counts_a_file_that_is_still_in_memory(state):
    with open_state(state) as writer:
        file = writer.list_files("flows")[-1]
        writer.add_file(file, writer.read_table(file.name))
        apply_retention(writer)
        assert all((state / name).is_file() for name in writer.files)


def test_spoofed_flood_is_stored_whole_and_hides_nothing(tmp_path):
    logs, unanswered = (
        create_day(0),
        {"conn_state": "S0", "history": "S", "orig_pkts": 1, "resp_pkts": 0},
    )
    for n in range(30_000):
        logs.connect(n / 100, HOSTS[5], 80, f"100.0.{n // 250}.{n % 250}", 40, 0, **unanswered)
    report = logs.scan(tmp_path, state=tmp_path / "state")
    assert (HOSTS[1], OLD) in list_sites(report)
    assert [finding.signal for host in report.outside for finding in host.evidence] == ["spoofed"]
    assert report.flows == len(logs.rows["conn"])


def test_import_larger_than_the_buffers_stores_each_row_once(
    days, daily_scans, tmp_path, monkeypatch
):
    monkeypatch.setattr("stoutflow.state.imports._MAX_BUFFERED_ROWS", 140)
    monkeypatch.setattr("stoutflow.state.aggregates._MAX_BUFFERED_ROWS", 1000)
    monkeypatch.setattr("stoutflow.execution.dataset.PARTITION_ROWS", 2000)
    copy = shutil.copytree(days[0], tmp_path / "copy")
    report = stoutflow.scan([days[0], copy], state=tmp_path / "state")
    assert list_findings(report) == list_findings(daily_scans[1][0])
    with read_state(tmp_path / "state") as state:
        files = state.list_files("flows")
    assert sum(file.rows for file in files) == len(create_day(0).rows["conn"])


@pytest.mark.parametrize("stored", [False, True])
def test_flood_of_names_evicts_no_listed_name(tmp_path, stored):
    logs = Logs()
    for n in range(100):
        logs.tls(n, f"site-{n}.example.net", "203.0.113.7")
    logs.look_up(200, "a.blocked-example.org")
    (tmp_path / "listed").write_text("blocked-example.org\n")
    report = logs.scan(
        tmp_path, ioc=tmp_path / "listed", state=tmp_path / "state" if stored else None
    )
    assert [finding.domains for finding in serious(report)] == [("blocked-example.org",)]


def test_readers_keep_their_snapshot_during_a_write(days, daily_scans, state):
    with open_state(state) as writer:
        assert list_findings(stoutflow.scan(state=state)) == list_findings(daily_scans[1][-1])
        with pytest.raises(stoutflow.InputError, match="in use"):
            stoutflow.scan(days[0], state=state)
        with read_state(state) as reader:
            file = reader.list_files("flows")[0]
            writer.remove_file(file)
            writer.commit()
            assert reader.read_table(file.name).height == file.rows
        writer.commit()
        assert not (state / file.name).exists()


@pytest.mark.parametrize(
    "query", [{"peer": SUPPLIER}, {"peer": "203.0.113.3"}, {"host": HOSTS[0], "port": 443}]
)
def test_show_needs_no_input(days, state, query):
    stored, direct = (
        stoutflow.show(state=state, top=3, **query),
        stoutflow.show(days[0].parent, top=3, **query),
    )
    for side in direct.sides:
        actual, expected = (
            {
                (t.client, t.server, t.flows, t.first_seen, t.other_hosts, t.first_flows[0])
                for t in report.sides[side].conversations
                if t.port == 443
            }
            for report in (stored, direct)
        )
        assert stored.sides[side].flows == direct.sides[side].flows
        assert {conversation[1:3] for conversation in actual} == {
            conversation[1:3] for conversation in expected
        }
        assert actual == expected or "peer" in query


def test_new_indicators_match_expired_flows(state, tmp_path):
    (state / "flows/notes.txt").write_text("mine")
    scan(None, ScanOptions(state=state, retention=Retention(keep=2 * DAY)))
    assert len(list(state.glob("flows/2024*"))) == 2
    assert (state / "flows/notes.txt").exists()
    (tmp_path / "ioc").write_text("once-example.org\nblocked-example.org\n203.0.113.1\n")
    for _ in range(2):
        options = ("--state", state, "--ioc", tmp_path / "ioc", "--alerts", tmp_path / "eve")
        text = run("scan", *options, "--html", tmp_path / "page.html").stdout
    alerts = [json.loads(line) for line in (tmp_path / "eve").read_text().splitlines()]
    hits = {a["src_ip"]: a["stoutflow"] for a in alerts if a["stoutflow"]["signal"] == "ioc"}
    assert sum(a["stoutflow"]["signal"] == "ioc" for a in alerts) == 3
    assert {host: hit["flows"] for host, hit in hits.items()} == {
        HOSTS[0]: 15,
        HOSTS[2]: 1,
        HOSTS[3]: 0,
    }
    assert text.index("New") < text.index("All hosts")
    conversations = (
        stoutflow.show(state=state, peer="once-example.org").sides["as_server"].conversations
    )
    assert {conversation.client for conversation in conversations} == {HOSTS[2]}


def test_size_limit_retains_the_latest_day_and_is_stored(state):
    report = scan(None, ScanOptions(state=state, retention=Retention(keep_size=1)))
    assert {path.name for path in state.glob("*/2024*")} == {f"{T0.date().replace(day=21)}"}
    assert (HOSTS[1], OLD) in list_sites(report) & list_sites(stoutflow.scan(state=state))
    with sqlite3.connect(state / "state.db") as db:
        assert db.execute("SELECT value FROM settings WHERE key = 'keep_size'").fetchall() == [
            ("1",)
        ]


def test_outlier_timestamp_expires_nothing(days, daily_scans, state, tmp_path):
    logs = Logs()
    logs.connect(400 * DAY, "203.0.113.200")
    assert list_sites(logs.scan(tmp_path, state=state)) == list_sites(daily_scans[1][-1])
    assert len(list(state.glob("flows/2024*"))) == DAYS


def test_state_is_readable_only_by_its_owner(days, tmp_path):
    (tmp_path / "state").mkdir(0o755)
    stoutflow.scan(days[0], state=tmp_path / "state")
    modes = {stat.S_IMODE(p.stat().st_mode) for p in (tmp_path / "state", *tmp_path.rglob("*"))}
    assert modes == {0o600, 0o700}


def test_bad_input_changes_nothing(days, state, tmp_path):
    before = sorted(state.rglob("*.parquet"))
    (tmp_path / "junk").write_text("no log\n")
    with pytest.raises(stoutflow.InputError):
        stoutflow.scan([create_day(9).write(tmp_path / "9"), tmp_path / "junk"], state=state)
    assert sorted(state.rglob("*.parquet")) == before
    with pytest.raises(stoutflow.InputError, match="holds no state"):
        stoutflow.scan(state=tmp_path / "absent")


def test_watch_alerts_on_the_findings_of_a_scan(days, daily_scans, tmp_path):
    def read_alert_ids(path):
        events = [json.loads(line) for line in path.read_text().splitlines()]
        return {event["stoutflow"]["id"] for event in events if event["event_type"] == "alert"}

    run("watch", days[0].parent, "--once", "--state", tmp_path / "s", "--alerts", tmp_path / "eve")
    # The first daily scans alerted on the supplier too, before its history could clear it.
    expected = {finding.id for finding in serious(daily_scans[1][-1])}
    assert (
        set()
        < expected
        == read_alert_ids(tmp_path / "eve")
        <= read_alert_ids(daily_scans[0].with_name("eve"))
    )
