"""What a state retains between runs, and the errors when it cannot."""

import json
from datetime import UTC, datetime

import pytest
from traffic import HOUR, flow
from watching import HEADER, LINES, events, format_row, read_counters

from stoutflow.errors import InputError
from stoutflow.run.live import loop
from stoutflow.state.migration import open_state


@pytest.mark.parametrize("content", [None, b"PAR1"])
def test_corrupt_database_is_refused_and_nothing_is_deleted(log, watch, tmp_path, content):
    state = tmp_path / "state"
    log.write_text(HEADER + "".join(LINES[:5]))
    watch(log, "--once", "--state", state)
    path = state / "state.db"
    path.write_bytes(content) if content else path.unlink()
    before = set(state.rglob("*"))
    with pytest.raises(InputError, match=path.name):
        watch(log, "--once", "--state", state)
    assert set(state.rglob("*")) == before


@pytest.mark.parametrize("content", [None, b"PAR1"])
def test_damaged_flow_file_is_logged_and_watch_continues(log, watch, tmp_path, content):
    state = tmp_path / "state"
    log.write_text(HEADER + "".join(LINES[:5]))
    watch(log, "--once", "--state", state)
    path = min(state.glob("flows/*/*.parquet"))
    path.write_bytes(content) if content else path.unlink()
    log.write_text(HEADER + "".join(LINES))
    assert f"{path.name} is missing or damaged" in watch(log, "--once", "--state", state).err
    assert read_counters(state)["read"] == len(LINES)


def run_and_crash(monkeypatch, watch, *args):
    """Run `watch` until it has committed all that it has read, and then raise."""

    def commit_and_raise(self, _):
        self._commit()
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(loop.WatchLoop, "_run_idle_tasks", commit_and_raise)
        watch(*args)


def test_flows_stay_spooled_during_a_run_without_that_output(log, watch, tmp_path, monkeypatch):
    flows, options = tmp_path / "flows", (log, "--state", tmp_path / "state")
    run_and_crash(monkeypatch, watch, *options, "--flows", flows)
    assert "--flows" in watch(*options, "--once").err
    watch(*options, "--once", "--flows", flows)
    assert len(flows.read_text().splitlines()) == len(LINES)


def test_names_read_since_the_last_scan_survive_a_crash(log, watch, tmp_path, monkeypatch):
    options, rows = (log.parent, "--state", tmp_path / "state"), log.read_text()
    ssl = {"ts": flow(0)["start"].timestamp(), "uid": "C1", "server_name": "up.vendor.example"}
    ssl |= {"id.orig_h": "10.0.0.5", "id.orig_p": 1, "id.resp_h": "203.0.113.9", "id.resp_p": 4444}
    log.with_name("ssl.log").write_text(json.dumps(ssl) + "\n")
    log.write_text(HEADER)
    run_and_crash(monkeypatch, watch, *options)
    log.write_text(rows)
    assert "up.vendor.example" in watch(*options, "--once").out


def test_relative_since_is_resolved_once(log, watch, tmp_path, monkeypatch):
    options = (log, "--once", "--since", "24h", "--state", tmp_path / "state")
    log.write_text(HEADER)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "parse_timestamp", lambda *_: datetime(2024, 5, 1, tzinfo=UTC))
        assert "No flow records" in watch(*options).err
    log.write_text(HEADER + "".join(LINES[:5]))
    watch(*options)
    assert read_counters(tmp_path / "state")["outside_range"] == 0


def test_a_burst_from_the_far_future_does_not_flush_the_window(log, watch, tmp_path):
    options = (log, "--once", "--state", tmp_path / "state", "--json", tmp_path / "last")
    watch(*options)
    with log.open("a") as file:
        file.writelines(format_row(flow(60 * 365 * 24 * HOUR + n, "10.0.0.9")) for n in range(150))
    watch(*options)
    assert json.loads((tmp_path / "last").read_text())["flows"] == len(LINES)


def test_three_flows_are_scanned_and_written(log, watch, tmp_path):
    log.write_text(HEADER + "".join(LINES[:3]))
    printed = watch(log, "--once", "--flows", "-", "--alerts", tmp_path / "alerts").out
    assert len(printed.splitlines()) == 3
    stats = events(tmp_path / "alerts", "stats")[-1]["stats"]["stoutflow"]
    assert (stats["scans"], stats["late"]) == (1, 0)


def test_stats_sum_drops_and_evictions_but_not_gauges():
    collector_counts = {"datagrams_dropped_by_queue": 2, "datagrams_dropped_by_kernel": 3}
    collector_counts |= {"domains_evicted": 4, "sampling_rate": 100}
    with open_state(None) as state:
        state.increment_counter("evicted", 1)
        for _ in range(2):  # runs
            (counters := loop.FeedCounters(state, print)).update([], collector_counts)
    stats = counters.get_stats()
    assert (stats["dropped"], stats["evicted"], stats["sampling_rate"]) == (10, 9, 100)
