"""Black-box baselines: commands and their expected output, through the command line only.

A file in cases/ is a transcript. A line that starts with `$ ` is a command, and the lines below it
are its expected output. Commands run in an empty directory that has a copy of the synthetic
`inputs` beside this file. `stoutflow` prints its standard output, or nothing after `quiet`;
the other commands are the keys of `COMMANDS`.

Set UPDATE_BASELINES=1 to rewrite the transcripts, and review the diff. BASELINE_PROGRAM names
another installation to run, such as an earlier release.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest
from command import forked

BASELINE_DIRECTORY = Path(__file__).parent
MIN_PRINTED_SCORE = 0.2
INPUT_MTIME = 1_717_200_000  # 2024-06-01; syslog timestamps take their year from the mtime


def get_program():
    return shlex.split(os.environ.get("BASELINE_PROGRAM", "")) or forked()


def run_stoutflow(*arguments):
    result = subprocess.run([*get_program(), *arguments], capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    failure = f"[exit {result.returncode}] {result.stderr}" if result.returncode else ""
    return result.stdout + failure


def run_quietly(_program, *arguments):
    return "".join(run_stoutflow(*arguments).partition("[exit ")[1:])


def format_findings(path):
    """Format the totals of a JSON report, and each finding from MIN_PRINTED_SCORE."""
    report = json.loads(Path(path).read_text())
    lines = [f"{report['flows']} flows; input {report['input']}; {len(report['hosts'])} hosts"]
    lines += sorted({f"gap: {gap['kind']}" for gap in report["not_looked_at"]})
    for host in report["hosts"] + report["outside"]:
        for finding in host["evidence"]:
            if finding["score"] >= MIN_PRINTED_SCORE:
                signals = "+".join([finding["signal"], *finding["also"]])
                scores = f"{finding['score']:.2f} (proven {finding['proven_score']:.2f})"
                lines.append(f"{host['ip']} {signals} {scores} {finding['id']} {finding['status']}")
                lines.append(f"  {finding['flows']} flows; {finding['allow_line']}")
                lines.append(f"  {finding['summary']}")
    return "\n".join(lines)


def select_json_values(path, *dotted_keys):
    """Format the values at `dotted_keys` of each document in a JSON or JSON Lines file."""
    text = Path(path).read_text()
    documents = text.splitlines() if path.endswith(".jsonl") else [text]
    lines = []
    for document in documents:
        root = json.loads(document, parse_float=lambda digits: round(float(digits), 2))
        values = [get_json_value(root, key.split(".")) for key in dotted_keys]
        if any(value is not None for value in values):
            lines.append(" ".join(map(json.dumps, values)))
    return "\n".join(sorted(lines))


def get_json_value(value, keys):
    for key in keys:
        value = value[int(key)] if isinstance(value, list) else (value or {}).get(key)
    return value


def format_head(line_count, path):
    lines = Path(path).read_text().splitlines()
    return "\n".join([*lines[: int(line_count)], f"({len(lines)} lines)"])


def list_served_hosts(*arguments):
    """Start `stoutflow serve`, and list the private addresses on its first page."""
    with subprocess.Popen(
        [*get_program(), "serve", *arguments], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(server.stdout.readline().strip()) as response:
                page = response.read().decode()
        finally:
            server.terminate()
    return " ".join(sorted(set(re.findall(r"\b10\.\d+\.\d+\.\d+\b", page))))


def write_lines(path, *lines):
    Path(path).write_text("\n".join([*lines, ""]))


COMMANDS = {
    "stoutflow": run_stoutflow,
    "quiet": run_quietly,
    "findings": format_findings,
    "select": select_json_values,
    "head": format_head,
    "served-hosts": list_served_hosts,
    "write": write_lines,
}


@pytest.mark.parametrize(
    "case", sorted(BASELINE_DIRECTORY.glob("cases/*.txt")), ids=lambda path: path.stem
)
def test_output_equals_baseline(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for path in shutil.copytree(BASELINE_DIRECTORY / "inputs", Path("inputs")).rglob("*"):
        os.utime(path, (INPUT_MTIME, INPUT_MTIME))
    expected, lines = case.read_text(), []
    for line in expected.splitlines():
        if line.startswith("$ "):
            program, *arguments = shlex.split(line[2:])
            output = (COMMANDS[program](*arguments) or "").replace(str(tmp_path), ".")
            lines += [line, *(output_line.rstrip() for output_line in output.splitlines())]
    actual = "\n".join([*lines, ""])
    if os.environ.get("UPDATE_BASELINES"):
        case.write_text(actual)
    else:
        assert actual == expected
