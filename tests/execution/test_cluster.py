"""A real scheduler and two worker processes on loopback, against one process."""

import gzip
import json
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import polars as pl
import psutil
import pytest
from command import stoutflow as run
from distributed import Client, LocalCluster
from outbreak import infected_office, office_model
from packets import build_pcap, build_tcp_session
from polars.testing import assert_frame_equal

import stoutflow
from stoutflow import InputError
from stoutflow.execution import cluster, flows
from stoutflow.execution.flows import open_flows
from stoutflow.files.inputs import Input
from stoutflow.read.options import ReadOptions
from stoutflow.report.table import write_table
from stoutflow.run.scan import scan
from stoutflow.run.scanner import ScanOptions

ZEEK = "ts uid id.orig_h id.orig_p id.resp_h id.resp_p proto duration conn_state orig_pkts orig_ip_bytes resp_pkts resp_ip_bytes"  # noqa: E501


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
        ) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def address(client, monkeypatch):
    monkeypatch.setattr(flows, "_SHARD_BYTES", 100_000)
    return client.scheduler.address


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Damaged at lines 2000 and 4000, and cut short."""
    path = tmp_path_factory.mktemp("cluster") / "flows.csv"
    write_table([infected_office(seed=1)], path)
    lines = path.read_text().splitlines(keepends=True)
    lines[1999], lines[3999] = "damage\n", "more damage\n"
    path.write_text("".join(lines)[:-40])
    return path


def format_zeek_log(rows, order=1):
    lines = [["#fields", *ZEEK.split()[::order]]]
    for n in rows:
        ends = f"10.0.0.{n % 7} {1024 + n} 203.0.113.{n % 5} 443"
        lines.append(f"{1.7e9 + n} C{n} {ends} tcp 1.0 SF 5 {500 + n} 4 900".split()[::order])
    return "".join("\t".join(line) + "\n" for line in lines)


def assert_same_flows(inputs, address, **options):
    reading = ReadOptions(names=True, **options)
    with (
        open_flows(inputs, reading) as local,
        open_flows(inputs, replace(reading, cluster=address)) as remote,
    ):
        assert_frame_equal(remote.collect(), local.collect())
        assert_frame_equal(remote.hostnames.table, local.hostnames.table, check_row_order=False)
        assert (remote.ledger, remote.period) == (local.ledger, local.period)
        return remote.ledger, remote.hostnames


def test_scan_is_the_same_and_line_numbers_are_right(log, address, monkeypatch):
    local = scan(log, ScanOptions(details=True))
    monkeypatch.setattr(flows.FlowDataset, "add", lambda *_: pytest.fail("the client read rows"))
    remote = scan(log, ScanOptions(ReadOptions(cluster=address), details=True))
    assert remote == local
    assert remote.hosts[0].evidence
    assert remote.input.reasons["wrong number of fields"].examples == [f"{log}:2000", f"{log}:4000"]


def test_scores_and_a_models_evidence_are_the_same(log, address):
    model = office_model()
    scores = stoutflow.score(model, log, cluster=address)
    assert_frame_equal(scores, stoutflow.score(model, log))
    assert scores["malicious"].any()
    assert stoutflow.scan(log, model=model, cluster=address) == stoutflow.scan(log, model=model)


def test_a_directory_of_every_kind_of_file(tmp_path, address):
    (tmp_path / "a.log").write_text(format_zeek_log(range(4000)) + "damage\n")
    packed = gzip.compress((format_zeek_log(range(4000, 9000))).encode())
    (tmp_path / "b.log.gz").write_bytes(packed[:-300])
    (tmp_path / "c.log").write_text(format_zeek_log(range(9000, 9010)) + "damage\n")
    (tmp_path / "d.log").write_text(format_zeek_log(range(10000, 14000)), encoding="utf-16")
    (tmp_path / "e.log").write_text(
        format_zeek_log(range(14000, 18000)), "utf-8-sig", newline="\r\n"
    )
    (tmp_path / "empty.log").write_text(format_zeek_log([]))
    (tmp_path / "notes.txt").write_text("no log\n" * 20000)
    frames = build_tcp_session(at=1.7e9 + 2000)
    (tmp_path / "z.pcap").write_bytes(build_pcap(frames[:3]))
    (tmp_path / "y.pcap").write_bytes(build_pcap(frames[3:]))
    ledger = assert_same_flows(tmp_path, address, since="2023-11-14T22:40")[0]
    assert ledger.reasons["outside --since and --until"].count == 1600
    assert len(ledger.sources) == 7


def test_a_header_that_changes_midway_is_followed(tmp_path, address):
    path = tmp_path / "conn.log"
    path.write_text(format_zeek_log(range(3000)) + format_zeek_log(range(3000, 8000), order=-1))
    ledger = assert_same_flows(path, address)[0]
    assert (ledger.used, ledger.skipped) == (8000, 0)


def test_names_come_from_every_range(tmp_path, address):
    def generate_events(n):
        common = {"timestamp": "2024-05-17T09:30:00.000000+0000", "proto": "TCP", "dest_port": 443}
        common |= {"src_ip": "10.0.0.5", "src_port": 1024 + n, "dest_ip": "203.0.113.9"}
        counts = {
            f"{unit}_to{end}": 99 for unit in ("pkts", "bytes") for end in ("server", "client")
        }
        times = dict.fromkeys(("start", "end"), common["timestamp"])
        yield common | {"event_type": "flow", "flow": counts | times}
        yield common | {"event_type": "tls", "tls": {"sni": f"n{n % 3}.example"}}

    path = tmp_path / "eve.json"
    path.write_text(
        "".join(json.dumps(event) + "\n" for n in range(900) for event in generate_events(n))
    )
    assert assert_same_flows(path, address)[1].table["count"].to_list() == [300] * 3


def test_a_skipped_record_names_its_line(tmp_path, address):
    path = tmp_path / "conn.log"
    path.write_text(format_zeek_log(range(5000)) + "x" * 2_000_000 + "\n")
    ledger = stoutflow.scan(path, cluster=address).input
    assert ledger.used == 5000
    assert "5002" in str(vars(ledger))


def test_standard_input_on_the_command_line(log, address):
    local = run("scan", "-", input=log.read_text())
    assert run("scan", "-", "--cluster", address, input=log.read_text()).stdout == local.stdout


def test_workers_that_cannot_see_the_file(log, tmp_path, address, monkeypatch):
    path, pin = tmp_path / "gone.csv", Input.pin
    path.write_bytes(log.read_bytes())
    absent = tmp_path / "absent/gone.csv"
    monkeypatch.setattr(Input, "pin", lambda item: replace(pin(item), path=absent))
    with pytest.raises(InputError, match=r"gone\.csv: a worker cannot read it"):
        stoutflow.scan(path, cluster=address)


@pytest.mark.parametrize("package", ["polars", "Python"])
def test_workers_with_another_version(log, address, monkeypatch, package):
    versions = cluster._get_versions() | {package: "0.1"}
    monkeypatch.setattr(cluster, "_get_versions", lambda: versions)
    with pytest.raises(InputError, match=rf"{package} .*0\.1"):
        stoutflow.scan(log, cluster=address)


def test_a_scheduler_that_does_not_answer(log, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="no Dask scheduler answers"):
            stoutflow.scan(log, cluster=f"127.0.0.1:{closed.getsockname()[1]}")


def test_a_scheduler_that_accepts_and_stays_silent(log, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.3)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(InputError, match="accepted, but nothing came"),
    ):
        stoutflow.scan(log, cluster=f"127.0.0.1:{silent.getsockname()[1]}")


def test_without_dask_only_cluster_is_refused(log):
    code = (
        "import sys; sys.modules.update(dask=None, distributed=None); import stoutflow;"
        f"print(len(stoutflow.scan({str(log)!r}).hosts)); stoutflow.scan('-', cluster='local')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.stdout == "30\n"
    assert done.stderr.endswith("pip install 'stoutflow[cluster]'\n")


def test_local_listens_on_loopback_only_and_leaves_nothing_running():
    def list_listening_addresses():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return {c.laddr for p in family for c in p.net_connections() if c.status == "LISTEN"}

    before, rows = list_listening_addresses(), infected_office()
    with open_flows(rows, ReadOptions(cluster="local")) as dataset:
        assert {bound.ip for bound in list_listening_addresses() - before} == {"127.0.0.1"}
        assert dataset.executor._client.scheduler.address.startswith("tls://")
        assert pl.concat(dataset.iter_flows()).height == rows.height
    assert not list_listening_addresses() - before


@pytest.mark.parametrize("fatal_stage", ["aggregating", "examining"])
def test_a_worker_killed_midway_changes_nothing(log, client, address, fatal_stage):
    client.wait_for_workers(2)
    pids, killed = client.run(os.getpid), []

    def kill_once(stage, done, total):
        if stage == fatal_stage and not killed:
            keys_by_worker = client.has_what()
            fullest = max(keys_by_worker, key=lambda worker: len(keys_by_worker[worker]))
            os.kill(pids[fullest], signal.SIGKILL)
            killed.append(done < total and len(keys_by_worker[fullest]))

    assert scan(
        log, ScanOptions(ReadOptions(progress=kill_once, cluster=address))
    ) == stoutflow.scan(log)
    assert killed[0]


def test_a_fresh_worker_has_imported_polars_whole_before_it_runs_any_task():
    """Two of its threads that imported it at once left it half imported, now and then."""
    worker = "import pickle, sys; pickle.load(sys.stdin.buffer); print(*sys.modules)"
    task = pickle.dumps((cluster._run_checked, cluster._Requirements.from_process()))
    loaded = subprocess.run([sys.executable, "-c", worker], input=task, capture_output=True).stdout
    assert {b"polars.dataframe.frame", b"stoutflow.signals"} <= set(loaded.split())
