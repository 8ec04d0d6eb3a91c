import os
import subprocess
import sys
import time

import psutil
import pytest

from stoutflow.compare.schedule import Failed, OutOfTime, Worker

SCRIPT = """
import time
from stoutflow.compare.schedule import Worker

with Worker(6, time.monotonic() + 60) as worker:
    print(worker.run(30, lambda shared: print("noise") or shared * 7))
"""


def test_a_slow_call_is_killed_and_neither_it_nor_a_crash_costs_the_next():
    with Worker(6, time.monotonic() + 120) as worker:
        process = worker.run(30, lambda _: os.getpid())
        with pytest.raises(OutOfTime):
            worker.run(0.1, lambda _: time.sleep(3600))
        assert not psutil.pid_exists(process)
        with pytest.raises(Failed, match="process died"):
            worker.run(30, lambda _: os._exit(1))
        assert worker.run(30, lambda shared, factor: shared * factor, 7) == 42


def test_a_call_that_takes_much_memory_keeps_its_process():
    def grow(held):
        held.append(b"x" * 320_000_000)
        time.sleep(1.1)  # loky looks at the memory once a second
        return os.getpid()

    with Worker([], time.monotonic() + 120) as worker:
        assert worker.run(60, grow) == worker.run(60, lambda _: os.getpid())


def test_a_script_needs_no_guard_and_the_working_folder_is_never_imported(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (case := tmp_path / "case").mkdir()
    for name in ("loky", "multiprocessing"):
        (case / f"{name}.py").write_text("raise SystemExit('imported')")
    run = subprocess.run(
        [sys.executable, tmp_path / "script.py"], cwd=case, capture_output=True, text=True
    )
    assert (run.stdout, run.stderr) == ("42\n", "")
