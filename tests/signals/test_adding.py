"""A new signal needs only its own module, and a scan of a log imports no heavy library."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from traffic import flow, table
from watching import events

from stoutflow.report.table import write_table

MAIN_WITH_TELNET = (
    "import stoutflow.cli, stoutflow.signals;"
    f"stoutflow.signals.__path__.append({str(Path(__file__).with_name('added'))!r});"
    "stoutflow.cli.main()"
)


@pytest.fixture
def log(tmp_path):
    write_table([table([flow(0, port=23)])], tmp_path / "log.csv")
    return tmp_path / "log.csv"


def run_python(code, *args, cwd=None):
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout


def test_added_signal_works_in_outputs_allow_rules_and_configuration(log, tmp_path):
    def run_scan(*options, global_options=()):
        output = run_python(
            MAIN_WITH_TELNET, *global_options, "scan", log, "--json", "j", *options, cwd=tmp_path
        )
        return output, json.loads((tmp_path / "j").read_text())["hosts"][0]["evidence"]

    output, (item,) = run_scan("--html", "page", "--alerts", "eve")
    assert "telnet   10.0.0.5 typed to 203.0.113.9 on tcp port 23" in output
    assert (item["signal"], item["score"]) == ("telnet", 0.7)
    page = (tmp_path / "page").read_text()
    assert all(part in page for part in ("Telnet session", "Bytes typed: at most 700", item["id"]))
    (event,) = events(tmp_path / "eve")
    assert (event["alert"]["signature_id"], event["stoutflow"]["id"]) == (1900999, item["id"])
    (tmp_path / "allow").write_text(item["allow_line"])
    assert run_scan("--allow", "allow")[1] == []
    (tmp_path / "config").write_text("[signals.telnet]\nscore = 0.9\n")
    assert run_scan(global_options=("--config", "config"))[1][0]["score"] == 0.9


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[signals.lung]\nbase = 1", "no signal 'lung'"),
        ("[signals.long]\nshortst = 1", "use shortest"),
        ("[signals.long]\nshortest = 0", "above 0"),
        ("[signals.long]\nbase = nan", "finite number"),
        ("[signals.long]\nbase = '1'", "finite number"),
        ("[signals]\nbase = 1", "[signals.NAME]"),
    ],
)
def test_invalid_threshold_is_reported(log, tmp_path, text, cause):
    (tmp_path / "config").write_text(text)
    process = subprocess.run(
        [sys.executable, "-m", "stoutflow", "--config", tmp_path / "config", "scan", log],
        capture_output=True,
        text=True,
    )
    assert (process.returncode, cause in process.stderr.splitlines()[-1]) == (2, True)


def test_signals_command_lists_thresholds_with_reasons():
    output = run_python("import stoutflow.cli; stoutflow.cli.main()", "signals")
    configuration = tomllib.loads(output)
    assert configuration["signals"]["long"]["shortest"] == 1200
    assert "browsers and proxies close idle connections" in output


def test_log_scan_imports_no_learner_or_numba(log):
    code = "import stoutflow, sys; stoutflow.scan(sys.argv[1]); print(*sys.modules)"
    heavy_modules = ("stoutflow.learn", "sklearn", "lightgbm", "numba", "pydantic")
    assert [name for name in run_python(code, log).split() if name.startswith(heavy_modules)] == []
