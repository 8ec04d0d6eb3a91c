import gzip
import io
import sys

import pytest
from command import refusal
from read.samples import format_argus, format_zeek

import stoutflow
from stoutflow.errors import InputError
from stoutflow.read.reader import resolve_inputs


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "day").mkdir()
    (tmp_path / "day/conn.00.log.gz").write_bytes(gzip.compress(format_zeek({}, {}).encode()))
    (tmp_path / "day/conn-summary.00.log").write_text(">== Total === 2024-03-05\n")
    (tmp_path / "day/loop").symlink_to(tmp_path)
    (tmp_path / "conn.log").write_text(format_zeek({}))
    (tmp_path / "conn_long.log").write_text(format_zeek({}))
    (tmp_path / "dns.log").write_text(
        format_zeek({}, row={"ts": 1, "id.orig_h": "::1", "query": "a"})
    )
    return tmp_path


def test_directory_yields_each_conn_log_once(read, logs):
    progress_calls = []
    records, ledger = read(
        logs, logs / "conn.log", progress=lambda *step: progress_calls.append(step)
    )
    assert records.height == 4 and len(ledger.ignored_files) == 2
    assert resolve_inputs([logs]) == [
        logs / name for name in ("conn.log", "conn_long.log", "day/conn.00.log.gz")
    ]
    assert (
        progress_calls == sorted(progress_calls) and progress_calls[-1][1] == progress_calls[-1][2]
    )


def test_expanded_and_unexpanded_globs(read, logs):
    assert read(logs / "**/conn.*")[0].height == 3
    assert read(logs / "conn.log", logs / "dns.log")[1].ignored_files == [str(logs / "dns.log")]


@pytest.fixture
def empty_logs(tmp_path):
    dns = format_zeek(row={"ts": 1, "id.orig_h": "::1", "query": "a"})
    texts = {"conn.01.log": "", "conn.02.log": format_zeek(), "dns.01.log": "", "dns.02.log": dns}
    (directory := tmp_path / "logs").mkdir()
    (directory / "conn.00.log").write_text(format_zeek({}))
    for name, text in texts.items():
        (directory / name).write_text(text)
        (directory / f"{name}.gz").write_bytes(gzip.compress(text.encode()))
    return directory


@pytest.mark.filterwarnings("error::stoutflow.InputWarning")
def test_empty_logs_among_others_cause_no_warning(empty_logs):
    for inputs in (empty_logs, sorted(empty_logs.iterdir())):
        assert stoutflow.scan(inputs).flows == 1
    with pytest.raises(InputError, match="no rows"):
        stoutflow.scan(empty_logs / "conn.02*")


@pytest.mark.filterwarnings("error::stoutflow.InputWarning")
def test_empty_logs_cause_no_warning_when_state_has_the_others(empty_logs, tmp_path):
    for _ in range(2):
        assert stoutflow.scan(sorted(empty_logs.iterdir()), state=tmp_path / "state").flows == 1


@pytest.mark.filterwarnings("error::stoutflow.InputWarning")
def test_api_warns_only_of_malformed_records(tmp_path):
    (log := tmp_path / "log").write_text(format_argus({}, {"proto": "arp"}))
    assert stoutflow.scan(log).input.reasons["not IP"].count == 1
    log.write_text(format_argus({}, {"dur": "x"}))
    with pytest.warns(stoutflow.InputWarning, match="bad duration"):
        stoutflow.read_flows(log)


def test_standard_input(read, monkeypatch):
    piped = io.TextIOWrapper(io.BytesIO(gzip.compress(format_zeek({}).encode())))
    monkeypatch.setattr(sys, "stdin", piped)
    assert resolve_inputs(["-"]) == []
    assert read("-")[0].height == 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent", "no such file"), ("dns.log", "not a conn log"), ("dns*", "no flow log")],
)
def test_inputs_without_flows_raise(read, logs, name, cause):
    with pytest.raises(InputError, match=cause):
        read(logs / name)


def test_unknown_time_zone_raises(read, logs):
    with pytest.raises(InputError, match="time zone"):
        read(logs, tz="Mars/Olympus")


def test_state_directory_is_never_read_as_logs(tmp_path, read):
    (log := tmp_path / "conn.log").write_text(format_zeek({}))
    stoutflow.scan(log, state=(state := tmp_path / "state"))
    assert any(state.rglob("*.parquet"))
    assert "use --state" in refusal("scan", state)
    for name in (tmp_path, tmp_path / "*", tmp_path / "**/*"):
        records, ledger = read(name)
        assert (records.height, ledger.ignored_files) == (1, [])
    with pytest.raises(InputError, match="no files"):
        read(state / "*")
