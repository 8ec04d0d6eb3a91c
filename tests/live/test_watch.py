"""`watch` from end to end: findings, kills, signals and feeds."""

import gzip
import json
import lzma
import multiprocessing
import os
import random
import resource
import signal
import socket
import struct
import subprocess
import time
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pytest
from command import FRESH, forked
from receivers import run_syslog_server
from traffic import HOUR, UNANSWERED, flow
from watching import (
    HEADER,
    LINES,
    ROWS,
    events,
    format_row,
    read_alert_ids,
    read_counters,
    wait_until,
)

from stoutflow import scan
from stoutflow.errors import InputError
from stoutflow.read import follow
from stoutflow.report.json import write_json
from stoutflow.run.live.watcher import Watcher

# With short polls and commits, a kill within a fraction of a second can fall anywhere in the loop.
FAST_WATCH_SCRIPT = """
from stoutflow.cli import app
from stoutflow.run.live import loop
loop._POLL_SECONDS, loop._COMMIT_SECONDS = 0.01, 0.02
app(["watch", *map(str, args)])
"""
PIPE_SCRIPT = """
import sys
from stoutflow.cli import main
os.dup2(os.open(pipe, os.O_RDONLY), 0)
sys.stdin, sys.argv = open(0), ["stoutflow", command, "-"]
main()
"""
FORK_SERVER = multiprocessing.get_context("forkserver")  # which imports the modules once
FORK_SERVER.set_forkserver_preload(["pytest", "stoutflow.cli", "stoutflow.run.live.loop"])


def start_watch(*args, **options):
    command = [*(FRESH if "preexec_fn" in options else forked()), "watch", *map(str, args)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


@contextmanager
def run_then_kill(*args):
    process = FORK_SERVER.Process(target=exec, args=(FAST_WATCH_SCRIPT, {"args": args}))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def list_findings(hosts):
    return [(h["ip"], h["score"], [e["summary"] for e in h["evidence"]]) for h in hosts]


def test_scenario_6_ends_with_scans_findings(data, watch, tmp_path):
    path, report_path = tmp_path / "first-half-hour", tmp_path / "last.json"
    with lzma.open(data / "ctu13/s06-menti.binetflow.xz") as whole:
        path.write_bytes(b"".join(islice(whole, 140_000)))
    watch(path, "--once", "--alerts", tmp_path / "alerts", "--json", report_path)
    write_json(scan(path), tmp_path / "scan.json")
    actual, scans = (json.loads(file.read_text()) for file in (report_path, tmp_path / "scan.json"))
    assert actual["flows"] == scans["flows"]
    for side in ("hosts", "outside"):
        assert list_findings(actual[side]) == list_findings(scans[side])
    serious = {host["ip"] for host in scans["hosts"] if host["severity"] in ("high", "medium")}
    assert "147.32.84.165" in serious
    assert "147.32.84.165" in {event["src_ip"] for event in events(tmp_path / "alerts")}


def test_backlog_alerts_immediately_and_once(log, watch, tmp_path):
    late = [
        format_row(flow(4 * HOUR + n, "10.0.0.8", f"10.0.2.{n}", 445, **UNANSWERED))
        for n in range(200)
    ]
    log.write_text(HEADER + "".join([*LINES, *late]))
    alerts_path, whole = tmp_path / "alerts", tmp_path / "whole"
    options = (log, "--state", tmp_path / "state", "--alerts", alerts_path)
    with run_then_kill(*options):
        wait_until(lambda: alerts_path.exists() and "10.0.0.8" in alerts_path.read_text())
    watch(*options, "--once")
    watch(log, "--once", "--alerts", whole)
    assert read_alert_ids(alerts_path) == read_alert_ids(whole)


def test_last_report_equals_a_scan_with_one_alert_per_finding(log, watch, tmp_path):
    alerts_path, report_path = tmp_path / "alerts", tmp_path / "last.json"
    watch(log, "--once", "--alerts", alerts_path, "--json", report_path)
    scores = [(host["ip"], host["score"]) for host in json.loads(report_path.read_text())["hosts"]]
    assert scores == [(host.ip, host.score) for host in scan(log).hosts]
    alerts = {event["stoutflow"]["id"]: event for event in events(alerts_path)}
    assert sorted(
        (e["src_ip"], e["dest_port"], e["alert"]["severity"]) for e in alerts.values()
    ) == [
        ("10.0.0.5", 4444, 1),
        ("10.0.0.7", 445, 1),
    ]
    assert len(events(alerts_path)) <= 5
    assert events(alerts_path, "stats")[-1]["stats"]["stoutflow"]["read"] == len(LINES)


def test_random_kills_and_rotation_lose_and_repeat_nothing(log, watch, tmp_path):
    def options(name):
        outputs = ("--state", "--flows", "--alerts")
        return [log, *(word for o in outputs for word in (o, tmp_path / f"{name}{o}"))]

    watch(*options("whole"), "--once")
    log.write_text(HEADER)
    rng, text = random.Random(0), "".join(LINES)
    cuts = sorted(rng.sample(range(len(text)), 12))
    for iteration, (begin, end) in enumerate(zip([0, *cuts], [*cuts, len(text)], strict=True)):
        chunk = text[begin:end]
        wal = tmp_path / "broken--state/state.db-wal"
        before = wal.stat().st_mtime_ns if iteration else 0
        with run_then_kill(*options("broken")):
            wait_until(lambda w=wal, b=before: w.exists() and w.stat().st_mtime_ns != b)
            with log.open("a") as file:
                file.write(chunk)  # often ends within a row
            time.sleep(rng.uniform(0, 0.3))
        if iteration % 3 == 2:
            whole, _, rest = log.read_text().rpartition("\n")
            rotated = log.with_name(f"flows.csv.{iteration}")
            if iteration % 2:  # renamed
                log.write_text(whole + "\n")
                log.rename(rotated)
            else:  # copied, compressed, and truncated
                Path(f"{rotated}.gz").write_bytes(gzip.compress(f"{whole}\n".encode()))
            log.write_text(HEADER + rest)
    watch(*options("broken"), "--once")
    flows = [(tmp_path / f"{name}--flows").read_text() for name in ("whole", "broken")]
    assert len(flows[0].splitlines()) == len(LINES)
    assert flows[0] == flows[1]
    assert read_alert_ids(tmp_path / "whole--alerts") == read_alert_ids(tmp_path / "broken--alerts")
    assert read_counters(tmp_path / "broken--state")["read"] == len(LINES)


def test_moved_log_is_read_to_its_end_and_sigterm_flushes_flows(log, watch, tmp_path):
    state, flows = tmp_path / "state", tmp_path / "flows.jsonl"
    log.write_text(HEADER + "".join(LINES[:100]))
    with run_then_kill(log, "--state", state, "--flows", flows) as process:
        wait_until(lambda: read_counters(state).get("read") == 100)
        with pytest.raises(InputError, match="in use"):
            watch(log, "--state", state)
        with log.open("a") as file:
            file.write("".join(LINES[100:200]))
        log.rename(tmp_path / "archive")
        log.write_text(HEADER + "".join(LINES[200:300]))
        wait_until(lambda: read_counters(state).get("read") == 300)
        process.terminate()
        process.join()
    assert process.exitcode == 0
    assert len(flows.read_text().splitlines()) == 300


def test_wrong_clocks_neither_flush_nor_stall_the_window(log, watch, tmp_path):
    misdated = [format_row(flow(years * 365 * 24 * HOUR, "10.0.0.9")) for years in (-30, 0.5, 60)]
    log.write_text(HEADER + "".join([*LINES[:900], *misdated, *LINES[900:]]))
    alerts_path, report_path = tmp_path / "alerts", tmp_path / "last.json"
    watch(log, "--once", "--alerts", alerts_path, "--json", report_path)
    # Like any late rows, those that are dated in the past are scanned once, with the period.
    assert json.loads(report_path.read_text())["flows"] == len(LINES) + 2
    assert {event["src_ip"] for event in events(alerts_path)} == {"10.0.0.5", "10.0.0.7"}
    assert events(alerts_path, "stats")[-1]["stats"]["stoutflow"]["late"] == 3


def test_a_backlog_that_is_longer_than_the_window_is_not_late(log, watch, tmp_path):
    log.write_text(HEADER + "".join(format_row(flow(n * HOUR / 4)) for n in range(120)))
    watch(log, "--once", "--alerts", tmp_path / "alerts")
    assert events(tmp_path / "alerts", "stats")[-1]["stats"]["stoutflow"]["late"] == 0


def test_logs_that_are_shipped_late_are_scanned_once_read_but_only_once_a_step(
    log, watch, tmp_path, monkeypatch, capsys
):
    state, pauses, scans = tmp_path / "state", iter([0, 601, 0]), []
    log.write_text(HEADER + "".join(LINES[:50]))

    def append_row(self):
        scans.append(read_counters(state)["scans"])
        self._last_scan_time -= next(pauses)
        with log.open("a") as file:
            file.write(LINES[50 + len(scans)])

    monkeypatch.setattr(Watcher, "scan_if_overdue", append_row)
    monkeypatch.setattr(follow, "_LISTING_PAUSE_FACTOR", 0)
    with pytest.raises(StopIteration):
        watch(log, "--state", state)
    assert scans == [1, 1, 2, 2]
    assert capsys.readouterr().err.count("Not looked at: No DNS, TLS or HTTP names") == 1


def test_window_bounds_the_report_and_a_backlog_still_alerts(log, watch, tmp_path):
    state, report_path, alerts = tmp_path / "state", tmp_path / "last.json", tmp_path / "alerts"
    watch(
        log, "--once", "--window", "1h", "--state", state, "--json", report_path, "--alerts", alerts
    )
    assert 0 < json.loads(report_path.read_text())["flows"] < len(LINES) / 3
    assert "10.0.0.7" in {event["src_ip"] for event in events(alerts)}
    assert scan(state=state).flows == len(LINES)


def test_max_records_triggers_a_scan_and_loses_nothing(log, watch, tmp_path):
    state, report_path = tmp_path / "state", tmp_path / "last.json"
    watch(log, "--once", "--max-records", 1000, "--state", state, "--json", report_path)
    assert read_counters(state)["scans"] >= 1
    assert json.loads(report_path.read_text())["flows"] == len(LINES)


def test_sighup_reloads_indicators_and_continues(log, tmp_path):
    state, listed, alerts_path = tmp_path / "state", tmp_path / "listed", tmp_path / "alerts"
    listed.write_text("192.0.2.200\n")
    with run_then_kill(log, "--state", state, "--ioc", listed, "--alerts", alerts_path) as process:
        wait_until(lambda: events(alerts_path))
        listed.write_text(f"{ROWS[0]['dst_ip']}\n")
        os.kill(process.pid, signal.SIGHUP)
        wait_until(lambda: any(e["stoutflow"]["signal"] == "ioc" for e in events(alerts_path)))
        assert process.is_alive()


@pytest.mark.parametrize(
    ("command", "name"), [("scan", "SIGHUP"), ("watch", "SIGQUIT"), ("watch", "SIGUSR1")]
)
def test_no_signal_leaves_temporary_files(tmp_path, command, name):
    (scratch := tmp_path / "scratch").mkdir()
    setup = "from stoutflow.execution import dataset, executor\n"
    setup += "dataset.PARTITION_ROWS, executor.MAX_RESIDENT_BYTES = 100, 0\n"
    code = f"import os; os.environ['TMPDIR'] = {str(scratch)!r}\n{setup}{PIPE_SCRIPT}"
    os.mkfifo(pipe := tmp_path / "pipe")
    process = FORK_SERVER.Process(target=exec, args=(code, {"command": command, "pipe": str(pipe)}))
    process.start()
    with pipe.open("w") as feed:
        feed.write(HEADER + "".join(LINES))  # more than a pipe holds unread
        feed.flush()
        os.kill(process.pid, getattr(signal, name))
    process.join(60)
    assert process.exitcode is not None
    assert not list(scratch.iterdir())


def test_pipe_is_read_incrementally_and_a_changed_allowlist_applies(tmp_path):
    state, allow, alerts_path = tmp_path / "state", tmp_path / "allow", tmp_path / "alerts"
    allow.write_text("")
    with start_watch(
        "-", "--state", state, "--allow", allow, "--alerts", alerts_path, stdin=subprocess.PIPE
    ) as process:
        process.stdin.write(HEADER + "".join(LINES[:50]))
        process.stdin.flush()
        wait_until(lambda: read_counters(state).get("read") == 50)
        allow.write_text("host=10.0.0.5\n")
        process.communicate("".join(LINES[50:]))
    assert {event["src_ip"] for event in events(alerts_path)} == {"10.0.0.7"}


def test_alerts_are_spooled_while_the_syslog_server_is_down(log, watch, tmp_path):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        target = f"syslog+tcp://127.0.0.1:{server.getsockname()[1]}"
        command = (log, "--once", "--state", tmp_path / "state", "--alerts", target)
        with pytest.raises(InputError, match="not delivered"):
            watch(*command)
    with run_syslog_server(port=int(target.rpartition(":")[2])) as (_, messages):
        assert "refused" in watch(*command).err
    received = "\n".join(messages)
    assert received.startswith(("<171>1 ", "<172>1 "))
    sent = [json.loads(message.partition(" - - - ")[2]) for message in received.splitlines()]
    assert {event.get("src_ip") for event in sent} == {"10.0.0.5", "10.0.0.7", None}


def test_a_full_disk_is_reported_and_loses_nothing(log, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))

    flows = tmp_path / "flows.jsonl"
    options = (
        log,
        "--once",
        "--state",
        tmp_path / "state",
        "--flows",
        flows,
        "--alerts",
        tmp_path / "a",
    )
    with start_watch(*options, preexec_fn=limit_file_size) as process:
        assert "waiting for room" in process.stderr.readline()
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        process.communicate()
    assert process.returncode == 0
    assert len(flows.read_text().splitlines()) == len(LINES)


def test_invalid_arguments_are_refused(log, watch, tmp_path):
    for cause, args in {
        "nothing to watch": (),
        "read back": (log.parent, "--flows", log.parent / "out.jsonl"),
        "other files": ("-", "--state", log.parent),
        "syslog://": (log, "--alerts", "http://127.0.0.1/"),
        "absent.mmdb": (log, "--asn", tmp_path / "absent.mmdb"),
        "nothing could be scanned: no flow involves": (log, "--once", "--local", "172.16.0.0/12"),
        "would mix": (log, "--flows", "-"),
        "two outputs": (log, "--flows", tmp_path / "out", "--alerts", tmp_path / "out"),
    }.items():
        with pytest.raises(InputError, match=cause):
            watch(*args)


def test_idle_piped_capture_is_flushed_by_sigterm(data, tmp_path):
    state, flows, capture = (
        tmp_path / "state",
        tmp_path / "flows.jsonl",
        data / "captures/apps/skype.pcap",
    )
    with start_watch("-", "--state", state, "--flows", flows, stdin=subprocess.PIPE) as process:
        process.stdin.buffer.write(capture.read_bytes())  # more than a pipe holds unread
        process.stdin.flush()
        process.terminate()
        assert process.wait(60) == 0
    packets = sum(json.loads(row)["packets"] for row in flows.read_text().splitlines())
    assert packets == 3069  # by tshark


def test_names_in_a_followed_zeek_log_reach_alerts_and_allow_rules(log, watch, tmp_path):
    ssl = {"ts": ROWS[0]["start"].timestamp(), "uid": "C1", "server_name": "up.vendor.example"}
    ssl |= {"id.orig_h": "10.0.0.5", "id.orig_p": 1, "id.resp_h": "203.0.113.9", "id.resp_p": 4444}
    log.with_name("ssl.log").write_text(json.dumps(ssl) + "\n")
    assert "up.vendor.example" in watch(log.parent, "--once").out
    (tmp_path / "allow").write_text("name=vendor.example\n")
    assert "10.0.0.5" not in watch(log.parent, "--once", "--allow", tmp_path / "allow").out


def test_netflow_on_loopback_becomes_flows(tmp_path):
    flows = tmp_path / "flows.jsonl"
    header = struct.pack("!HHIIIIBBH", 5, 1, 10_000, 1_715_932_800, 0, 0, 0, 0, 0)
    addresses = socket.inet_aton("10.0.0.5") + socket.inet_aton("203.0.113.9")
    record = addresses + struct.pack("!8xIIIIHHxBB9x", 3, 180, 5000, 6000, 50000, 443, 2, 6)
    with start_watch("--listen", 0, "--flows", flows, stdout=subprocess.DEVNULL) as process:
        *_, host, _, port = process.stderr.readline().rstrip(".\n").split()
        assert host == "127.0.0.1"
        with socket.socket(type=socket.SOCK_DGRAM) as exporter:
            exporter.sendto(header + record, (host, int(port)))
        process.terminate()
        process.communicate()
    (row,) = map(json.loads, flows.read_text().splitlines())
    assert (row["dst_ip"], row["src_bytes"], row["start"][:19]) == (
        "203.0.113.9",
        180,
        "2024-05-17T07:59:55",
    )
