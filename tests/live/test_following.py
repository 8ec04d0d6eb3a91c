"""Each row of a log is read once, for any rotation scheme and any sibling files."""

import gzip
import os

import pytest
from watching import HEADER, LINES

from stoutflow.flows.ledger import Ledger
from stoutflow.read import follow
from stoutflow.read.discovery import is_rotated_copy
from stoutflow.read.follow import Follower, FollowOptions
from stoutflow.read.options import ReadOptions
from stoutflow.read.text import MAX_LINE_BYTES


def format_log(start_index, end):
    return HEADER + "".join(LINES[start_index:end])


@pytest.fixture
def start_follower(monkeypatch):
    """Each call is a new run on the same state. It returns a function that counts the new rows."""
    monkeypatch.setattr(follow, "_LISTING_PAUSE_FACTOR", 0)
    checkpoints, followers = [], []

    def start(path, ledger=None, **options):
        follow_options = FollowOptions([str(path)], ReadOptions(), created=1000, **options)
        follower = Follower(follow_options, checkpoints, ledger or Ledger())
        followers.append(follower)
        return lambda: sum(batch.rows.height for batches in follower.poll() for batch in batches)

    yield start
    for follower in followers:
        follower.close()


@pytest.mark.parametrize("relative_path", ["logs", "logs/current", "logs/current/conn.log"])
@pytest.mark.parametrize("stopped", [False, True])
def test_zeek_directory_layout(start_follower, tmp_path, relative_path, stopped):
    for directory in ("spool/zeek", "logs/2024-05-17"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "logs/current").symlink_to(tmp_path / "spool/zeek")
    live = tmp_path / "spool/zeek/conn.log"
    live.write_text(format_log(0, 100))
    count_new_rows = start_follower(tmp_path / relative_path)
    assert count_new_rows() == 100
    live.write_text(format_log(0, 150))
    archived = tmp_path / "logs/2024-05-17/conn.08:00:00-09:00:00.log.gz"
    archived.write_bytes(gzip.compress(live.read_bytes()))
    live.unlink()
    live.write_text(format_log(150, 170))
    count_new_rows = start_follower(tmp_path / relative_path) if stopped else count_new_rows
    assert (count_new_rows(), count_new_rows()) == (70, 0)


def test_a_copy_that_is_being_compressed_repeats_nothing(start_follower, log):
    count_new_rows, compressed = start_follower(log), gzip.compress(log.read_bytes())
    assert count_new_rows() == len(LINES)
    for size in (5, 400, 4000, len(compressed)):
        log.with_name("flows.csv.1.gz").write_bytes(compressed[:size])
        assert count_new_rows() == 0


def test_logs_with_identical_heads_are_both_read(start_follower, log):
    log.write_text(format_log(0, 200))
    count_new_rows = start_follower(log.parent)
    assert count_new_rows() == 200
    other = log.with_name("other.csv")
    other.write_text(format_log(0, 100) + "".join(LINES[500:700]))
    assert count_new_rows() == 300
    for path in (log, other):
        with path.open("a") as file:
            file.write(LINES[900])
    assert start_follower(log.parent)() == 2


def test_moved_log_is_followed_while_it_grows(start_follower, log, tmp_path):
    count_new_rows = start_follower(log.parent)
    moved = count_new_rows() and log.rename(tmp_path / "moved")
    assert (count_new_rows(), count_new_rows()) == (0, 0)
    with moved.open("a") as file:
        file.write(LINES[0])
    assert count_new_rows() == 1


def test_corrupt_files_and_overlong_lines_are_skipped(start_follower, log):
    log.write_text(format_log(0, 100) + "x" * (MAX_LINE_BYTES + 1))
    log.with_name("bomb.gz").write_bytes(gzip.compress(format_log(5, 9).encode() + bytes(70 << 20)))
    log.with_name("noise").write_bytes(bytes(range(256)) * 99)
    ledger = Ledger()
    count_new_rows = start_follower(log.parent, ledger)
    assert count_new_rows() >= 100
    assert any("bomb.gz" in warning for warning in ledger.warnings)
    with log.open("a") as file:
        file.write("\n" + LINES[100])
    assert count_new_rows() == 1
    assert "line is too long" in ledger.reasons


def test_unreadable_directory_hides_no_other(start_follower, log, monkeypatch):
    unreadable, scandir, ledger = log.with_name("lost+found"), os.scandir, Ledger()
    unreadable.mkdir()

    def scandir_or_deny(path):
        if str(path) == str(unreadable):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scandir_or_deny)
    assert start_follower(log.parent, ledger)() == len(LINES)
    assert ledger.warnings == [f"not following {unreadable}: Permission denied"]


def test_a_finished_log_needs_no_last_line_break(start_follower, log):
    log.write_text(format_log(0, 100).rstrip())
    assert start_follower(log)() == 99
    log.with_name("flows.csv.1.gz").write_bytes(gzip.compress(log.read_bytes()))
    assert start_follower(log)() == 1
    log.write_text(format_log(100, 110).rstrip())
    assert start_follower(log, is_final=True)() == 10


def test_an_archive_from_before_since_is_not_opened(start_follower, log):
    os.utime(log, (5000, 5000))
    assert start_follower(log.parent, modified_since=6000)() == 0


def test_another_sensors_log_is_no_rotated_copy():
    copies = ("eve.json.1", "eve.json-20240517.gz", "eve.json.gz", "eve-2024-05-17.json")
    assert all(is_rotated_copy(name, "eve.json") for name in copies)
    assert not any(is_rotated_copy(name, "eve.json") for name in ("eve-dmz.json", "eve.alerts"))
