"""`watch` on a growing log: it screens between full analyses, and frees its caches daily."""

import json
import sys
from subprocess import run

import pytest
from traffic import HOUR, UNANSWERED, beats, flow, office
from watching import HEADER, events, format_row, read_counters

from stoutflow import scan
from stoutflow.read import follow
from stoutflow.run.live import loop, watcher

STEP_SECONDS = 600
# Each day has 5,000 new server addresses. It prints the size of Polars' dictionary after each day.
DICTIONARY_SCRIPT = """
import sys, polars as pl
from stoutflow.cli import app
from stoutflow.read import follow
from stoutflow.run.live.loop import WatchLoop

follow._LISTING_PAUSE_FACTOR, days = 0, iter(range(5))
def append_day(self, _):
    self._watcher.scan()
    print(pl.Series([""], dtype=pl.Categorical).dtype.categories.to_series().len())
    if (day := next(days, None)) is None:
        return self._stop.set()
    with open(sys.argv[1], "a") as log:
        for n in range(5000):
            server = f"100.{64 + day}.{n // 250}.{n % 250}"
            time = 1715904000 + day * 90000 + n
            log.write(f"{time},1,tcp,10.0.0.5,5000,->,{server},443,FSPA_FSPA,5,5,500,900\\n")
WatchLoop._run_idle_tasks = append_day
app(["watch", sys.argv[1], "--window", "1h", "--keep-summaries", "1d", "--keep-flows", "1d",
     "--alerts", sys.argv[2]])
"""


@pytest.mark.parametrize("min_screened_rows", [0, 10**9], ids=["screened", "full"])
def test_screening_delays_no_alert_and_the_last_report_equals_a_scan(
    log, watch, tmp_path, monkeypatch, min_screened_rows
):
    sweep = (
        flow(8.5 * HOUR + n, "10.0.0.7", f"10.0.1.{n}", 445, **UNANSWERED) for n in range(1, 200)
    )
    rows = [*office(12, 10 * HOUR), *sweep, *(flow(time, port=4444) for time in beats(130))]
    lines, origin = sorted(map(format_row, rows)), flow(0)["start"].timestamp()
    state, alerts, report = (tmp_path / name for name in ("state", "alerts", "report.json"))
    step_ends, alerted_hosts = iter(range(8 * HOUR, 9 * HOUR + 1, STEP_SECONDS)), {}

    def append_step(self, _):
        self._watcher.scan()
        if (end := next(step_ends, None)) is None:
            return self._stop.set()
        alerted_hosts[end - STEP_SECONDS] = {event["src_ip"] for event in events(alerts)}
        log.write_text(HEADER + "".join(x for x in lines if float(x.split(",")[0]) < origin + end))

    log.write_text(HEADER)
    monkeypatch.setattr(watcher, "_MIN_SCREENED_ROWS", min_screened_rows)
    monkeypatch.setattr(follow, "_LISTING_PAUSE_FACTOR", 0)
    monkeypatch.setattr(loop.WatchLoop, "_run_idle_tasks", append_step)
    watch(log, "--state", state, "--alerts", alerts, "--json", report)
    assert alerted_hosts[8.5 * HOUR] == {"10.0.0.5"}
    assert alerted_hosts[8.5 * HOUR + STEP_SECONDS] == {"10.0.0.5", "10.0.0.7"}
    counters = read_counters(state)
    assert (counters["full_scans"] < counters["scans"]) == (not min_screened_rows)
    last, expected = json.loads(report.read_text()), scan(log)
    assert last["flows"] == expected.flows
    assert [(h["ip"], h["score"]) for h in last["hosts"]] == [
        (h.ip, h.score) for h in expected.hosts
    ]


def test_dictionary_of_encoded_text_does_not_grow_with_the_days(log, tmp_path):
    log.write_text(HEADER)  # in a new process, in which no other test's frames are alive
    command = [sys.executable, "-c", DICTIONARY_SCRIPT, log, tmp_path / "alerts"]
    sizes = list(map(int, run(command, capture_output=True, text=True, check=True).stdout.split()))
    assert len(sizes) == 6
    assert 5000 < max(sizes) < 20_000
