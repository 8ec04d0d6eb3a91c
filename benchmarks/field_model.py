"""A detector trained on the clean machines of the field data, compared with `scan` alone.

    field_model.py [DIR]     DIR as for field.py

It is trained on the earlier half of each clean computer's Zeek logs. False alarms are counted on
the later half, and on the other machines, which it has never seen. Grading is field.py's.
"""

import contextlib
import io
import json
import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import polars as pl
from ablation import analyze_dataset, rank_hosts
from data import DATA
from field import Json, grade, prepare, summary

import stoutflow
from stoutflow.execution.flows import open_flows
from stoutflow.learn.card import card_lines
from stoutflow.learn.modelfile import Model
from stoutflow.run.scanner import Scanner, ScanOptions

TIME = re.compile(rb"\d{10}\.\d+")


def move_first_half(copy: Path, earlier: Path) -> Path:
    """Move the lines of Zeek logs from before the median connection into `earlier`."""
    logs = {path: path.read_bytes().splitlines(True) for path in copy.rglob("*.log")}
    times = sorted(
        TIME.search(line)[0]
        for path, lines in logs.items()
        for line in lines
        if path.name.startswith("conn") and not line.startswith(b"#") and line.strip()
    )
    for path, lines in logs.items():
        early = [
            None if line.startswith(b"#") or not (time := TIME.search(line))
            else time[0] < times[len(times) // 2]
            for line in lines
        ]  # fmt: skip
        for target, other in ((earlier / path.relative_to(copy), False), (path, True)):
            target.parent.mkdir(parents=True, exist_ok=True)
            selected = (line for line, side in zip(lines, early, strict=True) if side is not other)
            target.write_bytes(b"".join(selected))
    return earlier


def train_model(copies: list[Path]) -> Model:
    """The machines come from different networks, so all of those are local."""
    local = set[str]()
    for copy in copies:
        with open_flows(copy, ScanOptions().reading) as dataset:
            local.update(map(str, dataset.local.networks))
    return stoutflow.train(copies, local=sorted(local))


def grade_scans(copy: Path, case: Json, model: Model) -> dict[str, Counter[str]]:
    scanner, counters_by_title = Scanner.load(ScanOptions(model=model)), {}
    heuristics = {signal.name for signal in scanner.signals} - {"model"}
    with open_flows(copy, ScanOptions().reading) as dataset:
        result = analyze_dataset(scanner, dataset, dataset.aggregate())
        for title, without in {"scan": {"model"}, "model": heuristics, "scan --model": ()}.items():
            hosts = rank_hosts(result, dataset, without)
            findings = [item | {"host": host["ip"]} for host in hosts for item in host["evidence"]]
            with contextlib.redirect_stdout(io.StringIO()):
                counters_by_title[title] = grade(
                    copy.name, case, sorted(findings, key=lambda f: -f["score"])
                )
    return counters_by_title


def main() -> None:
    directory = Path(sys.argv[1]) if sys.argv[1:] else DATA / "field"
    cases = json.loads((directory / "cases.json").read_text())
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as scratch:
        copies = {
            name: prepare(directory / name, case, Path(scratch)) for name, case in cases.items()
        }
        clean = [name for name, case in cases.items() if case["kind"] == "computer"]
        clean = [name for name in clean if any(copies[name].rglob("conn*.log"))]
        model = train_model(
            [move_first_half(copies[name], Path(scratch, "earlier", name)) for name in clean]
        )
        print("\n".join(card_lines(model.card)))
        for name, case in cases.items():
            counters_by_title = grade_scans(copies[name], case, model)
            for title, counters in counters_by_title.items():
                totals[title].update(counters)
            if "bad" in case:
                finders = [
                    title for title, counters in counters_by_title.items() if counters["found"]
                ]
                print(f"{name:20} found by: {', '.join(finders) or 'none'}")
            else:
                try:
                    scores = stoutflow.score(model, copies[name])
                except stoutflow.InputError as error:  # such as a log without byte counts
                    print(f"{name:20} not scored: {error}")
                    continue
                share = scores.select(pl.mean("malicious")).item()
                print(f"{name:20} {share:.3%} of {scores.height:,} clean flows flagged")
    for title, counters in totals.items():
        print(f"{title}: {json.dumps(summary(counters))}")


if __name__ == "__main__":
    main()
